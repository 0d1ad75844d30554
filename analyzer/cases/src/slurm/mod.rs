//! Slurm, through `squeue`, `sinfo` and `scontrol`.

mod hostlist;

use crate::command::{self, Command, Output, plain_name};
use crate::config::SlurmConfig;
use crate::outside::{ActionError, Cordon, Migration, Placement, Scheduler, async_trait};
use laggard_detect::result::JobKey;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::time::Duration;

/// How Laggard's drain reasons start. Google's Slurm files a report by itself for the reasons
/// `PERFORMANCE`, `SDC`, `XID` and `unspecified`, so a trial drain must never look like those.
const MARK: &str = "straggler: laggard case ";
/// No field is text that a job's owner chose.
const JOB_FIELDS: &str = "JobID:|,ArrayJobID:|,ArrayTaskID:|,HetJobID:|,State:|,RestartCnt:|,Requeue:|,\
                          BatchFlag:|,Partition:|,NodeList:|,ReqNodes:|,ExcNodes:|,Reason:";

pub(crate) struct Slurm {
    config: SlurmConfig,
}

struct Job {
    /// The name for `scontrol`. One task of an array has the array's own id, which names them all.
    target: String,
    state: String,
    restarts: u32,
    /// Why a requeue would not bring it back.
    immovable: Option<&'static str>,
    partition: String,
    nodes: Vec<String>,
    required: Vec<String>,
    excluded: Vec<String>,
    reason: String,
}

/// Host lists: those that the job had, and the hosts that it is to keep.
#[derive(Serialize, Deserialize)]
struct Plan {
    required: String,
    excluded: String,
    keep: String,
}

impl Job {
    fn parse(line: &str) -> Option<Job> {
        let fields: Vec<_> = line.splitn(13, '|').map(str::trim).collect();
        let [
            id,
            array,
            task,
            het,
            state,
            restarts,
            requeue,
            batch,
            partition,
            nodes,
            required,
            excluded,
            reason,
        ] = fields[..]
        else {
            return None;
        };
        let immovable = match (batch, requeue, het) {
            ("0", _, _) => Some("it is not a batch job"),
            (_, "0", _) => Some("it was submitted with --no-requeue"),
            (_, _, "0" | "N/A") => None,
            _ => Some("it is a heterogeneous job"),
        };
        let hosts = |list: &str| hostlist::expand(list.trim_start_matches("(null)"));
        Some(Job {
            target: if task == "N/A" { id.into() } else { format!("{array}_{task}") },
            state: state.into(),
            restarts: restarts.parse().ok()?,
            immovable,
            partition: partition.into(),
            nodes: hosts(nodes)?,
            required: hosts(required)?,
            excluded: hosts(excluded)?,
            reason: reason.into(),
        })
    }

    fn is_queued(&self) -> bool {
        matches!(&*self.state, "PENDING" | "REQUEUED" | "REQUEUE_HOLD")
    }

    /// Whether `requeuehold` holds it. A hold that a person placed has another reason.
    fn is_held_for_requeue(&self) -> bool {
        self.reason.replace('_', " ").contains("requeued in held state")
    }
}

impl Slurm {
    pub fn new(config: SlurmConfig) -> Self {
        Slurm { config }
    }

    fn timeout(&self) -> Duration {
        Duration::from_secs_f64(self.config.timeout_s)
    }

    async fn run(&self, program: &str, arguments: &[&str]) -> Result<Output, ActionError> {
        let mut command =
            Command::new(self.config.bin_dir.clone().unwrap_or_default().join(program));
        // Such variables filter what the tools list.
        for (name, _) in std::env::vars_os() {
            if name.to_string_lossy().starts_with(&format!("{}_", program.to_uppercase())) {
                command.env_remove(name);
            }
        }
        command::run(command.args(arguments), self.timeout()).await
    }

    async fn scontrol(&self, arguments: &[&str]) -> Result<(), ActionError> {
        self.run("scontrol", arguments).await?.checked().map(drop)
    }

