//! Draws where a fault is, how large, and how it runs.

use super::time_scale;
use crate::noise::Noise;
use crate::{Course, Fault, FaultKind, Spec};

pub fn draw(noise: &mut Noise, spec: &Spec, kind: FaultKind, sizes: (f64, f64)) -> Vec<Fault> {
    let ((least, most), scale) = (sizes, time_scale(spec));
    // Only hosts that stay in the job.
    let hosts = spec.elastic_restart().map_or(spec.hosts.len(), |(_, hosts)| hosts);
    let one_gpu = match kind {
        FaultKind::EccStorm | FaultKind::PcieDowngrade | FaultKind::NvlinkErrors => true,
        FaultKind::CpuContention => false,
        _ => noise.happens(0.5),
    };
    let gpu = one_gpu.then(|| noise.below(spec.gpus_per_host));
    let (host, size) = (noise.below(hosts), noise.log_between(least, most));
    let fault = Fault { gpu, ..Fault::new(host, kind, size, scale * noise.between(60.0, 280.0)) };
    let course = match noise.below(5) {
        0 => return vec![Fault { onset_s: 0.0, ..fault }],
        1 => Course::Ramp(scale * noise.between(60.0, 300.0)),
        2 if kind.slows_transfers() || noise.happens(0.5) => {
            Course::OnAndOff(scale * noise.between(40.0, 150.0), scale * noise.between(20.0, 100.0))
        }
        2 => Course::SomeSteps(noise.between(0.25, 0.75)),
        // Several hosts, under different switches where the job has more than one.
        3 if hosts >= 4 => {
            let count = (hosts / 64).clamp(2, 4);
            let another = |n: usize| Fault {
                host: (host + n * hosts / count) % hosts,
                size: (size * noise.between(0.7, 1.3)).clamp(least, most),
                ..fault
            };
            return (0..count).map(another).collect();
        }
        _ => Course::Steady,
    };
    vec![Fault { course, ..fault }]
}
