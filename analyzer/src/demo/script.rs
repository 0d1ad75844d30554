//! What the demo plants. The analyzer is told none of it.

use crate::config::Config;
use laggard_cases_core::config::TestPolicy;
use laggard_simulator::{Fault, FaultKind, LookAlike, Shape, Spec};
use laggard_telemetry::report::{Batch, Position};
use laggard_telemetry::sample::Op;

/// The jobs' first seconds, in which no host is at fault. They are played with no waiting.
pub const CALM_S: f64 = 120.0;

/// The detector's defaults, with a shorter test and a probe that start by themselves for the costlier fault.
pub fn config() -> Config {
    let mut config = Config::default();
    config.access.allow_anonymous = true;
    config.cases.test = TestPolicy::Auto;
    config.cases.probe = TestPolicy::Auto;
    config.cases.probe_command = ["laggard", "probe"].map(String::from).into();
    config.cases.test_after_s = Some(300.0);
    config.cases.test_min_slowdown = 0.11;
    config.cases.measure_s = Some(180.0);
    config.cases.expire_after_s = 28.0 * 86_400.0;
    config.cases.log_retention_days = 1.0;
    config.history.max_views_mib = 64;
    config
}

pub fn host_name(number: usize) -> String {
    format!("sim-node-{number:02}")
}

pub fn jobs() -> Vec<Spec> {
    let mut used = 0;
    let mut job = |id, hosts, shape, step_s| {
        used += hosts;
        let names = (used - hosts..used).map(host_name).collect();
        Spec { hosts: names, shape, step_s, seed: used as u64, ..Spec::new(id, "", 0) }
    };
    let hot_gpu = Fault { gpu: Some(5), ..Fault::new(13, FaultKind::Thermal, 0.45, CALM_S + 10.0) };
    let weak_supply = Fault::new(2, FaultKind::PowerDelivery, 0.1, CALM_S + 120.0);
    vec![
        Spec {
            faults: vec![hot_gpu],
            ..job("llm-pretrain", 24, Shape::Pipeline { stages: 4 }, 4.0)
        },
        Spec { faults: vec![weak_supply], ..job("vision-encoder", 8, Shape::Data, 1.2) },
        Spec {
            look_alikes: vec![LookAlike::HeavyLastStage(1.2, 1.2)],
            ..job("code-model", 8, Shape::Pipeline { stages: 4 }, 3.0)
        },
        Spec {
            look_alikes: vec![LookAlike::GarbageCollection { chance: 0.01, pause_s: 0.5 }],
            ..job("long-context", 8, Shape::Data, 2.0)
        },
        job("speech", 6, Shape::Overlap, 1.5),
        Spec { timings: false, ..job("embeddings", 6, Shape::Data, 2.5) },
    ]
}

/// A job of the week before.
pub struct PastJob {
    pub spec: Spec,
    pub length_s: f64,
    pub hangs: bool,
}

/// Each day has three fine-tuning jobs, with a GPU that is 2% slow, and a nightly job, which is slow
/// on every host in its last run. The host that will overheat has done so twice before.
pub fn past_week(until_s: f64) -> Vec<PastJob> {
    const HOUR_S: f64 = 3600.0;
    let job = |id: String, hours_ago: usize, hours: f64, hosts: std::ops::Range<usize>, step_s| {
        let (hosts, start_s) =
            (hosts.map(host_name).collect(), until_s - hours_ago as f64 * HOUR_S);
        let spec = Spec { hosts, start_s, step_s, seed: hours_ago as u64, ..Spec::new(&id, "", 0) };
        PastJob { spec, length_s: hours * HOUR_S, hangs: false }
    };
    let with = |mut job: PastJob, faults: Vec<Fault>, look_alikes| {
        (job.spec.faults, job.spec.look_alikes) = (faults, look_alikes);
        job
    };
    let mut jobs = Vec::new();
    for number in 0..21 {
        let mut tuning =
            job(format!("finetune-{}", 101 + number), 167 - 8 * number, 6.0, 41..45, 0.9);
        tuning.spec.gpus_per_host = 4;
        let worn = Fault { gpu: Some(3), ..Fault::new(2, FaultKind::PlainSlow, 0.02, 0.0) };
        jobs.push(with(tuning, vec![worn], vec![]));
    }
    for day in 0..7 {
        let first = if day == 6 { 50 } else { 48 };
        let mut nightly =
            job(format!("nightly-eval-{}", day + 1), 158 - 24 * day, 5.0, first..first + 4, 1.4);
        // The seed also draws the model, which is the same each night.
        nightly.spec.seed = 1;
        let slow = (0..4)
            .filter(|_| day == 6)
            .map(|host| Fault::new(host, FaultKind::PlainSlow, 0.37, 0.0));
        jobs.push(with(nightly, slow.collect(), vec![]));
    }
    let hot_gpu = |host, size| {
        vec![Fault { gpu: Some(5), ..Fault::new(host, FaultKind::Thermal, size, 40.0) }]
    };
    let busy_switch = vec![LookAlike::BusySwitch { onset_s: 50.0, size: 0.25 }];
    let pauses = vec![LookAlike::GarbageCollection { chance: 0.01, pause_s: 0.4 }];
    jobs.extend([
        with(job("ablation-lr".into(), 140, 9.0, 8..16, 1.1), hot_gpu(5, 0.2), vec![]),
        with(job("tokenizer-sweep".into(), 116, 20.0, 32..38, 1.7), vec![], pauses),
        with(job("moe-small".into(), 90, 7.0, 0..6, 0.7), vec![], busy_switch),
        PastJob { hangs: true, ..job("rlhf-policy".into(), 66, 1.5, 16..22, 0.8) },
        with(
            job("distill-7b".into(), 42, 4.0, 24..30, 1.0),
            vec![Fault::new(4, FaultKind::PowerBrake, 0.3, 40.0)],
            vec![],
        ),
        with(job("ablation-depth".into(), 15, 11.0, 10..18, 1.25), hot_gpu(3, 0.35), vec![]),
    ]);
    jobs.sort_by(|a, b| a.spec.start_s.total_cmp(&b.spec.start_s));
    jobs
}

/// Makes a batch that of a job in which all have waited for one rank for `stopped_s`.
pub fn hang(batch: &mut Batch, stopped_s: f64) {
    const ABSENT_RANK: u32 = 19;
    let jobs = batch.reports.iter_mut().flat_map(|report| &mut report.jobs);
    for rank in jobs.flat_map(|job| &mut job.ranks) {
        let group = rank.tracks.first().map_or(0, |track| track.group);
        let call = Position { group, op: Op::AllReduce.into(), seq: 64 };
        rank.stuck_in = (rank.number != ABSENT_RANK).then_some(call);
        rank.quiet_s = stopped_s as f32;
        rank.tracks.clear();
        rank.reached.clear();
    }
}
