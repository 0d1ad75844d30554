//! The analyzer reads batches a few reports at a time, each over the one before.

use crate::releases::{every_field, simulated_host};
use crate::{pack, read};
use laggard_telemetry::report::{Batch, Host, Job, Rank, Report, Track, Wave};
use laggard_telemetry::wire::{self, Decoder, WireError};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use prost::Message;
use std::sync::LazyLock;

/// Each report has a wave with one of `samples`, at two bytes a sample.
fn window(samples: &[usize]) -> Batch {
    let report = |(number, &samples): (u32, &usize)| {
        let (intervals_ms, levels) = (vec![1; samples], vec![1; samples]);
        let port_wave = Some(Wave { intervals_ms, levels, ..Wave::default() });
        Report { end_s: number.into(), port_wave, ..Report::default() }
    };
    Batch { reports: (0..).zip(samples).map(report).collect(), ..read("0.1.0", "every-field") }
}

fn pieces(decoder: &mut Decoder, body: &[u8]) -> (Vec<Batch>, Result<Host, WireError>) {
    let mut pieces = Vec::new();
    let sender = decoder.decode(body, |piece| {
        pieces.push(piece.clone());
        Ok(())
    });
    (pieces, sender.cloned())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 48, ..ProptestConfig::default() })]

    #[test]
    fn the_pieces_are_the_batch_wherever_its_head_is(
        samples in vec(prop_oneof![0..4000_usize, 0..30_000_usize], 0..16),
        is_head_last: bool,
    ) {
        let batch = window(&samples);
        let head = Batch { reports: Vec::new(), ..batch.clone() };
        let mut fields = [head.clone(), Batch { reports: batch.reports.clone(), ..Batch::default() }];
        fields.rotate_left(is_head_last.into());
        let (pieces, outcome) = pieces(&mut Decoder::default(), &pack(&fields.map(|it| it.encode_to_vec()).concat()));
        prop_assert_eq!(&outcome.unwrap(), &head.host);
        prop_assert!(!pieces.is_empty());
        prop_assert!(pieces.iter().all(|it| (&it.host, it.sent_s) == (&head.host, head.sent_s)));
        prop_assert!(pieces.iter().flat_map(|piece| &piece.reports).eq(&batch.reports));
        prop_assert!(pieces.iter().all(|it| it.reports.len() == 1 || it.encoded_len() < 40_000));
    }

    #[test]
    fn nothing_of_one_batch_shows_in_the_next(turns in vec((any::<Index>(), any::<Option<(Index, u8)>>()), 1..12)) {
        static BATCHES: LazyLock<[Batch; 5]> = LazyLock::new(|| {
            let ranks = vec![Rank { tracks: vec![Track::default()], durations: vec![Default::default()], transfers: vec![Default::default()], ..Rank::default() }];
            let (jobs, gpus, ports) = (vec![Job { ranks, ..Job::default() }], vec![Default::default()], vec![Default::default()]);
            let host = Host { name: "bare".into(), ..Host::default() };
            let bare = Batch { host, reports: vec![Report { jobs, gpus, ports, ..Report::default() }], ..Batch::default() };
            [every_field(), bare, simulated_host(0), read("0.1.0", "node-1"), window(&[])]
        });
        let mut decoder = Decoder::default();
        for (batch, damage) in turns {
            let mut bytes = batch.get(&*BATCHES).encode_to_vec();
            damage.into_iter().for_each(|(place, byte)| *place.get_mut(&mut bytes) = byte);
            let (pieces, sender) = pieces(&mut decoder, &pack(&bytes));
            prop_assert!(sender.is_ok() || damage.is_some());
            if let Ok(host) = sender {
                let (sent_s, reports) = (pieces[0].sent_s, pieces.into_iter().flat_map(|it| it.reports));
                // As bytes, since a field that is not checked may be NaN.
                let whole = Batch { host, sent_s, reports: reports.collect() }.encode_to_vec();
                prop_assert!(whole == Batch::decode(&*bytes).unwrap().encode_to_vec());
            }
        }
    }
}

#[test]
fn no_piece_has_a_bad_report_or_follows_one() {
    let mut batch = window(&[10_000; 8]);
    batch.reports[3].cpu_steal = Some(f32::NAN);
    let (pieces, outcome) = pieces(&mut Decoder::default(), &wire::encode(&batch).unwrap());
    assert!(outcome.unwrap_err().to_string().contains("not finite"));
    assert!(pieces.iter().flat_map(|piece| &piece.reports).eq(&batch.reports[..3]));
}

#[test]
fn a_bad_head_or_too_many_reports_give_no_piece() {
    let nameless = Batch { host: Default::default(), ..window(&[10_000; 8]) };
    for batch in [nameless, window(&[1000; wire::MAX_REPORTS + 1])] {
        let (pieces, outcome) = pieces(&mut Decoder::default(), &wire::encode(&batch).unwrap());
        assert!(pieces.is_empty() && matches!(outcome, Err(WireError::Invalid(_))));
    }
}

#[test]
fn what_is_packed_in_bulk_decodes_to_the_same_and_is_left_as_it_was() {
    let mut encoder = wire::Encoder::new().unwrap();
    for batch in [every_field(), simulated_host(0), window(&[]), window(&[100; 3])] {
        let mut lent = batch.clone();
        assert_eq!(wire::decode(&encoder.encode(&mut lent).unwrap()).unwrap(), batch);
        assert_eq!(lent, batch);
    }
}

#[test]
fn the_limit_on_parts_is_for_all_pieces_together() {
    let rank = Rank { tracks: vec![Track::default(); wire::MAX_STREAMS], ..Rank::default() };
    let jobs = vec![Job { ranks: vec![rank; 100], ..Job::default() }];
    let batch = Batch { reports: vec![Report { jobs, ..Report::default() }; 6], ..window(&[]) };
    let (pieces, outcome) = pieces(&mut Decoder::default(), &wire::encode(&batch).unwrap());
    assert_eq!(
        (pieces.len(), &*outcome.unwrap_err().to_string()),
        (5, "the batch has too many parts")
    );
}

/// Each of these bytes means something else as a key, a length or a part of a number.
#[test]
fn a_change_to_any_byte_is_read_as_prost_reads_it() {
    let (whole, mut decoder) = (every_field().encode_to_vec(), Decoder::default());
    for at in 0..whole.len() {
        for byte in
            [0, 0x7f, 0x80, 0xff, whole[at] ^ 1, whole[at] ^ 2, whole[at] ^ 8, whole[at] | 0x80]
        {
            let mut bytes = whole.clone();
            bytes[at] = byte;
            match (pieces(&mut decoder, &pack(&bytes)), Batch::decode(&*bytes)) {
                ((ours, Ok(_)), Ok(prosts)) => {
                    assert!(ours[0].encode_to_vec() == prosts.encode_to_vec(), "{at}")
                }
                ((_, Err(WireError::Invalid(_))), _) | ((_, Err(_)), Err(_)) => {}
                ((_, ours), prosts) => panic!("{byte} at {at}: {ours:?} against {prosts:?}"),
            }
        }
    }
}
