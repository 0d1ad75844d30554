//! A job in a schedd's queue.

use super::sandbox::{self, Transfer};
use super::tools::{Tools, expression, unreadable};
use crate::command::plain_name;
use laggard_cases_core::outside::{ActionError, Placement};
use serde::Deserialize;
use serde_json::Value;
use std::collections::BTreeSet;

const ATTRIBUTES: &str = "JobStatus,JobUniverse,NumShadowStarts,RemoteHost,AllRemoteHosts,\
                          HoldReason,Requirements,PeriodicRemove,PeriodicHold";
const PARALLEL_UNIVERSE: u32 = 11;
const RUNNING: u32 = 2;

/// The parts of `SCHEDD#CLUSTER.PROC`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct JobId<'a> {
    pub schedd: &'a str,
    pub cluster: u32,
    pub proc: u32,
}

impl<'a> JobId<'a> {
    pub fn parse(id: &'a str) -> Result<Self, ActionError> {
        let parts = || {
            let (schedd, job) = id.split_once('#')?;
            let (cluster, proc) = job.split_once('.')?;
            schedd.split('@').try_for_each(|part| plain_name(part).ok().map(drop))?;
            Some(JobId { schedd, cluster: cluster.parse().ok()?, proc: proc.parse().ok()? })
        };
        parts()
            .ok_or_else(|| ActionError::Refused(format!("job {id:?} is not SCHEDD#CLUSTER.PROC")))
    }

    /// Its name within its schedd.
    pub fn local(&self) -> String {
        format!("{}.{}", self.cluster, self.proc)
    }

    /// Its ad, if it is in the queue.
    pub async fn read(&self, tools: &Tools) -> Result<Option<Job>, ActionError> {
        let arguments = ["-name", self.schedd, "-allusers", &self.local()];
        Ok(tools.ads("condor_q", &arguments, ATTRIBUTES).await?.pop())
    }

    pub async fn transfer(&self, tools: &Tools) -> Result<Transfer, ActionError> {
        let arguments = ["-name", self.schedd, "-allusers", &self.local()];
        Ok(tools.ads("condor_q", &arguments, sandbox::ATTRIBUTES).await?.pop().unwrap_or_default())
    }

    /// The values of some expressions in its ad.
    async fn evaluate(&self, tools: &Tools, expressions: &[&str]) -> Result<String, ActionError> {
        let arguments = ["-name", self.schedd, "-allusers", &self.local(), "-af"];
        tools.ask("condor_q", &[&arguments, expressions].concat()).await
    }

    /// A constraint for slots that are large enough for it.
    pub async fn needs(&self, tools: &Tools) -> Result<String, ActionError> {
        let resources = ["Cpus", "Memory", "GPUs"];
        let requests = resources.map(|resource| format!("int(Request{resource} ?: 0)"));
        let text = self.evaluate(tools, &requests.each_ref().map(String::as_str)).await?;
        let amounts: Vec<u64> = text.split_whitespace().flat_map(str::parse).collect();
        if amounts.len() != resources.len() {
            return Err(unreadable("condor_q", text));
        }
        let at_least = |(resource, amount)| format!("({resource} ?: 0) >= {amount}");
        Ok(resources.iter().zip(amounts).map(at_least).collect::<Vec<_>>().join(" && "))
    }

    /// The periodic policy, its own or its schedd's, that one more start would set off.
    pub async fn fatal_policy(
        &self,
        tools: &Tools,
        job: &Job,
    ) -> Result<Option<&'static str>, ActionError> {
        let mut policies = vec![
            ("periodic_remove", job.periodic_remove.as_ref().map(expression)),
            ("periodic_hold", job.periodic_hold.as_ref().map(expression)),
        ];
        for name in ["SYSTEM_PERIODIC_REMOVE", "SYSTEM_PERIODIC_HOLD"] {
            let text =
                tools.ask("condor_config_val", &["-name", self.schedd, "-schedd", name]).await?;
            policies.push((name, Some(text).filter(|text| !text.starts_with("Not defined"))));
        }
        for (name, policy) in policies {
            let Some(policy) = policy else { continue };
            let [queued, restarted] = job.futures(policy.trim());
            if self.evaluate(tools, &[&queued, &restarted]).await?.contains("true") {
                return Ok(Some(name));
            }
        }
        Ok(None)
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Job {
    job_status: u32,
    job_universe: u32,
    num_shadow_starts: u32,
    remote_host: String,
    all_remote_hosts: String,
    hold_reason: String,
    requirements: Value,
    periodic_remove: Option<Value>,
    periodic_hold: Option<Value>,
}

impl Job {
    pub fn is_parallel(&self) -> bool {
        self.job_universe == PARALLEL_UNIVERSE
    }

