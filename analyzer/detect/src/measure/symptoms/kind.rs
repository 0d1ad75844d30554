//! What a symptom's file declares.

use super::Symptom;
use crate::measure::ports::Traffic;
use crate::result::Cause;
use crate::window::MemberWindow;
use crate::window::devices::{GpuWindow, PortWindow};

#[derive(Debug)]
pub struct Kind {
    /// What follows the device's name in a sentence. `{}` stands for the reading.
    pub label: &'static str,
    pub unit: Unit,
    pub cause: Cause,
    pub effect: Effect,
    pub reader: Reader,
    pub threshold: Threshold,
}

impl Kind {
    /// Whether it slows a rank's own work rather than its transfers.
    pub fn slows_work(&self) -> bool {
        matches!(self.effect, Effect::LowClock | Effect::SlowsWork)
    }

    pub fn is(&self, other: &Kind) -> bool {
        self.label == other.label
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Unit {
    /// From 0 to 1.
    Share,
    Count,
    Megahertz,
    BytesPerS,
    BitsPerS,
}

/// What a symptom says of speed. The first two measure it. The rest are flags and counts, which can
/// only explain a slowdown that was measured in some other way.
#[derive(Clone, Copy, Debug)]
pub enum Effect {
    LowClock,
    /// The path of the host's transfers is narrower than its peers'. The function gives its load,
    /// from the traffic of the symptom's port, or else of the host's busiest.
    NarrowPath(fn(&Symptom, Traffic) -> Option<Load>),
    SlowsWork,
    SlowsTransfers,
    /// The same, where a busy switch gives it to all of its hosts.
    Congestion,
    /// Something slows the host's transfers, which may well be another host. It is always mild.
    BackPressure,
}

/// The shares of time for which a host's traffic fills a narrow path, and would fill a sound one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Load {
    pub narrow: f32,
    pub sound: f32,
}

/// Reads one device in one bucket, and so says who its peers are.
#[derive(Clone, Copy, Debug)]
pub enum Reader {
    /// Beside the job's GPUs of the same model. It is read only under load, because an idle GPU
    /// lowers its clocks and its link of its own accord.
    Gpu(fn(&GpuWindow, i64) -> Option<f32>),
    /// The same, with a second look at the other counters of a GPU that is past the threshold.
    GpuChecked(fn(&GpuWindow, i64) -> Option<f32>, fn(&Beside) -> Strength),
    /// Beside the port of the same name on the job's other hosts.
    Port(fn(&MemberWindow, &PortWindow, i64) -> Option<f32>),
    /// Beside the job's other hosts.
    Host(fn(&MemberWindow, i64) -> Option<f32>),
}

/// One GPU's present clock, power and tensor cycles a second, as shares of its peers'.
pub struct Beside {
    pub clock: Option<f32>,
    pub power: Option<f32>,
    pub work: Option<f32>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Strength {
    Absent,
    Mild,
    Full,
}

/// How far from its peers' median a reading must be.
#[derive(Clone, Copy, Debug)]
pub enum Threshold {
    /// At most this share of it, and clear of the peers' own spread.
    Below(f32),
    /// At least `floor`, plus `times` it.
    Above { floor: f32, times: f32 },
    /// For the share of time in which a fault's flag is set. It needs no peers.
    Flag,
}

impl Threshold {
    /// For counts of errors and events, which differ severalfold between healthy devices. Ten times
    /// is a margin.
    pub const fn count_above(floor: f32) -> Threshold {
        Threshold::Above { floor, times: 10.0 }
    }

    /// `spread` is the standard deviation among the peers.
    pub(super) fn is_passed(self, value: f32, usual: f32, spread: f32) -> bool {
        /// Normal spread puts one device in a billion this many deviations below the rest.
        const CLEAR_OF_SPREAD: f32 = 6.0;
        /// Margins: a flag counts when it is set for a tenth of the time, and four times as long
        /// as on peers.
        const FLAG_SHARE: f32 = 0.1;
        const FLAG_TIMES: f32 = 4.0;
        match self {
            Threshold::Below(share) => {
                value > 0.0 && value <= (share * usual).min(usual - CLEAR_OF_SPREAD * spread)
            }
            Threshold::Above { floor, times } => value >= floor + times * usual,
            Threshold::Flag => value >= FLAG_SHARE.max(FLAG_TIMES * usual),
        }
    }

    /// For a speed, how much longer the same work takes. For the rest, the excess over peers.
    pub(super) fn severity(self, value: f32, usual: f32) -> f32 {
        if matches!(self, Threshold::Below(_)) { usual / value - 1.0 } else { value - usual }
    }
}
