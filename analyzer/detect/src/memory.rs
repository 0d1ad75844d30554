//! What is remembered of a job from one evaluation to the next. Evidence bundles store it.

use crate::lost_time::LostTime;
use crate::result::{MissingRank, RankStack, StuckCall, Suspect, Verdict};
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
    /// The job's compute in such a step, where its GPUs' counters give that.
    pub work_before: BTreeMap<String, f32>,
    /// Whether the remembered steps come from timings.
    pub in_seconds: bool,
    /// The `kind` of the latest pace that had one.
    pub pace_kind: u64,
    /// The hang that the job is in, or ended in.
    pub hang: Option<Hang>,
    /// The host on which each rank was last a suspect, in this attempt or an earlier one.
    pub slow_ranks: BTreeMap<u32, String>,
    /// By number, the ranks that have been late from the start by the job's own doing.
    pub late_by_design: BTreeMap<u32, UsualLateness>,
    /// The restart within the attempt from which the rest of this dates.
    pub restarted_s: Option<f64>,
}

impl JobMemory {
    /// Whether the remembered steps are of other work, or read from another counter, than a pace of
    /// this `kind`. They are then nothing to compare with.
    pub fn is_other_pace(&self, kind: u64) -> bool {
        kind != 0 && ![0, kind].contains(&self.pace_kind)
    }

    /// Notes the kind of the job's pace.
    pub fn follow_pace(&mut self, kind: u64) {
        if self.is_other_pace(kind) {
            self.forget_steps();
            self.late_by_design.clear();
            self.suspicions.values_mut().for_each(|it| it.before.own_s.clear());
        }
        if kind != 0 {
            self.pace_kind = kind;
        }
    }

    /// Notes whether the job's pace comes from timings. Counters give steps in another unit.
    pub fn follow_unit(&mut self, in_seconds: bool) {
        if std::mem::replace(&mut self.in_seconds, in_seconds) != in_seconds {
            self.forget_steps();
        }
    }

    fn forget_steps(&mut self) {
        self.steps_before.clear();
        self.work_before.clear();
        self.suspicions.values_mut().for_each(|it| it.before.step = None);
    }
}

/// How late a rank is while its host is sound.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct UsualLateness {
    /// Its own time over its peers', less 1.
    pub excess: f32,
    /// Its delay with overlap undone, as a share of the step, where its places give that.
    pub delay: Option<f32>,
}

/// What a job that has stopped waits in.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hang {
    /// When it was last seen, and for how long no call had finished then.
    pub seen_s: f64,
    pub seconds: f32,
    /// The one with most ranks first. With none, the job may simply have stopped communicating.
    pub calls: Vec<StuckCall>,
    /// The ranks that never arrived, and those that made a different call.
    pub absent: Vec<MissingRank>,
    pub mismatched: Vec<MissingRank>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stacks: Vec<RankStack>,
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
    pub lost: LostTime,
}

/// How things were before a fault, kept for when the window has passed its onset.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Before {
    /// Each slow rank's excess over its peers, by its number.
    pub ranks: BTreeMap<u32, f32>,
    /// For a rank without equals, its own seconds in a step.
    pub own_s: BTreeMap<u32, f32>,
    /// Each slow GPU's level of activity, by its index.
    pub gpus: BTreeMap<u32, f32>,
    /// The job's step, in the unit of its pace.
    pub step: Option<f32>,
}

/// A job's pace over some time: the medians of its points, in the unit of that pace.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Level {
    pub step: f32,
    /// The standard error of `step`.
    pub error: f32,
    /// The part of the step in which a typical rank works.
    pub own: Option<f32>,
    /// The same for the slowest rank.
    pub top: Option<f32>,
}

/// The best pace that an attempt has kept up. It never rises, so a lasting slowdown never becomes
/// normal.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Baseline {
    /// The `kind` of the pace that it was taken from.
    pub kind: u64,
    pub level: Level,
}

/// The latest estimate of a job's step from its counters. The search is the costliest part of judging a small job, so an
/// estimate stands for a while.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobRhythm {
    pub made_s: f64,
    /// Where the job's hosts agree on one.
    pub step_s: Option<f64>,
    /// The GPUs' waits in a step.
    #[serde(rename = "rests")]
    pub waits: Option<f32>,
    /// The time between samples, where the GPUs give only their power at an instant.
    pub instants_s: Option<f32>,
    /// Whether that power is too smooth to tell work from waiting, as it is when averaged.
    pub blurred: bool,
}
