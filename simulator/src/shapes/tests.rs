//! The calls that each shape makes, before any agent has summarised them.

use crate::model::Model;
use crate::timeline::{Clock, Timeline};
use crate::{Fault, FaultKind, LookAlike, Shape, Sharding, Spec};
use laggard_telemetry::sample::{Call, Op, Timing};
use std::collections::BTreeMap;

const SHARDING: Sharding = Sharding { layers: 6, accumulation: 2, clips_gradients: true };
const SHAPES: [Shape; 14] = [
    Shape::Data,
    Shape::Overlap,
    Shape::Tensor { width: 2 },
    Shape::Pipeline { stages: 4 },
    Shape::Expert { width: 4 },
    Shape::Ddp { buckets: 1000, equal_buckets: false, accumulation: 4 },
    Shape::Fsdp(SHARDING),
    Shape::Hybrid { shard_hosts: 2, sharding: SHARDING },
    Shape::Interleaved { stages: 2, chunks: 4, microbatches: 4 },
    Shape::Interleaved { stages: 4, chunks: 2, microbatches: 8 },
    Shape::Interleaved { stages: 8, chunks: 2, microbatches: 8 },
    Shape::RingAttention { width: 8, layers: 2 },
    Shape::AllToAll { width: 8 },
    Shape::Rollouts { tail: 0.2 },
];

/// Eight hosts of two GPUs, with steps of 2 s.
fn job(shape: Shape) -> Spec {
    Spec { shape, gpus_per_host: 2, step_s: 2.0, ..Spec::new("1", "node", 8) }
}

/// Each rank's calls in the first `steps`, and the time that those take.
fn play(spec: Spec, steps: u64) -> (Vec<Vec<Call>>, f64) {
    let mut timeline = Timeline::new(spec.hosts.len(), spec.ranks(), false, true);
    let model = Model { gives_group_sizes: true, ..Model::new(spec) };
    (0..steps).for_each(|number| model.play(&mut timeline, number, 0.0));
    let (end_s, clock) = (timeline.latest_s(), Clock { start_s: 0.0, rate: 1.0 });
    let ranks = timeline.ranks.iter_mut();
    let calls = ranks.map(|rank| std::iter::from_fn(|| rank.finished_call(end_s, clock)).collect());
    (calls.collect(), end_s)
}

fn span_s(call: &Call) -> (f64, f64) {
    let Timing::Finished { start_s, duration_s } = call.timing else { panic!("{call:?}") };
    (start_s, start_s + duration_s)
}

fn count(calls: &[Call], op: Op) -> usize {
    calls.iter().filter(|call| call.op == op).count()
}

#[test]
fn a_healthy_step_of_any_shape_takes_about_as_long_as_its_spec_says() {
    for shape in SHAPES {
        let step_s = play(job(shape), 10).1 / 10.0;
        assert!((1.7..2.2).contains(&step_s), "{shape:?}: {step_s}");
    }
}

#[test]
fn every_member_makes_each_call_with_the_same_bytes_and_none_ends_before_the_last_starts() {
    for shape in SHAPES {
        let look_alikes = vec![
            LookAlike::Logging { every: 2, with_gradients: true, pause_s: 0.1 },
            LookAlike::Evaluation { every: 3, batches: 2 },
        ];
        let mut matched: BTreeMap<_, Vec<Call>> = BTreeMap::new();
        for (rank, calls) in (0..).zip(play(Spec { look_alikes, ..job(shape) }, 4).0) {
            for call in calls {
                let (op, pair) = match call.op {
                    Op::Send => (Op::Send, call.peer.map(|peer| (rank, peer))),
                    Op::Recv => (Op::Send, call.peer.map(|peer| (peer, rank))),
                    op => (op, None),
                };
                matched.entry((call.group, op, pair, call.seq)).or_default().push(call);
            }
        }
        for ((_, _, pair, _), calls) in matched {
            let members = pair.map(|_| 2).or(calls[0].group_size).unwrap();
            assert_eq!(calls.len(), members as usize, "{shape:?}: {calls:?}");
            assert!(calls.iter().all(|call| call.bytes == calls[0].bytes), "{shape:?}: {calls:?}");
            let last_start_s = calls.iter().map(|call| span_s(call).0).fold(0.0, f64::max);
            let is_buffered = pair.is_some() && matches!(shape, Shape::Pipeline { .. });
            assert!(is_buffered || calls.iter().all(|call| span_s(call).1 > last_start_s));
        }
    }
}

