//! Slurm, through `squeue`, `sinfo` and `scontrol`.

mod hostlist;
mod job;

use crate::case_tables::SlurmConfig;
use crate::command::{self, Command, Output, plain_name};
use crate::{ConfigError, Integration, Outside};
use job::Job;
use laggard_cases_core::outside::{
    ActionError, Cordon, Migration, Placement, Scheduler, async_trait,
};
use laggard_detect::result::JobKey;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::Duration;

/// How Laggard's drain reasons start. Google's Slurm files a report by itself for the reasons
/// `PERFORMANCE`, `SDC`, `XID` and `unspecified`, so a trial drain must never look like those.
const MARK: &str = "straggler: laggard case ";
/// A node refuses a job that starts again within the second in which it was stopped.
const RESTART_DELAY: Duration = Duration::from_secs(1);

pub(crate) struct Slurm {
    config: SlurmConfig,
}

/// Host lists.
#[derive(Serialize, Deserialize)]
struct Plan {
    /// As the job's owner gave it, like `excluded`.
    required: String,
    excluded: String,
    /// The hosts that the job is to keep.
    keep: String,
    /// Those that an earlier move made it keep, if it still requires them.
    kept: Option<String>,
}

impl Plan {
    fn of(migration: &Migration) -> Result<Plan, ActionError> {
        Plan::deserialize(&migration.plan)
            .map_err(|error| ActionError::Refused(format!("the plan is not Slurm's: {error}")))
    }

    /// Whether the hosts that the job requires are those that Laggard set.
    fn pins(&self, job: &Job) -> bool {
        self.kept.iter().chain([&self.keep]).any(|list| hostlist::holds(list, &job.required))
    }
}

impl Integration for SlurmConfig {
    fn add_to(&self, outside: &mut Outside) -> Result<(), ConfigError> {
        outside.schedule_with(Slurm { config: self.clone() })
    }
}

impl Slurm {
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
        let Some(fields) = self.job_line(id, ["--Format", job::FIELDS]).await? else {
            return Ok(None);
        };
        // `--Format` has no name for the excluded nodes in Slurm 22.05.
        let Some(excluded) = self.job_line(id, ["--format", "%A|%x"]).await? else {
            return Ok(None);
        };
        let unreadable =
            || ActionError::Unavailable(format!("squeue's answer cannot be read: {fields:.300}"));
        Ok(Some(Job::parse(&fields, &excluded).ok_or_else(unreadable)?).filter(Job::is_live))
    }

    /// What follows the id in a job's line. Asked for one task of an array, squeue may list all.
    async fn job_line(&self, id: &str, format: [&str; 2]) -> Result<Option<String>, ActionError> {
        let arguments = ["--noheader", "--all", "--jobs", id, format[0], format[1]];
        let mut output = self.run("squeue", &arguments).await?;
        if output.stderr.contains("Invalid job id") {
            return Ok(None);
        }
        // It leaves a field that it does not know empty, and succeeds.
        output.success &= !output.stderr.contains("Invalid job format");
        let listing = output.checked()?;
        let mut lines = listing.lines().filter_map(|line| line.split_once('|'));
        Ok(lines.find(|(first, _)| first.trim() == id).map(|(_, rest)| rest.into()))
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

    /// Checks that each host has an idle node with the same devices to take its place.
    async fn check_spares(
        &self,
        job: &Job,
        hosts: &[String],
        excluded: &[String],
    ) -> Result<(), ActionError> {
        let partition = &job.partition;
        let arguments = ["--noheader", "--Node", "--partition", partition, "--format", "%N|%T|%G"];
        let listing = self.run("sinfo", &arguments).await?.checked()?;
        // For each set of devices: the nodes that are needed, and those that are free.
        let mut counts = BTreeMap::<&str, (usize, usize)>::new();
        for line in listing.lines() {
            let [node, state, devices] = line.trim().splitn(3, '|').collect::<Vec<_>>()[..] else {
                continue;
            };
            // The brackets tell which sockets the devices are on.
            let count = counts.entry(devices.split('(').next().unwrap_or_default()).or_default();
            // A cloud node that is powered down, or powering up or down, is idle too.
            let free = state.trim_end_matches(['~', '#', '%', '!'])
                == if job.in_reservation { "reserved" } else { "idle" };
            count.0 += usize::from(hosts.iter().any(|host| host == node));
            count.1 += usize::from(free && !excluded.iter().any(|host| host == node));
        }
        match counts.into_values().find(|(needed, free)| free < needed) {
            Some((needed, free)) => Err(ActionError::NoSpare(format!(
                "partition {partition} has {free} idle nodes with the same devices, and needs {needed}"
            ))),
            None => Ok(()),
        }
    }

    async fn make_plan(
        &self,
        id: &str,
        hosts: &[String],
        earlier: Option<Plan>,
    ) -> Result<serde_json::Value, ActionError> {
        let job = self.job(id).await?.ok_or_else(|| ended(id))?;
        let keep: Vec<_> = job.nodes.iter().filter(|node| !hosts.contains(node)).cloned().collect();
        let [keep, required, excluded] =
            [&keep, &job.required, &job.excluded].map(|hosts| hostlist::compress(hosts));
        let plan = match earlier.filter(|earlier| earlier.pins(&job)) {
            Some(earlier) => Plan { keep, kept: Some(required), ..earlier },
            None => Plan { required, excluded, keep, kept: None },
        };
        let [required, excluded] =
            [&plan.required, &plan.excluded].map(|list| hostlist::expand(list).unwrap_or_default());
        let named = hosts.iter().any(|host| required.contains(host));
        if let Some(why) = job.immovable.or(named.then_some("it requires that host by name")) {
            return Err(ActionError::Manual {
                reason: format!("job {id} cannot be requeued elsewhere, because {why}"),
                step: format!(
                    "Have its owner stop job {id} and submit it again with \
                     `--nodelist={} --exclude={}`. Laggard judges the move.",
                    plan.keep,
                    hosts.join(",")
                ),
            });
        }
        self.check_spares(&job, hosts, &excluded).await?;
        Ok(serde_json::json!(plan))
    }

    /// Sets a queued job's hosts, and lifts the delay that follows a requeue.
    async fn place(&self, job: &Job, required: &str, excluded: &str) -> Result<(), ActionError> {
        let held = job.is_held_for_requeue();
        if !held
            && hostlist::holds(required, &job.required)
            && hostlist::holds(excluded, &job.excluded)
        {
            return Ok(());
        }
        tokio::time::sleep(RESTART_DELAY).await;
        let name = format!("JobId={}", job.target);
        // `ReqNodeList` takes every other node away from a job that has started meanwhile. Such a
        // job refuses a start time, and one that takes it stays queued.
        if !held {
            self.scontrol(&["update", &name, "StartTime=now+5minutes"]).await?;
        }
        let lists = [format!("ReqNodeList={required}"), format!("ExcNodeList={excluded}")];
        self.scontrol(&["update", &name, &lists[0], &lists[1], "StartTime=now"]).await
    }

    async fn place_and_release(
        &self,
        job: &Job,
        required: &str,
        excluded: &str,
    ) -> Result<(), ActionError> {
        self.place(job, required, excluded).await?;
        if job.is_held_for_requeue() {
            self.scontrol(&["release", &job.target]).await?;
        }
        Ok(())
    }
}

