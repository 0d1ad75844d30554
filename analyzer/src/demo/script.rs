//! What the demo plants. The analyzer is told none of it.

use crate::config::Config;
use laggard_cases_core::config::TestPolicy;
use laggard_simulator::{Fault, FaultKind, LookAlike, Shape, Spec};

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
