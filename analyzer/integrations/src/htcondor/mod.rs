//! HTCondor: a startd attribute keeps new work off a machine, and `condor_vacate_job` moves a job.
//! `condor_drain` is never used, since it evicts the jobs in the machine's other slots too.

mod absence;
mod job;
mod machine;
mod plan;
mod sandbox;
mod tools;

use crate::settings::{self, DEFAULT_TIMEOUT_S, stored_plan};
use crate::{ConfigError, Integration, MAX_NAMED_SPARES, Outside};
use absence::Absences;
use job::{Job, JobId};
use laggard_cases_core::outside::{
    ActionError, Cordon, Migration, MovePlan, NodeState, Placement, Scheduler, async_trait,
};
use laggard_detect::result::JobKey;
use machine::{MARK, Slot};
use plan::Plan;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::{Duration, Instant};
use tools::Tools;

/// A day outlasts a reboot, a reinstallation and an outage of the network.
const DEFAULT_GONE_AFTER_S: u32 = 86_400;

/// `[schedulers.htcondor]`.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Where the tools are, if not on the `PATH`.
    bin_dir: PathBuf,
    /// Whether a move waits for a free slot. A pool that is always full frees one only by matching.
    require_spare: bool,
    /// For how long the collector must lack a cordoned machine before that counts as gone.
    gone_after_s: u32,
    timeout_s: f64,
}

impl Default for Settings {
    fn default() -> Self {
        Settings {
            bin_dir: PathBuf::new(),
            require_spare: true,
            gone_after_s: DEFAULT_GONE_AFTER_S,
            timeout_s: DEFAULT_TIMEOUT_S,
        }
    }
}

impl Integration for Settings {
    fn add_to(&self, outside: &mut Outside) -> Result<(), ConfigError> {
        let timeout = settings::timeout("htcondor", self.timeout_s)?;
        let tools = Tools { bin_dir: self.bin_dir.clone(), timeout };
        let absences = Absences::new(Duration::from_secs(self.gone_after_s.into()));
        outside.schedule_with(HtCondor { tools, absences, require_spare: self.require_spare })
    }
}

struct HtCondor {
    tools: Tools,
    absences: Absences,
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

    /// The machines outside the job that have a free slot large enough for it, with their
    /// file system domains.
    async fn spares(
        &self,
        id: JobId<'_>,
        job: &Job,
    ) -> Result<BTreeMap<String, String>, ActionError> {
        // The dedicated scheduler keeps its claims on idle slots.
        let free = match job.is_parallel() {
            true => {
                "DedicatedScheduler =!= undefined && member(State, {\"Unclaimed\", \"Claimed\"})"
            }
            false => "State == \"Unclaimed\"",
        };
        let needs = id.needs(&self.tools).await?;
        let constraint = format!("{free} && Activity == \"Idle\" && Start =!= false && {needs}");
        let (mut spares, own) = (machine::domains(&self.tools, &constraint).await?, job.machines());
        spares.retain(|machine, _| !own.contains(machine));
        Ok(spares)
    }
}

/// A requirement that keeps a job off some machines.
fn elsewhere(hosts: &[String]) -> String {
    hosts.iter().map(|host| format!("Machine != \"{host}\"")).collect::<Vec<_>>().join(" && ")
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
        if self.inspect(host).await?.is_gone {
            return Ok(false);
        }
        machine::mark(&self.tools, host, None).await
    }

    async fn plan(&self, key: &JobKey, hosts: &[String]) -> Result<Value, ActionError> {
        let (name, id) = (&key.id, JobId::parse(&key.id)?);
        let job = id.read(&self.tools).await?;
        let job = job.ok_or_else(|| ActionError::Refused(format!("job {name} has ended")))?;
        if let Some(why) = self.danger(id, &job, hosts).await? {
            return Err(ActionError::Manual {
                reason: format!("job {name} is not safe to vacate: {why}"),
                step: format!(
                    "Have its owner remove it and submit it again with `requirements = {}`. \
                     Laggard judges the move.",
                    elsewhere(hosts)
                ),
            });
        }
        let (transfer, machines) = (id.transfer(&self.tools).await?, job.machines());
        let pool = machine::domains(&self.tools, "true").await?;
        // A machine that the collector lacks is in no domain that the job can have.
        let own = machines.iter().map(|name| pool.get(name).map_or("unknown", String::as_str));
        let sandbox = transfer.sandbox(own).ok_or_else(|| ActionError::Manual {
            reason: format!(
                "job {name} is not safe to vacate: its sandbox would be lost, with any checkpoint in it"
            ),
            step: format!(
                "If it keeps its checkpoints elsewhere, have its owner add `{}` to its requirements \
                 and run `condor_vacate_job {}`. Laggard judges the move. Else it needs \
                 `when_to_transfer_output = ON_EXIT_OR_EVICT` or `checkpoint_exit_code`.",
                elsewhere(hosts),
                id.local()
            ),
        })?;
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
        let spares = self.spares(id, &job).await?;
        let (found, needed) = (spares.len(), hosts.len());
        if self.require_spare && found < needed {
            let text =
                format!("{found} other machines have room for the job, and it needs {needed}");
            return Err(ActionError::NoSpare(text));
        }
        Ok(json!(Plan {
            spares: spares.into_keys().take(MAX_NAMED_SPARES).collect(),
            sandbox,
            is_parallel: job.is_parallel(),
            pool_has_other_domains: !transfer.is_shared_by(pool.values().map(String::as_str)),
        }))
    }

    fn describe(&self, migration: &Migration) -> MovePlan {
        let describe = |plan: Plan| plan.describe(&migration.job.id);
        stored_plan(migration).map(describe).unwrap_or_default()
    }

    async fn inspect(&self, host: &str) -> Result<NodeState, ActionError> {
        let is_listed = !machine::listed_slots(&self.tools, host).await?.is_empty();
        let is_gone = self.absences.is_gone(host, is_listed, Instant::now());
        let step = format!("HTCondor's collector does not list {host}. Start its startd.");
        let remaining_steps = Vec::from_iter((!is_listed && !is_gone).then_some(step));
        Ok(NodeState { is_gone, remaining_steps })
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