    /// The attempt that runs now, if one does. `NumJobStarts` lags, so agents count shadows.
    pub fn running_attempt(&self) -> Option<u32> {
        (self.job_status == RUNNING).then(|| self.num_shadow_starts.saturating_sub(1))
    }

    /// Each machine once, however many of its slots the job has.
    pub fn machines(&self) -> BTreeSet<String> {
        let slots = if self.is_parallel() { &self.all_remote_hosts } else { &self.remote_host };
        let machines = slots.split(',').filter_map(|slot| slot.trim().rsplit('@').next());
        machines.filter(|machine| !machine.is_empty()).map(String::from).collect()
    }

    pub fn requires_by_name(&self, host: &str) -> bool {
        let (text, host) = (expression(&self.requirements).to_lowercase(), host.to_lowercase());
        text.contains(&format!("\"{host}\"")) || text.contains(&format!("@{host}\""))
    }

    pub fn placement(&self) -> Placement {
        match self.job_status {
            RUNNING => Placement::Running {
                attempt: self.running_attempt(),
                hosts: Vec::from_iter(self.machines()),
            },
            3 | 4 => Placement::Ended,
            5 => Placement::Waiting(format!("held: {:.300}", self.hold_reason)),
            6 => Placement::Waiting("transferring output".into()),
            7 => Placement::Waiting("suspended".into()),
            _ => Placement::Waiting("idle".into()),
        }
    }

    /// A policy inside ads that stand for the job after a move: back in the queue, and running again.
    fn futures(&self, policy: &str) -> [String; 2] {
        let vacates = u64::from(self.num_shadow_starts);
        [(1, vacates), (RUNNING, vacates + 1)].map(|(status, starts)| {
            format!(
                "[JobStatus = {status}; EnteredCurrentStatus = time(); NumVacates = {vacates}; \
                 NumJobStarts = {starts}; NumShadowStarts = {starts}; JobRunCount = {starts}; \
                 NumJobMatches = {starts}; Fires = ({policy}) ? true : false].Fires"
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn job(ad: Value) -> Job {
        serde_json::from_value(ad).unwrap()
    }

    #[test]
    fn an_id_names_one_job_and_cannot_be_an_option() {
        let id = JobId::parse("queue@cm.example#12.3").unwrap();
        assert_eq!((id.schedd, &*id.local()), ("queue@cm.example", "12.3"));
        for id in ["12.3", "s#12", "-all#1.0", "#1.0", "s#1.0 2.0", "s#-1.0", "a b#1.0", "s#1.0#7"]
        {
            assert!(JobId::parse(id).is_err(), "{id}");
        }
    }

    #[test]
    fn a_machine_counts_once_however_many_slots_the_job_has_there() {
        let slots = "slot1_1@a,slot1_2@a, slot2@second@b";
        let ad = json!({"JobStatus": 2, "JobUniverse": 11, "NumShadowStarts": 3, "AllRemoteHosts": slots});
        let hosts = vec!["a".into(), "b".into()];
        assert_eq!(job(ad).placement(), Placement::Running { attempt: Some(2), hosts });
    }

    #[test]
    fn a_queued_job_is_not_where_it_last_ran() {
        let ad = json!({"JobStatus": 1, "JobUniverse": 11, "AllRemoteHosts": "slot1@a"});
        assert_eq!(job(ad).placement(), Placement::Waiting("idle".into()));
        assert_eq!(job(json!({"JobStatus": 4})).placement(), Placement::Ended);
    }

    #[test]
    fn a_requirement_names_a_whole_machine() {
        let pinned =
            job(json!({"Requirements": "/Expr(Machine == \"GPU10\" || Name == \"slot1@b\")/"}));
        let named = ["gpu10", "b", "gpu1"].map(|host| pinned.requires_by_name(host));
        assert_eq!(named, [true, true, false]);
    }
}
