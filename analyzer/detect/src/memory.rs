//! What is remembered of a job from one evaluation to the next. Evidence bundles store it.

use crate::counters::waveform::JobRhythm;
use crate::pace::Baseline;
use crate::result::{Suspect, Verdict};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobMemory {
    pub verdict: Verdict,
    pub since_s: Option<f64>,
    pub baseline: Option<Baseline>,
    pub longest_pause_s: f32,
    pub rhythm: Option<JobRhythm>,
    /// By host: present suspects, and those cleared within the window.
    pub suspicions: BTreeMap<String, Suspicion>,
    /// By host, suspect or not: the job's step before its fault, for as long as that shows.
    pub steps_before: BTreeMap<String, f32>,
    /// Whether the remembered steps come from timings.
    pub in_seconds: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Suspicion {
    /// As last seen slow.
    pub suspect: Suspect,
    pub last_slow_s: f64,
    pub cleared: bool,
    /// Each relapse doubles the time for which it must be well before it is cleared.
    pub relapses: u32,
    pub before: Before,
}

/// How things were before a fault, kept for when the window has passed its onset.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Before {
    /// Each slow rank's excess over its peers, by its number.
    pub ranks: BTreeMap<u32, f32>,
    /// Each slow GPU's level of activity, by its index.
    pub gpus: BTreeMap<u32, f32>,
    /// The job's step, in the unit of its pace.
    pub step: Option<f32>,
}
