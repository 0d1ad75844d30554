//! Carries out a move, and takes back what it leaves.
//!
//! The job is never held. A hold outlasts the analyzer, and the scheduler overwrites its reason, so
//! that Laggard's cannot be told from a person's (`_job_runnable_test1` in `job_scheduler.c`). The
//! delay that Slurm puts after every requeue serves instead, and runs out by itself.

use super::job::{Job, ended};
use super::plan::{Plan, Steering, has_lists};
use super::tools::Tools;
use super::{hostlist, partition, power, reservation};
use crate::settings::stored_plan;
use laggard_cases_core::outside::{ActionError, Migration};
use std::time::Duration;
use tokio::time::{Instant, sleep};

/// A node refuses a job that starts again within the second in which it was stopped.
const RESTART_DELAY: Duration = Duration::from_secs(1);
/// The time between looks at a job that is stopping or starting.
const POLL: Duration = Duration::from_millis(500);

pub(super) struct Move<'a> {
    tools: &'a Tools,
    migration: &'a Migration,
    plan: Plan,
}

impl<'a> Move<'a> {
    pub fn new(tools: &'a Tools, migration: &'a Migration) -> Result<Self, ActionError> {
        Ok(Move { tools, migration, plan: stored_plan(migration)? })
    }

    pub async fn migrate(&self) -> Result<(), ActionError> {
        let (id, attempt) = (&self.migration.job.id, self.migration.job.attempt);
        let mut job = self.stopped_job().await?.ok_or_else(|| ended(id))?;
        if !job.is_queued() && job.restarts == attempt {
            self.secure_nodes(&job).await?;
            // Without `Incomplete`, a job that has just finished would run again.
            self.tools.scontrol(&["requeue", "Incomplete", &job.target]).await?;
            job = self.stopped_job().await?.ok_or_else(|| ended(id))?;
        }
        if job.restarts == attempt {
            return Err(ActionError::Unavailable(format!("job {id} is still {}", job.state)));
        }
        if self.awaits_restart(&job) {
            self.restart(&job, Some(self.plan.lists(&self.migration.hosts))).await?;
            job = self.job_after(Job::awaits_scheduler).await?.ok_or_else(|| ended(id))?;
        }
        // Slurm holds such a job, and would never try it again.
        if self.awaits_restart(&job) && job.reason == "BadConstraints" {
            self.restore().await?;
            return Err(ActionError::Refused(format!(
                "Slurm cannot start job {id} on the planned nodes (BadConstraints), so Laggard has \
                 put it back as its owner submitted it"
            )));
        }
        if job.state == "RUNNING" {
            // The move is made, so a failure here must not end the test. `unpin` tries again.
            let _ = self.release_nodes(Some(&job)).await;
        }
        Ok(())
    }

    pub async fn restore(&self) -> Result<(), ActionError> {
        let mut job = self.stopped_job().await?;
        if let Some(queued) = job.as_ref().filter(|job| self.awaits_restart(job)) {
            self.restart(queued, self.plan.pins(queued).then(|| self.plan.owners_lists())).await?;
            // The reservation stays for as long as it takes the job to get its nodes back.
            job = self.job_after(Job::awaits_scheduler).await?;
        }
        self.release_nodes(job.as_ref()).await.map(drop)
    }

    /// A running job's node lists cannot be changed. Left as they are, they would keep it queued
    /// for as long as any one of its hosts is down.
    pub async fn unpin(&self) -> Result<bool, ActionError> {
        let job = Job::read(self.tools, &self.migration.job.id).await?;
        let is_unpinned = match job.as_ref().filter(|job| self.plan.pins(job)) {
            Some(job) if job.is_queued() => {
                self.start_now(job, Some(self.plan.owners_lists())).await.map(|()| true)?
            }
            pinned => pinned.is_none(),
        };
        Ok(self.release_nodes(job.as_ref()).await? && is_unpinned)
    }