#[test]
fn each_shape_makes_the_calls_of_its_framework() {
    let calls = |shape, rank: usize| play(job(shape), 1).0.swap_remove(rank);
    let ops = |calls: &[Call]| {
        [Op::AllGather, Op::ReduceScatter, Op::AllReduce].map(|op| count(calls, op))
    };
    assert_eq!(ops(&calls(Shape::Fsdp(SHARDING), 0)), [24, 12, 1]);
    assert_eq!(ops(&calls(Shape::Hybrid { shard_hosts: 2, sharding: SHARDING }, 0)), [24, 12, 7]);
    let ddp = Shape::Ddp { buckets: 1000, equal_buckets: true, accumulation: 4 };
    assert_eq!(ops(&calls(ddp, 0)), [0, 0, 1000]);
    assert_eq!(count(&calls(Shape::AllToAll { width: 16 }, 0), Op::Send), 4 * 15);
    assert_eq!(count(&calls(Shape::RingAttention { width: 8, layers: 2 }, 0), Op::Recv), 4 * 7);
    // The first stage receives the second chunk's activations, and both chunks' gradients.
    let interleaved = Shape::Interleaved { stages: 4, chunks: 2, microbatches: 8 };
    assert_eq!(count(&calls(interleaved, 0), Op::Recv), 8 + 16);
    assert_eq!(count(&calls(interleaved, 2), Op::Recv), 16 + 16);
}

#[test]
fn a_network_bound_fsdp_job_hides_a_slow_gpu_that_one_with_few_transfers_pays_for() {
    let cost = |transfer_share| {
        let faults = vec![Fault::new(1, FaultKind::PlainSlow, 0.2, 0.0)];
        let spec = Spec { transfer_share, faults, ..job(Shape::Fsdp(Sharding::new(12))) };
        crate::true_slowdown(&spec, 1, 0.0, 100.0)
    };
    assert!(cost(0.1) > 0.17, "{}", cost(0.1));
    assert!(cost(0.7) < 0.04, "{}", cost(0.7));
}

#[test]
fn a_transfer_lasts_in_proportion_to_its_bytes() {
    let shape = Shape::Ddp { buckets: 20, equal_buckets: false, accumulation: 1 };
    let ranks = play(job(shape), 1).0;
    let bytes_per_s = |seq: usize| {
        let spans = ranks.iter().map(|calls| span_s(&calls[seq]));
        let shortest_s = spans.map(|(start_s, end_s)| end_s - start_s).fold(f64::MAX, f64::min);
        ranks[0][seq].bytes.unwrap() as f64 / shortest_s
    };
    assert_ne!(ranks[0][0].bytes, ranks[0][1].bytes);
    assert!((1..20).all(|seq| (bytes_per_s(seq) / bytes_per_s(0) - 1.0).abs() < 0.12));
}

#[test]
fn a_starved_rank_is_late_for_the_first_call_of_a_step_and_a_slow_one_for_most() {
    let late_calls = |kind| {
        let faults = vec![Fault::new(0, kind, 0.3, 0.0)];
        let spec = Spec { faults, transfer_share: 0.1, ..job(Shape::Fsdp(Sharding::new(8))) };
        let ranks = play(spec, 1).0;
        let pairs = ranks[0].iter().zip(&ranks[2]);
        pairs.filter(|(own, other)| span_s(own).0 > span_s(other).0 + 0.005).count()
    };
    assert_eq!(late_calls(FaultKind::StarvedInput), 1);
    assert!(late_calls(FaultKind::PlainSlow) >= 12);
}

#[test]
fn evaluation_gathers_layers_and_reduces_no_gradients() {
    let look_alikes = vec![LookAlike::Evaluation { every: 1, batches: 3 }];
    let calls = &play(Spec { look_alikes, ..job(Shape::Fsdp(Sharding::new(4))) }, 1).0[0];
    assert_eq!([Op::AllGather, Op::ReduceScatter].map(|op| count(calls, op)), [8 + 12, 4]);
}
