//! Damaged and hostile batches.

use crate::{fixture, job, judge, pack, push_bytes, push_edited_job, read};
use laggard_telemetry::report::{Batch, Job, Rank, Report, Track, Wave};
use laggard_telemetry::wire::{self, WireError};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use prost::Message;

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn changed_bytes_cause_no_panic(changes in vec(any::<(Index, u8)>(), 1..6), packed: bool) {
        let protobuf = read("0.1.0", "every-field").encode_to_vec();
        let mut bytes = if packed { pack(&protobuf) } else { protobuf };
        for (place, byte) in changes {
            *place.get_mut(&mut bytes) = byte;
        }
        push_bytes(&bytes);
    }

    #[test]
    fn extreme_numbers_cause_no_panic(edits in vec(any::<[u8; 3]>(), 1..8)) {
        push_edited_job(&edits);
    }
}

#[test]
fn a_body_cut_short_anywhere_is_refused() {
    let body = std::fs::read(fixture("0.1.0", "every-field")).unwrap();
    assert!((0..body.len()).all(|length| wire::decode(&body[..length]).is_err()));
}

#[test]
fn a_body_that_unpacks_past_the_limit_is_refused() {
    let body = pack(&vec![0; wire::MAX_UNPACKED_BYTES + 1]);
    assert!(matches!(wire::decode(&body), Err(WireError::Compression(_))));
}

fn with_tracks(reports: usize, ranks: usize, track: Track) -> Batch {
    let rank = Rank { tracks: vec![track; wire::MAX_STREAMS], ..Rank::default() };
    let jobs = vec![Job { ranks: vec![rank; ranks], ..Job::default() }];
    let reports = vec![Report { jobs, ..Report::default() }; reports];
    Batch { reports, ..read("0.1.0", "every-field") }
}

#[test]
fn a_small_body_of_countless_empty_parts_is_refused_and_a_full_one_is_not() {
    let body = wire::encode(&with_tracks(3, wire::MAX_PROCESSES, Track::default())).unwrap();
    assert!(body.len() < 1000);
    assert_eq!(wire::decode(&body).unwrap_err().to_string(), "the batch has too many parts");

    let full = with_tracks(1, wire::MAX_PROCESSES, Track { group: 1, ..Track::default() });
    assert_eq!(wire::decode(&wire::encode(&full).unwrap()).unwrap(), full);
}

#[test]
fn a_number_that_is_not_finite_is_refused() {
    let spoilers: [fn(&mut Report); 5] = [
        |report| report.end_s = f64::INFINITY,
        |report| report.gpus[0].power_w = Some(f32::NAN),
        |report| report.ports[0].tx_bytes_per_s = Some(f32::INFINITY),
        |report| report.jobs[0].ranks[0].tracks[0].age_s = f32::NAN,
        |report| report.port_wave.as_mut().unwrap().start_s = f64::NAN,
    ];
    for spoil in spoilers {
        let mut batch = read("0.1.0", "every-field");
        spoil(&mut batch.reports[0]);
        let refusal = wire::decode(&wire::encode(&batch).unwrap()).unwrap_err();
        assert!(refusal.to_string().contains("not finite"), "{refusal}");
    }
}

#[test]
fn a_wave_that_is_dated_far_ahead_is_left_out() {
    let judged = |change: &dyn Fn(&mut Option<Wave>)| {
        let mut batches = job("0.1.0");
        for batch in &mut batches {
            let shares = batch.reports.iter_mut().flat_map(|report| &mut report.jobs);
            shares.for_each(|share| share.ranks.clear());
            change(&mut batch.reports[3].port_wave);
            change(&mut batch.reports[3].jobs[0].gpu_wave);
        }
        judge(&batches.iter().map(|batch| wire::encode(batch).unwrap()).collect::<Vec<_>>())
    };
    for start_s in [1e12, 1e300] {
        let ahead = judged(&|wave| wave.as_mut().unwrap().start_s = start_s);
        assert_eq!(ahead, judged(&|wave| *wave = None));
    }
}
