//! Draws what a job does that could pass for a fault.

use super::time_scale;
use crate::noise::Noise;
use crate::{LookAlike, Shape, Spec};

/// A habit is drawn whatever else the job does. Each has its chance, and a way to draw it.
type Habit = (f64, fn(&mut Noise, &Spec) -> Option<LookAlike>);

const HABITS: [Habit; 8] = [
    (0.12, |noise, _| Some(LookAlike::UnevenBatches(noise.between(0.15, 0.4)))),
    (0.35, logging),
    (0.12, evaluation),
    (0.05, growing_batch),
    (0.3, |noise, spec| Some(LookAlike::ManagementPort { busy_host: maybe_host(noise, spec) })),
    (0.05, lost_calls),
    (0.04, clock_rate),
    (0.08, elastic_restart),
];

pub fn draw(noise: &mut Noise, spec: &Spec) -> Vec<LookAlike> {
    let mut drawn = Vec::new();
    if noise.below(3) == 0 {
        drawn.push(slowdown(noise, spec));
    }
    for (chance, habit) in HABITS {
        if noise.happens(chance) {
            drawn.extend(habit(noise, spec));
        }
    }
    drawn
}

/// One of the things that slow or skew a healthy job.
fn slowdown(noise: &mut Noise, spec: &Spec) -> LookAlike {
    let scale = time_scale(spec);
    let (onset_s, size) = (scale * noise.between(60.0, 400.0), noise.log_between(0.05, 0.4));
    // Half of the time, a shape that has a weakness of its own shows that.
    match spec.shape {
        Shape::Pipeline { .. } | Shape::Interleaved { .. } if noise.happens(0.5) => {
            let weight = noise.between(0.2, 1.0);
            return LookAlike::HeavyLastStage(1.0 + 1.07 * weight, 1.0 + 0.41 * weight);
        }
        Shape::Expert { .. } | Shape::AllToAll { .. } if noise.happens(0.5) => {
            return LookAlike::HotExperts(noise.between(0.04, 0.72));
        }
        _ => {}
    }
    match noise.below(8) {
        0 => LookAlike::OldFleet(noise.between(0.01, 0.03)),
        1 => LookAlike::StepNoise(noise.between(0.023, 0.072)),
        2 => LookAlike::SequenceLengths(noise.between(0.06, 0.15)),
        3 => LookAlike::GarbageCollection {
            // Garbage gathers with time, so short steps each see fewer collections.
            chance: noise.log_between(0.002, 0.05) * (spec.step_s / 0.4).min(1.0),
            pause_s: noise.between(0.1, 0.5),
        },
        4 => LookAlike::Checkpoints {
            stall_s: noise.log_between(6.0, 40.0) * if noise.happens(0.1) { 2.7 } else { 1.0 },
            every: steps_between_pauses(noise, spec),
        },
        5 => LookAlike::HarmlessWear,
        6 => LookAlike::BusySwitch { onset_s, size },
        _ => LookAlike::AllSlow { onset_s, size },
    }
}

/// As many steps as take 90 to 400 s, and at least 12.
fn steps_between_pauses(noise: &mut Noise, spec: &Spec) -> u64 {
    ((noise.between(90.0, 400.0) / spec.step_s) as u64).max(12)
}

/// A host, half of the time.
fn maybe_host(noise: &mut Noise, spec: &Spec) -> Option<usize> {
    noise.happens(0.5).then(|| noise.below(spec.hosts.len()))
}

fn logging(noise: &mut Noise, spec: &Spec) -> Option<LookAlike> {
    let pause_s = (spec.step_s * noise.log_between(0.02, 0.2)).min(1.0);
    Some(LookAlike::Logging {
        every: noise.pick(&[1, 1, 5, 10, 10, 50]),
        with_gradients: noise.happens(0.5),
        pause_s: if noise.happens(0.5) { pause_s } else { 0.0 },
    })
}

fn evaluation(noise: &mut Noise, spec: &Spec) -> Option<LookAlike> {
    let every = steps_between_pauses(noise, spec);
    let batches = (every as f64 * noise.between(0.05, 0.3)).ceil() as usize;
    Some(LookAlike::Evaluation { every, batches })
}

fn growing_batch(noise: &mut Noise, spec: &Spec) -> Option<LookAlike> {
    let every_s = time_scale(spec) * noise.between(100.0, 400.0);
    Some(LookAlike::GrowingBatch { every_s, by: noise.pick(&[0.125, 0.25, 0.5]) })
}

fn lost_calls(noise: &mut Noise, spec: &Spec) -> Option<LookAlike> {
    Some(LookAlike::LostCalls {
        host: maybe_host(noise, spec),
        share: noise.log_between(1e-3, 0.03),
    })
}

/// chrony slews a clock by up to a twelfth.
fn clock_rate(noise: &mut Noise, spec: &Spec) -> Option<LookAlike> {
    let rate = 1.0 + noise.pick(&[-1.0, 1.0]) * noise.log_between(0.01, 1.0 / 12.0);
    Some(LookAlike::ClockRate { host: noise.below(spec.hosts.len()), rate })
}

/// Only a job in which every rank is a replica can go on with any number of hosts.
fn elastic_restart(noise: &mut Noise, spec: &Spec) -> Option<LookAlike> {
    let all = spec.hosts.len();
    matches!(spec.shape, Shape::Data | Shape::Overlap | Shape::Ddp { .. } | Shape::Fsdp(_)).then(
        || LookAlike::ElasticRestart {
            at_s: time_scale(spec) * noise.between(100.0, 500.0),
            hosts: noise.pick(&[all / 2, all - 1]),
            keeps_batch: noise.happens(0.5),
        },
    )
}
