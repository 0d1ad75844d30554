//! Simulated readings of a probe, which the real rules plan and judge.

use laggard_cases_core::probe::ProbeRecord;
use laggard_probe::{Device, HostLog, HostResult, Rate, Reading, Setup, Test, judge, next_step};
use laggard_simulator::Fault;

const GPUS: usize = 8;
/// How far the simulated GPUs differ, and how noisy each reading is.
const SPREAD: f64 = 0.01;

/// Roughly those of an H100.
fn usual_per_s(test: Test) -> f64 {
    match test {
        Test::Matmul => 650e12,
        Test::Memory => 2.9e12,
        Test::Collective => 380e9,
        _ => 48e9,
    }
}

/// The suspect's result, beside two sound hosts. Each of the demo's faults lowers a clock.
pub fn result(run: &str, host: &str, fault: Option<&Fault>) -> ProbeRecord {
    let setup = Setup {
        model: "Simulated GPU".into(),
        is_gpu: true,
        device_count: GPUS,
        ..Setup::default()
    };
    let log = HostLog {
        host: host.into(),
        setup,
        devices: vec![Device::default(); GPUS],
        ..HostLog::default()
    };
    let mut logs = vec![log; 3];
    while let Some(step) = next_step(&logs, false) {
        let (test, round) = (step.test, step.round);
        for (number, partner) in step.hosts {
            for device in 0..if test == Test::Collective { 1 } else { GPUS } {
                let is_hit = |fault: &&Fault| {
                    (number, test) == (0, Test::Matmul) && fault.gpu.is_none_or(|it| it == device)
                };
                let time = 1.0 + fault.filter(is_hit).map_or(0.0, |fault| fault.size);
                let luck = 1.0 + SPREAD * ((number * GPUS + device) as f64).sin();
                let rate = Some(Rate { per_s: usual_per_s(test) * luck / time, margin: SPREAD });
                logs[number].readings.push(Reading {
                    test,
                    round,
                    device,
                    rate,
                    wrong: 0,
                    partner,
                });
            }
        }
    }
    ProbeRecord {
        cluster: "default".into(),
        hardware: Default::default(),
        result: HostResult { run: run.into(), ..judge(&logs).swap_remove(0) },
    }
}
