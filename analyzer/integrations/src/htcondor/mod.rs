//! HTCondor: a startd attribute keeps new work off a machine, and `condor_vacate_job` moves a job.
//! `condor_drain` is never used, since it evicts the jobs in the machine's other slots too.

mod job;
mod machine;
mod tools;

use crate::settings::{self, DEFAULT_TIMEOUT_S};
use crate::{ConfigError, Integration, Outside};
use job::{Job, JobId};
use laggard_cases_core::outside::{
    ActionError, Cordon, Migration, Placement, Scheduler, async_trait,
};
use laggard_detect::result::JobKey;
use machine::{MARK, Slot};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use std::collections::BTreeSet;
use std::path::PathBuf;
use tools::Tools;

/// `[schedulers.htcondor]`.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Where the tools are, if not on the `PATH`.
    bin_dir: PathBuf,
    /// Whether a move waits for a free slot. A pool that is always full frees one only by matching.
    require_spare: bool,
    timeout_s: f64,
}

impl Default for Settings {
    fn default() -> Self {
        Settings { bin_dir: PathBuf::new(), require_spare: true, timeout_s: DEFAULT_TIMEOUT_S }
    }
}

impl Integration for Settings {
    fn add_to(&self, outside: &mut Outside) -> Result<(), ConfigError> {
        let timeout = settings::timeout("htcondor", self.timeout_s)?;
        let tools = Tools { bin_dir: self.bin_dir.clone(), timeout };
        outside.schedule_with(HtCondor { tools, require_spare: self.require_spare })
    }
}

struct HtCondor {
    tools: Tools,
    require_spare: bool,
}

impl HtCondor {
    /// Why vacating the job would end it, or would not move it.
    async fn danger(
        &self,
        id: JobId<'_>,
        job: &Job,
        hosts: &[String],
    ) -> Result<Option<String>, ActionError> {
        if let Some(host) = hosts.iter().find(|host| job.requires_by_name(host)) {
            return Ok(Some(format!("its requirements name {host}")));
        }
        if job.is_parallel() {
            let arguments = ["-name", id.schedd, "-allusers", &id.cluster.to_string()];
            if self.tools.ads::<IgnoredAny>("condor_q", &arguments, "ProcId").await?.len() > 1 {
                return Ok(Some("it has several procs, and only the first counts restarts".into()));
            }
        }
        let policy = id.fatal_policy(&self.tools, job).await?;
        Ok(policy.map(|name| format!("one more start would set off {name}")))
    }

    /// The machines outside the job that have a free slot large enough for it.
    async fn spares(&self, id: JobId<'_>, job: &Job) -> Result<usize, ActionError> {
        // The dedicated scheduler keeps its claims on idle slots.
        let free = match job.is_parallel() {
            true => {
                "DedicatedScheduler =!= undefined && member(State, {\"Unclaimed\", \"Claimed\"})"
            }
            false => "State == \"Unclaimed\"",
        };
        let needs = id.needs(&self.tools).await?;
        let constraint = format!("{free} && Activity == \"Idle\" && Start =!= false && {needs}");
        let arguments = ["-constraint", &constraint, "-af", "Machine"];
        let listing = self.tools.ask("condor_status", &arguments).await?;
        let machines: BTreeSet<_> = listing.lines().map(String::from).collect();
        Ok(machines.difference(&job.machines()).count())
    }
}

#[async_trait]
impl Scheduler for HtCondor {
    fn name(&self) -> &'static str {
        "htcondor"
    }

    async fn placement(&self, job: &str) -> Result<Placement, ActionError> {
        let job = JobId::parse(job)?.read(&self.tools).await?;
        Ok(job.map_or(Placement::Ended, |job| job.placement()))
    }

    async fn jobs_on(&self, host: &str) -> Result<Vec<String>, ActionError> {
        let slots = machine::slots(&self.tools, host).await?;
        // A global id ends in the time of submission.
        let ids = slots.iter().filter_map(|slot| slot.global_job_id.as_ref()?.rsplit_once('#'));
        Ok(Vec::from_iter(ids.map(|(id, _)| id.into()).collect::<BTreeSet<_>>()))
    }

    /// The mark stands beside anyone else's drain, which may end by itself.
    async fn cordon(&self, host: &str, case: i64) -> Result<Cordon, ActionError> {
        machine::mark(&self.tools, host, Some(case)).await.map(|_| Cordon::Ours)
    }

    async fn uncordon(&self, host: &str) -> Result<bool, ActionError> {
        machine::mark(&self.tools, host, None).await
    }

    async fn plan(&self, key: &JobKey, hosts: &[String]) -> Result<Value, ActionError> {
        let (name, id) = (&key.id, JobId::parse(&key.id)?);
        let job = id.read(&self.tools).await?;
        let job = job.ok_or_else(|| ActionError::Refused(format!("job {name} has ended")))?;
        if let Some(why) = self.danger(id, &job, hosts).await? {
            let elsewhere: Vec<_> =
                hosts.iter().map(|host| format!("Machine != \"{host}\"")).collect();
            return Err(ActionError::Manual {
                reason: format!("job {name} is not safe to vacate: {why}"),
                step: format!(
                    "Have its owner remove it and submit it again with `requirements = {}`. \
                     Laggard judges the move.",
                    elsewhere.join(" && ")
                ),
            });
        }
        for host in hosts {
            if !machine::slots(&self.tools, host).await?.iter().all(Slot::heeds_mark) {
                return Err(ActionError::Manual {
                    reason: format!("{host} cannot be cordoned: its START does not test {MARK}"),
                    step: format!(
                        "Give {host} the settings on the manual's HTCondor page, run \
                         `condor_reconfig -name {host}`, and test again."
                    ),
                });
            }
        }
        if self.require_spare {
            let (found, needed) = (self.spares(id, &job).await?, hosts.len());
            if found < needed {
                let text =
                    format!("{found} other machines have room for the job, and it needs {needed}");
                return Err(ActionError::NoSpare(text));
            }
        }
        Ok(Value::Null)
    }

    async fn migrate(&self, migration: &Migration) -> Result<(), ActionError> {
        let (JobKey { id: name, attempt, .. }, id) =
            (&migration.job, JobId::parse(&migration.job.id)?);
        let job = id.read(&self.tools).await?;
        let job = job.ok_or_else(|| ActionError::Refused(format!("job {name} has ended")))?;
        if job.running_attempt() != Some(*attempt) {
            return Ok(());
        }
        let output =
            self.tools.order("condor_vacate_job", &["-name", id.schedd, &id.local()]).await?;
        if output.stderr.contains("Permission denied") {
            return Err(ActionError::Manual {
                reason: format!("the analyzer's user is no queue superuser of {}", id.schedd),
                step: format!("Run `{}` as the job's owner or as a queue superuser.", output.line),
            });
        }
        output.checked().map(drop)
    }

    /// A vacated job is idle, and nothing in its ad has been changed.
    async fn restore(&self, _: &Migration) -> Result<(), ActionError> {
        Ok(())
    }
}