    /// A job that has not ended.
    async fn job(&self, id: &str) -> Result<Option<Job>, ActionError> {
        if id.is_empty() || !id.bytes().all(|byte| byte.is_ascii_digit()) {
            return Err(ActionError::Refused(format!("{id:?} is not a Slurm job id")));
        }
        let output = self
            .run("squeue", &["--noheader", "--all", "--jobs", id, "--Format", JOB_FIELDS])
            .await?;
        if output.stderr.contains("Invalid job id") {
            return Ok(None);
        }
        let listing = output.checked()?;
        let Some(line) =
            listing.lines().find(|line| line.split('|').next().map(str::trim) == Some(id))
        else {
            return Ok(None);
        };
        let unreadable =
            || ActionError::Unavailable(format!("squeue's answer cannot be read: {line:.300}"));
        let job = Job::parse(line).ok_or_else(unreadable)?;
        let live = [
            "RUNNING",
            "COMPLETING",
            "CONFIGURING",
            "SUSPENDED",
            "STOPPED",
            "RESIZING",
            "SIGNALING",
        ];
        Ok((job.is_queued() || live.contains(&&*job.state)).then_some(job))
    }

    /// The job, once its processes have stopped if they are stopping.
    async fn settled_job(&self, id: &str) -> Result<Option<Job>, ActionError> {
        let deadline = tokio::time::Instant::now() + self.timeout();
        while tokio::time::Instant::now() < deadline {
            match self.job(id).await? {
                Some(job) if job.state == "COMPLETING" => {
                    tokio::time::sleep(Duration::from_millis(500)).await
                }
                job => return Ok(job),
            }
        }
        Err(ActionError::Unavailable(format!("job {id} is still stopping")))
    }

    /// Why a node is out of service, if it is.
    async fn reason(&self, host: &str) -> Result<Option<String>, ActionError> {
        let arguments =
            ["--noheader", "--all", "--Node", "--nodes", plain_name(host)?, "--format", "%E"];
        let listing = self.run("sinfo", &arguments).await?.checked()?;
        let unknown = || ActionError::Refused(format!("Slurm has no node {host}"));
        let reason = listing.lines().next().ok_or_else(unknown)?.trim();
        Ok((reason != "none").then(|| reason.into()))
    }

    async fn spares(&self, job: &Job) -> Result<usize, ActionError> {
        let arguments =
            ["--noheader", "--all", "--Node", "--partition", &job.partition, "--format", "%T|%N"];
        let listing = self.run("sinfo", &arguments).await?.checked()?;
        // A cloud node that is powered down, or powering up or down, is idle too.
        let idle = (listing.lines().filter_map(|line| line.trim().split_once('|')))
            .filter(|(state, _)| state.trim_end_matches(['~', '#', '%', '!']) == "idle")
            .filter(|(_, node)| !job.excluded.iter().any(|excluded| excluded == node));
        Ok(idle.collect::<BTreeSet<_>>().len())
    }

    /// Sets a queued job's hosts, and lets it start at once.
    async fn place(&self, job: &Job, required: &str, excluded: &str) -> Result<(), ActionError> {
        let settings = [
            format!("JobId={}", job.target),
            format!("ReqNodeList={required}"),
            format!("ExcNodeList={excluded}"),
        ];
        self.scontrol(&["update", &settings[0], &settings[1], &settings[2]]).await?;
        if job.is_held_for_requeue() {
            self.scontrol(&["update", &settings[0], "StartTime=now"]).await?;
            self.scontrol(&["release", &job.target]).await?;
        }
        Ok(())
    }
}

fn stored_plan(migration: &Migration) -> Result<Plan, ActionError> {
    Plan::deserialize(&migration.plan)
        .map_err(|error| ActionError::Refused(format!("the plan is not Slurm's: {error}")))
}