    /// Whether the job is queued by this move, and not by a later requeue.
    fn awaits_restart(&self, job: &Job) -> bool {
        job.is_queued() && job.restarts.checked_sub(1) == Some(self.migration.job.attempt)
    }

    /// Keeps other jobs and power saving off the planned nodes, and checks that they can be had.
    async fn secure_nodes(&self, job: &Job) -> Result<(), ActionError> {
        let (tools, plan, key) = (self.tools, &self.plan, &self.migration.job);
        power::exclude(tools, &plan.powered).await?;
        if plan.steering == Steering::Reservation {
            if job.reservation.as_ref().is_some_and(|name| !reservation::is_for(name, &key.id)) {
                return Err(ActionError::Refused(format!(
                    "job {} has changed reservation",
                    key.id
                )));
            }
            reservation::create(tools, key, job, &plan.destination()).await?;
        }
        let nodes = partition::members(tools, &job.partition).await?;
        let is_lost = |name: &String| {
            let node = nodes.get(name).filter(|node| node.reason.is_none());
            node.is_none_or(|node| plan.spares.contains(name) && !node.is_idle())
        };
        match hostlist::expand(&plan.destination()).into_iter().flatten().find(is_lost) {
            Some(node) => Err(ActionError::Refused(format!(
                "{node} was taken or drained after the move was planned"
            ))),
            None => Ok(()),
        }
    }

    /// Undoes `secure_nodes`. Says whether nothing of that is left.
    async fn release_nodes(&self, job: Option<&Job>) -> Result<bool, ActionError> {
        if self.plan.steering == Steering::Reservation {
            let own = reservation::name(&self.migration.job);
            reservation::delete(self.tools, job, |name| name == own).await?;
        }
        power::include(self.tools, &self.plan.powered, &self.migration.hosts).await
    }

    async fn restart(&self, job: &Job, lists: Option<[String; 2]>) -> Result<(), ActionError> {
        self.start_now(job, lists).await?;
        // Laggard 0.1.0 may have been replaced between its hold and its release.
        if self.plan.steering == Steering::Hold && job.is_held_for_requeue() {
            self.tools.scontrol(&["release", &job.target]).await?;
        }
        Ok(())
    }

    /// Sets a queued job's node lists, and lifts the delay that follows a requeue. Any update also
    /// lifts Slurm's hold for `BadConstraints`, and leaves a person's.
    async fn start_now(&self, job: &Job, lists: Option<[String; 2]>) -> Result<(), ActionError> {
        sleep(RESTART_DELAY).await;
        let Some([required, excluded]) = lists.filter(|lists| !has_lists(job, lists)) else {
            return job.update(self.tools, &["StartTime=now"]).await;
        };
        // `ReqNodeList` takes every other node away from a job that has started meanwhile. Such a
        // job refuses a start time, and one that takes it stays queued.
        job.update(self.tools, &["StartTime=now+5minutes"]).await?;
        let lists = [format!("ReqNodeList={required}"), format!("ExcNodeList={excluded}")];
        job.update(self.tools, &[&lists[0], &lists[1], "StartTime=now"]).await
    }

    /// The job, once its processes have stopped if they are stopping.
    async fn stopped_job(&self) -> Result<Option<Job>, ActionError> {
        let is_stopping = |job: &Job| job.state == "COMPLETING";
        match self.job_after(is_stopping).await? {
            Some(job) if is_stopping(&job) => Err(ActionError::Unavailable(format!(
                "job {} is still stopping",
                self.migration.job.id
            ))),
            job => Ok(job),
        }
    }

    /// The job, once a passing state is over or the time limit of a command has gone by.
    async fn job_after(&self, lasts: impl Fn(&Job) -> bool) -> Result<Option<Job>, ActionError> {
        let deadline = Instant::now() + self.tools.timeout;
        loop {
            match Job::read(self.tools, &self.migration.job.id).await? {
                Some(job) if lasts(&job) && Instant::now() < deadline => sleep(POLL).await,
                job => return Ok(job),
            }
        }
    }
}
