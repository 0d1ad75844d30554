//! What can be wrong with a host, and how that runs in time.

use crate::Spec;
use crate::noise::chance;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FaultKind {
    /// A lower clock, with the thermal reason set.
    Thermal,
    /// A lower clock, with the power brake set.
    PowerBrake,
    /// A lower clock and less power, with no reason set.
    PowerDelivery,
    /// Memory stalls, with a storm of corrected errors.
    EccStorm,
    /// Slower work and no physical signature.
    PlainSlow,
    /// The GPUs idle in each step, with steal or pressure on the host.
    CpuContention,
    /// The GPUs idle in each step, and no counter says why.
    StarvedInput,
    /// A PCIe link at half or a quarter of its width.
    PcieDowngrade,
    NvlinkErrors,
    /// A port at half or a quarter of its rate.
    LinkRate,
    LinkErrors,
    Congestion,
    /// A port is down, and its sibling carries double.
    DeadPort,
    /// Transfers to and from the host take longer, and no counter shows it. It is never drawn.
    SilentLink,
}

impl FaultKind {
    /// The kinds that are drawn.
    pub const ALL: [FaultKind; 13] = {
        use FaultKind::*;
        [
            Thermal,
            PowerBrake,
            PowerDelivery,
            EccStorm,
            PlainSlow,
            CpuContention,
            StarvedInput,
            PcieDowngrade,
            NvlinkErrors,
            LinkRate,
            LinkErrors,
            Congestion,
            DeadPort,
        ]
    };

    pub(crate) fn slows_compute(self) -> bool {
        self <= FaultKind::PlainSlow
    }

    pub(crate) fn idles(self) -> bool {
        matches!(self, FaultKind::CpuContention | FaultKind::StarvedInput)
    }

    pub(crate) fn slows_transfers(self) -> bool {
        self >= FaultKind::PcieDowngrade
    }

    /// Whether the hardware has only a few speeds to fall back to.
    pub fn is_discrete(self) -> bool {
        matches!(self, FaultKind::PcieDowngrade | FaultKind::LinkRate | FaultKind::DeadPort)
    }
}

/// How a fault runs from its onset.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Course {
    Steady,
    /// Grows to its size over this many seconds.
    Ramp(f64),
    /// On for the first time and off for the second, again and again.
    OnAndOff(f64, f64),
    /// Hits this share of the steps, at random.
    SomeSteps(f64),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fault {
    /// An index into the job's hosts.
    pub host: usize,
    /// `None` is all of the host's GPUs.
    pub gpu: Option<usize>,
    pub kind: FaultKind,
    /// The share by which the work takes longer or, for transfers, about what they add to the step.
    pub size: f64,
    pub onset_s: f64,
    pub end_s: f64,
    pub course: Course,
}

impl Fault {
    /// A fault on all of a host's GPUs that starts at `onset_s` and stays.
    pub fn new(host: usize, kind: FaultKind, size: f64, onset_s: f64) -> Fault {
        Fault { host, gpu: None, kind, size, onset_s, end_s: f64::INFINITY, course: Course::Steady }
    }

    pub(crate) fn hits(&self, gpu: usize) -> bool {
        self.gpu.is_none_or(|own| own == gpu)
    }

    /// Its size in step number `step`, which starts at `time_s`.
    pub(crate) fn size_at(&self, time_s: f64, step: u64) -> f64 {
        let age_s = time_s - self.onset_s;
        let strength = match self.course {
            _ if age_s < 0.0 || time_s >= self.end_s => 0.0,
            Course::Ramp(over_s) if !self.kind.is_discrete() => (age_s / over_s).min(1.0),
            Course::OnAndOff(on_s, off_s) => f64::from(age_s % (on_s + off_s) < on_s),
            Course::SomeSteps(share) => f64::from(chance(self.size.to_bits(), step) < share),
            _ => 1.0,
        };
        self.size * strength
    }

    /// How many times longer the host's transfers take while the fault has `size`.
    pub(crate) fn transfer_factor(&self, spec: &Spec, size: f64) -> f64 {
        match self.kind {
            _ if size == 0.0 => 1.0,
            FaultKind::DeadPort => 2.0,
            kind if kind.is_discrete() => {
                if spec.transfer_factor(size) < 3.0 {
                    2.0
                } else {
                    4.0
                }
            }
            _ => spec.transfer_factor(size),
        }
    }
}
