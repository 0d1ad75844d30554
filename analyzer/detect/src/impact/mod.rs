//! What each measured fault costs the job. Whether a host is named for it is decided later.

mod before;
pub mod busy_gpus;
pub mod growth;
pub mod late_ranks;
pub mod links;
mod rank_delay;
mod saving;
pub mod shape;
pub mod short_waits;
pub mod slow_links;
pub mod symptoms;
pub mod waited_for;

pub use shape::Shape;

use crate::measure::durations::ShortWaits;
use crate::measure::transfers::SlowLinks;
use crate::memory::Before;

/// How much longer a step is for a delay that takes up the share `lost` of it.
pub fn slowdown_of(lost: f32) -> f32 {
    /// No job is taken to lose more, so that the slowdown stays finite.
    const MOST_LOST: f32 = 0.95;
    lost / (1.0 - lost.min(MOST_LOST))
}

/// A host that a measurement has found slow or degraded, with what that costs.
#[derive(Clone, Debug)]
pub struct Candidate {
    pub member: usize,
    pub ranks: Vec<u32>,
    pub gpus: Vec<u32>,
    pub onset_s: f64,
    /// The mean step since [`Self::priced_from_s`], over what it would be without this host, less 1.
    pub cost: Option<f32>,
    /// How much longer than its peers it works in each step.
    pub delay_s: Option<f32>,
    /// How things were before the fault.
    pub before: Before,
    pub basis: Basis,
}

impl Candidate {
    /// The time from which `cost` is the mean.
    pub fn priced_from_s(&self) -> f64 {
        match &self.basis {
            Basis::Symptom(symptom) => symptom.first_seen_s,
            _ => self.onset_s,
        }
    }
}

/// The measurement that a candidate rests on.
#[derive(Clone, Debug)]
pub enum Basis {
    /// A rank is late by the times of its calls.
    LateRank(late_ranks::PricedRank),
    /// By calls that have no start times, a rank waits less than its peers.
    ShortWaits(ShortWaits),
    /// Nobody is late, and the host is in every group whose transfers are slow.
    SlowLinks(SlowLinks),
    /// By its counters, a GPU computes or idles while its peers wait.
    BusyGpu(busy_gpus::BusyGpu),
    /// A counter shows a fault, and no rank is seen to be late.
    Symptom(symptoms::PricedSymptom),
}

impl Basis {
    /// How much longer than its peers the host works, and how many peers those are.
    pub fn excess(&self) -> Option<(f32, usize)> {
        match self {
            Basis::LateRank(rank) => Some((rank.lateness.slower.mean, rank.peers)),
            Basis::ShortWaits(waits) => waits.span_s.map(|_| (waits.excess, waits.peers)),
            Basis::SlowLinks(_) => None,
            Basis::BusyGpu(gpu) => Some(gpu.excess()),
            Basis::Symptom(_) => None,
        }
    }

    /// Whether what is slow is the host's own work, rather than its transfers.
    pub fn slows_work(&self) -> bool {
        match self {
            Basis::LateRank(_) | Basis::ShortWaits(_) | Basis::BusyGpu(_) => true,
            Basis::SlowLinks(_) => false,
            Basis::Symptom(symptom) => symptom.slows_work(),
        }
    }
}
