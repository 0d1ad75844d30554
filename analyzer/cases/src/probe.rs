//! Probes as the API gives them: those that a case asks for, and the results that hosts send.

use crate::case::named;
use crate::error::Error;
use crate::handle::Cases;
use crate::hardware::Hardware;
use laggard_probe::{HostResult, Outcome, Test};
use laggard_telemetry::wire::MAX_NAME_BYTES;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

/// How the runs that cases ask for are named.
pub(crate) const RUN_PREFIX: &str = "case-";
/// The most GPUs of one host, and the most findings in its result.
const MAX_LISTED: usize = 64;
const MAX_FINDING_BYTES: usize = 2000;

named! {
    /// What a case's probe is for.
    ProbePurpose {
        /// To confirm the case.
        #[default]
        Suspect = "suspect",
        /// To return a reported host to service.
        Repair = "repair",
    }
}

named! {
    /// How far a case's probe has got.
    ProbePhase {
        #[default]
        Cordoning = "cordoning",
        /// For the jobs on the host to end, and for a migration test to.
        Waiting = "waiting",
        Starting = "starting",
        /// The scheduler has it, queued or running.
        Running = "running",
        /// A person must run it.
        ByHand = "by_hand",
    }
}

/// A probe that is under way.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Probing {
    /// The name under which its results count for the case.
    pub run: String,
    pub purpose: ProbePurpose,
    pub phase: ProbePhase,
    /// When that phase began.
    pub phase_s: f64,
    /// The operator who asked for it. `null` under the policy.
    pub requested_by: Option<String>,
}

/// What came of a probe that a case asked for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct EndedProbe {
    pub run: String,
    pub purpose: ProbePurpose,
    pub ended_s: f64,
    /// `unknown` too if no result came, or one that was not of this hardware.
    pub result: Outcome,
    /// Why it did not pass, as sentences with their figures.
    pub findings: Vec<String>,
    pub slow_tests: Vec<Test>,
}

/// A host's result as it is sent and stored.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct ProbeRecord {
    pub cluster: String,
    pub hardware: Hardware,
    #[serde(flatten)]
    pub result: HostResult,
}

/// Whose results to give. They come newest first.
#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ProbeFilter {
    pub host: String,
    /// `default` if left out.
    pub cluster: Option<String>,
    /// A GPU's UUID: the results of the machine that has it, under any name, in place of the host's.
    pub gpu: Option<String>,
}

impl ProbeRecord {
    fn check(&self) -> Result<(), Error> {
        let HostResult { run, host, findings, .. } = &self.result;
        let mut names = [run, host, &self.cluster].into_iter().chain(self.hardware.parts());
        let is_usable = names.all(|name| (1..=MAX_NAME_BYTES).contains(&name.len()))
            && self.hardware.gpu_uuids.len().max(findings.len()) <= MAX_LISTED
            && findings.iter().all(|finding| finding.len() <= MAX_FINDING_BYTES);
        is_usable.then_some(()).ok_or_else(|| {
            Error::Invalid(format!(
                "a result needs a run, a host and a cluster of up to {MAX_NAME_BYTES} bytes, and may have \
                 {MAX_LISTED} GPUs, and {MAX_LISTED} findings of {MAX_FINDING_BYTES} bytes"
            ))
        })
    }
}

impl Cases {
    /// Stores a host's result, and gives it to the case that asked for it. The caller has checked
    /// that the sender may speak for the host.
    pub async fn take_probe(&self, mut record: ProbeRecord) -> Result<(), Error> {
        record.check()?;
        record.result.time_s = self.0.now_s();
        let setup = &self.0.setup;
        let is_for_a_case = record.result.run.starts_with(RUN_PREFIX)
            && (!setup.store.is_shared() || record.cluster == setup.config.cluster);
        // Thousands of hosts send at once, and an order must not queue behind them all.
        let _place = self.0.probe_results.lock().await;
        let change = async {
            let mut turn = self.0.store().await?.take_turn().await?;
            turn.save_probe(&record).await?;
            if !is_for_a_case {
                return self.0.commit(turn, &[]).await;
            }
            let mut ledger = self.0.load(&mut turn, &record.cluster).await?;
            ledger.take_probe_result(&record);
            self.commit(turn, &ledger).await
        };
        self.0.timed(change).await
    }

    pub async fn probes(&self, filter: &ProbeFilter) -> Result<Vec<ProbeRecord>, Error> {
        self.0.timed(async { self.0.store().await?.probes(filter).await }).await
    }
}
