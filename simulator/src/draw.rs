//! Draws jobs at random, for benchmarks.

use crate::noise::Noise;
use crate::{Course, Fault, FaultKind, LookAlike, Sensors, Shape, Spec};

/// What to draw.
#[derive(Clone, Copy, Debug)]
pub struct Draw {
    pub seed: u64,
    /// Sizes are log-uniform from 4 hosts to this.
    pub most_hosts: usize,
    /// The range of fault sizes, log-uniform. `None` draws a job without a fault.
    pub fault_sizes: Option<(f64, f64)>,
}

fn look_alike(noise: &mut Noise, spec: &Spec) -> LookAlike {
    let (onset_s, size) = (noise.between(60.0, 400.0), noise.log_between(0.05, 0.4));
    match noise.below(10) {
        0 => LookAlike::OldFleet(noise.between(0.01, 0.03)),
        1 => LookAlike::StepNoise(noise.between(0.023, 0.072)),
        2 => {
            let weight = noise.between(0.2, 1.0);
            LookAlike::HeavyLastStage(1.0 + 1.07 * weight, 1.0 + 0.41 * weight)
        }
        3 => LookAlike::SequenceLengths(noise.between(0.06, 0.15)),
        4 => LookAlike::GarbageCollection {
            chance: noise.log_between(0.002, 0.05),
            pause_s: noise.between(0.1, 0.5),
        },
        5 => {
            let stall_s = noise.log_between(6.0, 40.0) * if noise.unit() < 0.1 { 2.7 } else { 1.0 };
            LookAlike::Checkpoints {
                every: ((noise.between(90.0, 400.0) / spec.step_s) as u64).max(12),
                stall_s,
            }
        }
        6 => LookAlike::HotExperts(noise.between(0.04, 0.72)),
        7 => LookAlike::HarmlessWear,
        8 => LookAlike::BusySwitch { onset_s, size },
        _ => LookAlike::AllSlow { onset_s, size },
    }
}

fn faults(
    noise: &mut Noise,
    spec: &Spec,
    kind: FaultKind,
    (least, most): (f64, f64),
) -> Vec<Fault> {
    let one_gpu = match kind {
        FaultKind::EccStorm | FaultKind::PcieDowngrade | FaultKind::NvlinkErrors => true,
        FaultKind::CpuContention => false,
        _ => noise.unit() < 0.5,
    };
    let fault = Fault {
        gpu: one_gpu.then(|| noise.below(spec.gpus_per_host)),
        ..Fault::new(
            noise.below(spec.hosts.len()),
            kind,
            noise.log_between(least, most),
            noise.between(60.0, 280.0),
        )
    };
    match noise.below(5) {
        0 => vec![Fault { onset_s: 0.0, ..fault }],
        1 => vec![Fault { course: Course::Ramp(noise.between(60.0, 300.0)), ..fault }],
        2 if kind.slows_transfers() || noise.unit() < 0.5 => {
            vec![Fault {
                course: Course::OnAndOff(noise.between(40.0, 150.0), noise.between(20.0, 100.0)),
                ..fault
            }]
        }
        2 => vec![Fault { course: Course::SomeSteps(noise.between(0.25, 0.75)), ..fault }],
        // Several hosts, under different switches where the job has more than one.
        3 => {
            let count = (spec.hosts.len() / 64).clamp(2, 4);
            let another = |n: usize| Fault {
                host: (fault.host + n * spec.hosts.len() / count) % spec.hosts.len(),
                size: (fault.size * noise.between(0.7, 1.3)).clamp(least, most),
                ..fault
            };
            (0..count).map(another).collect()
        }
        _ => vec![fault],
    }
}

/// A job of any shape, with a healthy look-alike one time in three.
pub fn draw(Draw { seed, most_hosts, fault_sizes }: Draw) -> Spec {
    let noise = &mut Noise::new(seed, 0);
    let hosts = noise.log_between(4.0, most_hosts as f64 + 1.0) as usize;
    let kind = noise.pick(&FaultKind::ALL[..]);
    let needs_nvlink = fault_sizes.is_some() && kind == FaultKind::NvlinkErrors;
    let mut spec = Spec {
        gpus_per_host: noise.pick(&[8, 8, 4, 1][..4 - usize::from(needs_nvlink)]),
        step_s: noise.log_between(0.4, 10.0),
        transfer_share: noise.between(0.08, 0.35),
        sensors: match noise.unit() {
            ..0.8 => Sensors::Activity,
            ..0.95 => Sensors::Power,
            _ => Sensors::AveragedPower,
        },
        seed,
        ..Spec::new(&format!("job-{seed}"), "host", hosts)
    };
    if noise.below(3) == 0 {
        spec.look_alikes.push(look_alike(noise, &spec));
    }
    let shape = match spec.look_alikes[..] {
        [LookAlike::HeavyLastStage(..)] => 3,
        [LookAlike::HotExperts(_)] => 4,
        _ => noise.below(5),
    };
    let per_host = spec.gpus_per_host;
    spec.shape = match shape {
        0 => Shape::Data,
        1 => Shape::Overlap,
        2 => Shape::Tensor { width: per_host.max(2) },
        3 => Shape::Pipeline {
            stages: noise.pick(&[2, 4, 8][..(hosts.ilog2() as usize - 1).min(3)]),
        },
        _ => Shape::Expert { width: (per_host * noise.pick(&[1, 2])).max(2) },
    };
    let unit = match spec.shape {
        Shape::Pipeline { stages } => stages,
        Shape::Tensor { width } | Shape::Expert { width } => width / per_host,
        _ => 1,
    };
    spec.hosts.truncate(hosts / unit * unit);
    spec.hosts_per_switch = (spec.hosts.len() / 2).min(noise.pick(&[8, 16, 32]));
    if matches!(spec.shape, Shape::Pipeline { .. }) {
        spec.step_s = spec.step_s.max(noise.between(1.0, 3.0));
    }
    spec.faults = fault_sizes.map(|sizes| faults(noise, &spec, kind, sizes)).unwrap_or_default();
    spec
}
