//! Where steps begin, whatever else the job's calls do.

use crate::{job, judge, slow_gpu, timings_only};
use laggard_detect::result::Verdict;
use laggard_simulator::{LookAlike, Shape, Sharding, Spec};
use laggard_telemetry::Summariser;
use laggard_telemetry::report::{Batch, Host};
use laggard_telemetry::sample::{Call, JobRef, Op, Process, ProcessId, Timing};

const FSDP: Shape = Shape::Fsdp(Sharding { layers: 8, accumulation: 1, clips_gradients: false });

fn ddp(buckets: usize) -> Shape {
    Shape::Ddp { buckets, equal_buckets: true, accumulation: 1 }
}

#[test]
fn a_thousand_equal_buckets_and_steps_of_40_ms_or_100_s_give_the_step() {
    for (shape, step_s, for_s) in
        [(ddp(1000), 20.0, 200), (ddp(3), 0.04, 40), (ddp(16), 100.0, 1000), (FSDP, 100.0, 1000)]
    {
        let run = timings_only(Spec { shape, step_s, transfer_share: 0.1, ..job(4, &[]) }, for_s);
        let said_s = run.last().step_time_s.unwrap();
        assert!(
            (said_s / step_s - 1.0).abs() < 0.12 && run.accused().is_empty(),
            "{shape:?}: {said_s}"
        );
    }
}

#[test]
fn an_occasional_small_call_changes_neither_the_step_nor_the_verdict() {
    for (shape, with_gradients) in
        [(ddp(6), true), (ddp(6), false), (FSDP, true), (Shape::Data, true)]
    {
        let plain = Spec { shape, ..job(6, &[slow_gpu(2, 0.2, 50.0)]) };
        let look_alikes = vec![LookAlike::Logging { every: 10, with_gradients, pause_s: 0.0 }];
        let [plain, logged] =
            [plain.clone(), Spec { look_alikes, ..plain }].map(|spec| timings_only(spec, 120));
        assert_eq!((plain.accused(), logged.accused()), (vec!["node-2"], vec!["node-2"]));
        let ratio = logged.last().step_time_s.unwrap() / plain.last().step_time_s.unwrap();
        assert!((ratio - 1.0).abs() < 0.01, "{shape:?}: {ratio}");
    }
}

#[test]
fn lost_calls_and_a_fast_clock_accuse_nobody_and_hide_no_straggler() {
    let flaws = [
        LookAlike::LostCalls { host: Some(1), share: 0.02 },
        LookAlike::ClockRate { host: 1, rate: 1.083 },
    ];
    for (flaw, shape) in
        flaws.into_iter().flat_map(|flaw| [ddp(60), FSDP].map(|shape| (flaw, shape)))
    {
        let spec = |faults| Spec { shape, look_alikes: vec![flaw], ..job(4, faults) };
        let run = timings_only(spec(&[]), 200);
        assert_eq!(run.accused(), [""; 0], "{flaw:?} {shape:?}");
        let tells_of_loss = run.last().warnings.concat().contains("lost on node-1");
        assert_eq!(tells_of_loss, matches!(flaw, LookAlike::LostCalls { .. }));
        assert_eq!(timings_only(spec(&[slow_gpu(1, 0.25, 60.0)]), 200).accused(), ["node-1"]);
    }
}

#[test]
fn a_wide_all_to_all_of_sends_and_receives_is_one_call() {
    let spec = Spec {
        shape: Shape::AllToAll { width: 80 },
        gpus_per_host: 8,
        ..job(20, &[slow_gpu(4, 0.3, 15.0)])
    };
    let run = timings_only(spec, 50);
    assert_eq!(run.accused(), ["node-4"]);
    assert_eq!(run.last().warnings, [""; 0]);
}

/// Four ranks make one call a second, all alike. Eight are a step, for which each rank draws a load.
#[test]
fn the_sources_own_step_numbers_are_taken() {
    let mut agents: Vec<Summariser> = (0..4).map(|_| Summariser::default()).collect();
    let run = judge(200, |now_s| {
        let batch = |(rank, agent): (u32, &mut Summariser)| {
            let process = Process { job: JobRef::default(), id: ProcessId::Rank(rank) };
            for seq in now_s as u64 - 5..now_s as u64 {
                let work_s = if seq / 8 % 4 == u64::from(rank) { 0.9 } else { 0.6 };
                let timing =
                    Timing::Finished { start_s: seq as f64 + work_s, duration_s: 1.0 - work_s };
                let (op, bytes, peer, group_rank, group_size) =
                    (Op::AllReduce, Some(1 << 20), None, None, Some(4));
                let call = Call { group: 1, op, seq, bytes, peer, group_rank, group_size, timing };
                agent.call_in_step(&process, &call, seq / 8);
            }
            let host = Host { name: format!("node-{rank}"), ..Host::default() };
            Batch { host, sent_s: now_s, reports: vec![agent.cut(now_s)] }
        };
        (0..).zip(&mut agents).map(batch).collect()
    });
    assert!((run.last().step_time_s.unwrap() - 8.0).abs() < 0.01);
    assert_eq!((run.accused(), run.last().verdict), (vec![], Verdict::Workload));
}

#[test]
fn gradients_that_are_smaller_than_a_layers_activations_still_end_the_step() {
    for seed in 0..4 {
        let spec =
            Spec { shape: Shape::Tensor { width: 2 }, transfer_share: 0.03, seed, ..job(5, &[]) };
        let run = timings_only(spec, 60);
        assert!((run.last().step_time_s.unwrap() - 1.0).abs() < 0.1, "{:#?}", run.last());
    }
}

#[test]
fn the_layers_of_a_first_long_step_of_ring_attention_are_no_evidence() {
    let look_alikes = vec![LookAlike::LostCalls { host: None, share: 0.005 }];
    let spec = Spec {
        shape: Shape::RingAttention { width: 4, layers: 4 },
        step_s: 60.0,
        look_alikes,
        ..job(2, &[slow_gpu(1, 0.3, 0.0)])
    };
    let run = timings_only(spec, 900);
    run.keeps(Verdict::Unknown, 10.0, 120.0);
    run.keeps(Verdict::Straggler, 720.0, 900.0);
}

#[test]
fn the_layers_between_the_first_rollouts_are_no_evidence() {
    for seed in 0..24 {
        let spec = Spec {
            shape: Shape::Rollouts { tail: 0.28 },
            look_alikes: vec![LookAlike::UnevenBatches(0.38)],
            step_s: 28.0,
            transfer_share: 0.31,
            seed,
            ..job(8, &[])
        };
        assert_eq!(timings_only(spec, 150).accused(), [""; 0], "seed {seed}");
    }
}

#[test]
fn silence_after_the_steps_takes_nothing_from_their_evidence() {
    let mut job = laggard_simulator::Job::new(job(6, &[slow_gpu(3, 0.3, 0.0)]));
    let mut engine = laggard_detect::Engine::new(Default::default());
    for now_s in (5..=90).step_by(5).map(f64::from) {
        for mut batch in job.advance(now_s).into_iter().map(crate::without_counters) {
            let ranks = batch.reports[0].jobs[0].ranks.iter_mut().filter(|_| now_s > 30.0);
            ranks.for_each(|rank| rank.tracks.clear());
            engine.ingest(&batch, now_s).unwrap();
        }
    }
    assert_eq!(engine.evaluate(90.0).jobs[0].verdict, Verdict::Straggler);
}