#[async_trait]
impl Scheduler for Slurm {
    fn name(&self) -> &'static str {
        "slurm"
    }

    async fn placement(&self, job: &str) -> Result<Placement, ActionError> {
        Ok(match self.job(job).await? {
            Some(job) if job.state == "RUNNING" => {
                Placement::Running { attempt: Some(job.restarts), hosts: job.nodes }
            }
            Some(job) => Placement::Waiting(format!("{} ({})", job.state, job.reason)),
            None => Placement::Ended,
        })
    }

    async fn jobs_on(&self, host: &str) -> Result<Vec<String>, ActionError> {
        let states = "--states=RUNNING,SUSPENDED,CONFIGURING,STOPPED";
        let arguments =
            ["--noheader", "--all", states, "--nodelist", plain_name(host)?, "--format", "%A"];
        Ok(self
            .run("squeue", &arguments)
            .await?
            .checked()?
            .split_whitespace()
            .map(Into::into)
            .collect())
    }

    async fn cordon(&self, host: &str, case: i64) -> Result<Cordon, ActionError> {
        // A second drain would replace the first one's reason.
        if let Some(reason) = self.reason(host).await?.filter(|reason| !reason.starts_with(MARK)) {
            return Ok(Cordon::Theirs(reason));
        }
        let (node, reason) = (format!("NodeName={host}"), format!("Reason={MARK}{case}"));
        self.scontrol(&["update", &node, "State=DRAIN", &reason]).await?;
        Ok(Cordon::Ours)
    }

    async fn uncordon(&self, host: &str) -> Result<bool, ActionError> {
        let ours = self.reason(host).await?.is_some_and(|reason| reason.starts_with(MARK));
        if ours {
            self.scontrol(&["update", &format!("NodeName={host}"), "State=RESUME"]).await?;
        }
        Ok(ours)
    }

    async fn plan(&self, key: &JobKey, hosts: &[String]) -> Result<serde_json::Value, ActionError> {
        let id = &key.id;
        let job = self
            .job(id)
            .await?
            .ok_or_else(|| ActionError::Refused(format!("job {id} has ended")))?;
        let keep: Vec<_> = job.nodes.iter().filter(|node| !hosts.contains(node)).cloned().collect();
        let keep = hostlist::compress(&keep);
        let pinned = hosts.iter().any(|host| job.required.contains(host));
        if let Some(why) = job.immovable.or(pinned.then_some("it requires that host by name")) {
            return Err(ActionError::Manual {
                reason: format!("job {id} cannot be requeued elsewhere, because {why}"),
                step: format!(
                    "Have its owner stop job {id} and submit it again with `--nodelist={keep} --exclude={}`. \
                     Laggard judges the move.",
                    hosts.join(",")
                ),
            });
        }
        let spares = self.spares(&job).await?;
        if spares < hosts.len() {
            let (partition, needed) = (&job.partition, hosts.len());
            return Err(ActionError::NoSpare(format!(
                "partition {partition} has {spares} idle nodes, and {needed} are needed"
            )));
        }
        let (required, excluded) =
            (hostlist::compress(&job.required), hostlist::compress(&job.excluded));
        Ok(serde_json::json!(Plan { required, excluded, keep }))
    }

    async fn migrate(&self, migration: &Migration) -> Result<(), ActionError> {
        let (JobKey { id, attempt, .. }, plan) = (&migration.job, stored_plan(migration)?);
        let ended = || ActionError::Refused(format!("job {id} has ended"));
        let mut job = self.settled_job(id).await?.ok_or_else(ended)?;
        if !job.is_queued() && job.restarts == *attempt {
            self.scontrol(&["requeuehold", &job.target]).await?;
            job = self.settled_job(id).await?.ok_or_else(ended)?;
        }
        if job.is_queued() {
            // Without the hosts to keep, Slurm may change them all, which spoils the test.
            let excluded = format!("{},{}", plan.excluded, migration.hosts.join(","));
            self.place(&job, &plan.keep, excluded.trim_start_matches(',')).await?;
        } else if job.restarts == *attempt {
            return Err(ActionError::Unavailable(format!("job {id} is still {}", job.state)));
        }
        Ok(())
    }

    async fn restore(&self, migration: &Migration) -> Result<(), ActionError> {
        let plan = stored_plan(migration)?;
        match self.settled_job(&migration.job.id).await? {
            Some(job) if job.is_queued() => self.place(&job, &plan.required, &plan.excluded).await,
            _ => Ok(()),
        }
    }
}
