//! Symptoms: counters in which one device stands apart from its peers.
//!
//! To add one, give it a file with its `Kind` and a line in the list below.

mod history;
mod kind;
mod scan;

pub use history::History;
pub use kind::{Effect, Kind, Load, Unit};
pub use scan::find;

use std::sync::Arc;

macro_rules! symptoms {
    ($($file:ident,)*) => {
        $(mod $file;)*
        /// In the order in which they are given as evidence.
        const KINDS: &[&Kind] = &[$(&$file::KIND,)*];
    };
}

symptoms! {
    thermal_throttle,
    power_brake,
    low_clock,
    ecc_errors,
    cpu_steal,
    cpu_pressure,
    pcie_downgrade,
    pcie_replays,
    nvlink_errors,
    link_rate,
    port_down,
    link_errors,
    congestion,
    rerouted_traffic,
    transmit_wait,
}

/// One kind of symptom, in one device.
#[derive(Clone, Debug)]
pub struct Symptom {
    pub kind: &'static Kind,
    pub member: usize,
    /// The GPU or the port that shows it. With neither, it is the whole host's.
    pub gpu: Option<u32>,
    pub port: Option<Arc<str>>,
    /// The device's present reading, and its peers' median.
    pub value: f32,
    pub usual: f32,
    /// A mild symptom is worth telling, and is never taken for what slows the job.
    pub is_mild: bool,
    pub history: History,
}

impl Symptom {
    /// Whether it is evidence that the device works more slowly.
    pub fn shows_slow_work(&self) -> bool {
        self.kind.slows_work() && !self.is_mild
    }

    /// Whether it is in one of `gpus` or in their whole host. No `gpus` stands for all of the host's.
    pub fn touches(&self, gpus: &[u32]) -> bool {
        self.gpu.is_none_or(|gpu| gpus.is_empty() || gpus.contains(&gpu))
    }

    /// How bad it is, on a scale that holds within its kind.
    pub fn severity(&self) -> f32 {
        self.kind.threshold.severity(self.value, self.usual)
    }
}

/// The symptoms of one host, out of all that [`find`] gave.
pub fn of_host(symptoms: &[Symptom], member: usize) -> &[Symptom] {
    let first = symptoms.partition_point(|symptom| symptom.member < member);
    &symptoms[first..symptoms.partition_point(|symptom| symptom.member <= member)]
}

/// Whether a symptom shows that one of `gpus` computes slowly. No `gpus` stands for all of the host's.
pub fn backs_slow_compute(symptoms: &[Symptom], member: usize, gpus: &[u32]) -> bool {
    let mut own = of_host(symptoms, member).iter();
    own.any(|symptom| symptom.shows_slow_work() && symptom.touches(gpus))
}
