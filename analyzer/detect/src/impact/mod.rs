//! What each measured fault costs the job. Whether a host is named for it is decided later.

pub mod busy_gpus;
pub mod links;
pub mod symptoms;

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
    /// The mean step since the onset, over what it would be without this host, less 1.
    pub cost: Option<f32>,
    /// How much longer than its peers it works in each step.
    pub delay_s: Option<f32>,
    /// How things were before the fault.
    pub before: Before,
    pub basis: Basis,
}

/// The measurement that a candidate rests on.
#[derive(Clone, Debug)]
pub enum Basis {
    /// A rank is late by the times of its calls.
    Timings { excess: Option<(f32, usize)>, evidence: Vec<String>, certain: bool },
    /// By its counters, a GPU computes or idles while its peers wait.
    BusyGpu(busy_gpus::BusyGpu),
    /// A counter shows a fault, and no rank is seen to be late.
    Symptom(symptoms::PricedSymptom),
}

impl Basis {
    /// How much longer than its peers the host works, and how many peers those are.
    pub fn excess(&self) -> Option<(f32, usize)> {
        match self {
            Basis::Timings { excess, .. } => *excess,
            Basis::BusyGpu(gpu) => Some(gpu.excess()),
            Basis::Symptom(_) => None,
        }
    }

    /// Whether what is slow is the host's own work, rather than its transfers.
    pub fn slows_work(&self) -> bool {
        match self {
            Basis::Timings { .. } | Basis::BusyGpu(_) => true,
            Basis::Symptom(symptom) => symptom.slows_work(),
        }
    }
}

/// The shares of the mean step that the job's own shape costs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Shape {
    pub stalls: f32,
    pub rotating: f32,
    pub heavy_role: f32,
}