fn ended(id: &str) -> ActionError {
    ActionError::Refused(format!("job {id} has ended"))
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

    async fn plan(&self, job: &JobKey, hosts: &[String]) -> Result<serde_json::Value, ActionError> {
        self.make_plan(&job.id, hosts, None).await
    }

    async fn plan_again(&self, migration: &Migration) -> Result<serde_json::Value, ActionError> {
        self.make_plan(&migration.job.id, &migration.hosts, Plan::of(migration).ok()).await
    }

    async fn migrate(&self, migration: &Migration) -> Result<(), ActionError> {
        let (JobKey { id, attempt, .. }, plan) = (&migration.job, Plan::of(migration)?);
        let mut job = self.settled_job(id).await?.ok_or_else(|| ended(id))?;
        if !job.is_queued() && job.restarts == *attempt {
            self.scontrol(&["requeuehold", &job.target]).await?;
            job = self.settled_job(id).await?.ok_or_else(|| ended(id))?;
        }
        if job.is_queued() {
            // Without the hosts to keep, Slurm may change them all, which spoils the test.
            let excluded = format!("{},{}", plan.excluded, migration.hosts.join(","));
            self.place_and_release(&job, &plan.keep, excluded.trim_start_matches(',')).await?;
        } else if job.restarts == *attempt {
            return Err(ActionError::Unavailable(format!("job {id} is still {}", job.state)));
        }
        Ok(())
    }

    async fn restore(&self, migration: &Migration) -> Result<(), ActionError> {
        let plan = Plan::of(migration)?;
        match self.settled_job(&migration.job.id).await?.filter(Job::is_queued) {
            Some(job) => self.place_and_release(&job, &plan.required, &plan.excluded).await,
            None => Ok(()),
        }
    }

    /// A running job's lists cannot be changed. Left as they are, they would keep it queued for as
    /// long as any one of its hosts is down.
    async fn unpin(&self, migration: &Migration) -> Result<bool, ActionError> {
        let plan = Plan::of(migration)?;
        match self.job(&migration.job.id).await?.filter(|job| plan.pins(job)) {
            Some(job) if !job.is_queued() => Ok(false),
            Some(job) => self.place(&job, &plan.required, &plan.excluded).await.map(|()| true),
            None => Ok(true),
        }
    }
}
