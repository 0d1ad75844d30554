//! Draws jobs at random, for benchmarks.

mod faults;
mod look_alikes;
mod shapes;

use crate::noise::Noise;
use crate::{FaultKind, Sensors, Spec};

/// The longest of the usual steps. In a job with longer ones, all that happens is as much later.
const USUAL_STEP_S: f64 = 10.0;

/// What to draw.
#[derive(Clone, Copy, Debug)]
pub struct Draw {
    pub seed: u64,
    /// Sizes are log-uniform from 4 hosts to this. Jobs that make many calls are kept smaller.
    pub most_hosts: usize,
    /// The range of fault sizes, log-uniform. `None` draws a job without a fault.
    pub fault_sizes: Option<(f64, f64)>,
}

/// How many times further apart than usual the events of a job are.
fn time_scale(spec: &Spec) -> f64 {
    (spec.step_s / USUAL_STEP_S).max(1.0)
}

/// A job of any shape, with the habits of real jobs, and a healthy look-alike one time in three.
pub fn draw(Draw { seed, most_hosts, fault_sizes }: Draw) -> Spec {
    let noise = &mut Noise::new(seed, 0);
    let hosts = noise.log_between(4.0, most_hosts.max(4) as f64 + 1.0) as usize;
    let kind = noise.pick(&FaultKind::ALL[..]);
    let needs_nvlink = fault_sizes.is_some() && kind == FaultKind::NvlinkErrors;
    let mut spec = Spec {
        gpus_per_host: noise.pick(&[8, 8, 4, 1][..4 - usize::from(needs_nvlink)]),
        step_s: match noise.unit() {
            ..0.08 => noise.log_between(0.04, 0.4),
            ..0.92 => noise.log_between(0.4, USUAL_STEP_S),
            _ => noise.log_between(USUAL_STEP_S, 100.0),
        },
        transfer_share: noise.between(0.08, 0.35),
        sensors: match noise.unit() {
            ..0.8 => Sensors::Activity,
            ..0.95 => Sensors::Power,
            _ => Sensors::AveragedPower,
        },
        seed,
        ..Spec::new(&format!("job-{seed}"), "host", hosts)
    };
    shapes::give_shape(noise, &mut spec);
    spec.hosts_per_switch = (spec.hosts.len() / 2).min(noise.pick(&[8, 16, 32]));
    spec.look_alikes = look_alikes::draw(noise, &spec);
    if let Some(sizes) = fault_sizes {
        spec.faults = faults::draw(noise, &spec, kind, sizes);
    }
    spec
}
