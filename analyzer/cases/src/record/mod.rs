//! A case as it is stored: what is known of the host, and the machine that says where it stands.
//!
//! Later releases read these records, so a new field needs a default.

mod upgrade;
mod view;

use crate::case::{OtherJob, State, StepTime};
use crate::hardware::{Hardware, agree};
use crate::machine::{Machine, Stage, TestPhase};
use crate::outside::Instance;
use crate::probe::{EndedProbe, ProbePhase};
use laggard_detect::result::{JobKey, Suspect};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub id: i64,
    /// The number of lines in its timeline.
    pub version: u64,
    pub cluster: String,
    pub host: Host,
    pub slowness: Slowness,
    pub machine: Machine,
    #[serde(default)]
    pub probes: Vec<EndedProbe>,
    pub words: Words,
    pub opened_s: f64,
    /// When it entered its state.
    pub changed_s: f64,
    /// The id that its next new report will have, so that an approval can show the request.
    pub next_request_id: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Host {
    pub name: String,
    pub former_names: Vec<String>,
    pub hardware: Hardware,
    pub instance: Option<Instance>,
    /// The provider that gave `instance`, if that is known.
    pub provider: Option<String>,
    pub xids: Vec<u32>,
    pub other_jobs: Vec<String>,
    /// Whether an earlier case, in any cluster, reported this hardware.
    pub was_reported_before: bool,
    /// Whether its agent reports, and sees no job.
    pub is_idle: bool,
    /// Whether something suggests a repair, since its report or its last probe.
    pub may_be_repaired: bool,
}

/// The evidence against the host. [`crate::case::Case`] describes each field.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Slowness {
    pub job: JobKey,
    pub suspect: Suspect,
    pub also_slowed: Vec<OtherJob>,
    pub slow_in: Vec<JobKey>,
    pub physical_evidence: bool,
    pub is_only_host: bool,
    pub scheduler_agrees: bool,
    pub suspected_s: f64,
    pub last_slow_s: f64,
    pub slow_for_s: f64,
    pub well_for_s: f64,
    pub slow_steps: Option<StepTime>,
    pub latest_steps: Option<StepTime>,
    pub last_step_s: f64,
}

/// What the operator is told.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Words {
    pub summary: String,
    pub next_step: String,
    pub warnings: Vec<String>,
    /// What the scheduler says a person must do before the cordoned host can work again.
    pub remaining_steps: Vec<String>,
    pub report_command: Option<String>,
}

impl Host {
    /// Whether the two cases are about one machine, or about machines that share a part.
    pub fn is_same_machine(&self, other: &Host) -> bool {
        let instances = self.instance.as_ref().zip(other.instance.as_ref());
        let same_instance = instances.and_then(|(a, b)| agree(&a.id, &b.id));
        self.hardware.overlaps(&other.hardware)
            || self
                .hardware
                .is(&other.hardware)
                .or(same_instance)
                .unwrap_or(self.name == other.name)
    }
}

impl Record {
    pub fn stage(&self) -> &Stage {
        self.machine.stage()
    }

    pub fn state(&self) -> State {
        self.stage().state()
    }

    /// Whether this is still the faulty hardware, if that can be told.
    pub fn is_about(&self, seen: &Hardware) -> Option<bool> {
        let replaced = self.host.hardware.replaced_gpus(seen);
        let is_replaced = |&gpu: &u32| replaced.contains(&(gpu as usize));
        if !replaced.is_empty() && self.slowness.suspect.gpus.iter().all(is_replaced) {
            return Some(false);
        }
        self.host.hardware.is(seen)
    }

    /// Every job that it has evidence from.
    pub fn jobs(&self) -> impl Iterator<Item = &JobKey> {
        [&self.slowness.job].into_iter().chain(self.slowness.also_slowed.iter().map(|it| &it.job))
    }

    /// Whether it counts towards the cap on cordons: a test or a probe does from its start.
    pub fn takes_a_cordon(&self) -> bool {
        let phase = self.stage().running_test().map(|(_, phase)| phase);
        self.machine.is_cordoned()
            || self.machine.probe().is_some_and(|probe| probe.phase == ProbePhase::Cordoning)
            || matches!(phase, Some(TestPhase::Planning | TestPhase::Cordoning { is_done: false }))
    }
}
