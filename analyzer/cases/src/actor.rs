//! Does the stored steps outside, one at a time.
//!
//! Each is a turn that picks it, the call, and a turn that takes the result. After a crash between
//! the two the step is still stored, and is done again.

use crate::case::{Problem, Report, ReportStatus, TaskKind};
use crate::error::Error;
use crate::handle::Shared;
use crate::hardware::agree;
use crate::outside::{
    ActionError, Instance, Migration, MovePlan, Placement, ProbeJob, Provider, Scheduler,
};
use crate::preview::Preview;
use crate::probe::ProbePhase;
use crate::record::Record;
use crate::rules::{Done, Ledger, ProbeNews, Work};
use crate::worker::IDLE;
use laggard_detect::result::JobKey;
use std::time::Duration;
use tokio::time::timeout;

/// The most that one step may take, whatever limits its own calls have.
const STEP_TIMEOUT: Duration = Duration::from_secs(600);
/// How long a person waits for a plan.
const PREVIEW_TIMEOUT: Duration = Duration::from_secs(45);

impl Shared {
    pub async fn act_for_ever(&self) {
        let idle = IDLE.min(Duration::from_secs_f64(self.setup.config.retry_s));
        loop {
            self.act_while_due().await;
            let _ = timeout(idle, self.tasks_changed.notified()).await;
        }
    }

    pub async fn act_while_due(&self) {
        loop {
            let acted = self.act().await;
            self.state().busy = false;
            if !matches!(acted, Ok(true)) {
                return;
            }
            self.refresh_status().await;
        }
    }

    /// Applies a rule to this analyzer's cluster, unless another analyzer acts on it.
    async fn decide<T>(&self, rule: impl FnOnce(&mut Ledger) -> T) -> Result<Option<T>, Error> {
        self.timed(async {
            let Some(mut turn) = self.lead().await? else { return Ok(None) };
            let mut ledger = self.load(&mut turn, &self.setup.config.cluster).await?;
            let result = rule(&mut ledger);
            let entries = turn.save(&ledger).await?;
            self.commit(turn, &entries).await?;
            self.note_moves(&ledger);
            Ok(Some(result))
        })
        .await
    }

    async fn act(&self) -> Result<bool, Error> {
        let cluster = &self.setup.config.cluster;
        if !self.timed(async { self.store().await?.has_work(cluster, self.now_s()).await }).await? {
            return Ok(false);
        }
        // An analyzer that hears no agent must not use a step as its claim on the lease.
        let leads = self.state().lease_until.is_some() || !self.setup.store.is_shared();
        self.state().busy = leads;
        if !leads {
            return Ok(false);
        }
        let Some(Some(work)) = self.decide(Ledger::next_work).await? else { return Ok(false) };
        let mut turned_away = false;
        let result = tokio::select! {
            biased;
            () = self.lease_lost() => return Ok(false),
            result = timeout(STEP_TIMEOUT, self.perform(&work, &mut turned_away)) => result,
        };
        let late = || Err(ActionError::Unavailable(format!("the step took over {STEP_TIMEOUT:?}")));
        let finish = |ledger: &mut Ledger| {
            if turned_away {
                ledger.clear_doubt(work.case.id);
            }
            ledger.finish_work(&work, result.unwrap_or_else(|_| late()));
        };
        Ok(self.decide(finish).await?.is_some())
    }

    fn scheduler(&self) -> Result<&dyn Scheduler, ActionError> {
        let missing = || ActionError::Refused("no scheduler is configured".into());
        self.setup.scheduler.as_deref().ok_or_else(missing)
    }

    fn provider(&self) -> Result<&dyn Provider, ActionError> {
        let missing = || ActionError::Refused("no provider is configured".into());
        self.setup.provider.as_deref().ok_or_else(missing)
    }

    async fn perform(&self, work: &Work, turned_away: &mut bool) -> Result<Done, ActionError> {
        let case = &work.case;
        let incomplete =
            || ActionError::Refused("the stored case lacks what this step needs".into());
        let migration = work.migration().ok_or_else(incomplete);
        let report = case.report().ok_or_else(incomplete);
        let probe = work.probe.as_ref().ok_or_else(incomplete);
        let host = &case.host.name;
        Ok(match work.kind {
            TaskKind::Verify => {
                self.verify(&case.slowness.job, std::slice::from_ref(host)).await?;
                Done::Verified
            }
            TaskKind::LookUp => {
                let instance = self.look_up(case).await?;
                let obstacles =
                    self.provider()?.obstacles(&instance).await.unwrap_or_else(|error| {
                        vec![format!("It is not known whether {host} can be reported: {error}")]
                    });
                Done::LookedUp(instance, obstacles)
            }
            TaskKind::Plan => {
                let (plan, words) = self.plan(migration?).await?;
                Done::Planned(plan, words)
            }
            TaskKind::Cordon => Done::Cordoned(self.scheduler()?.cordon(host, case.id).await?),
            TaskKind::Migrate => {
                self.scheduler()?.migrate(migration?).await?;
                Done::Migrated
            }
            TaskKind::Watch => {
                Done::Watched(self.scheduler()?.placement(&migration?.job.id).await?)
            }
            TaskKind::Restore => {
                self.scheduler()?.restore(migration?).await?;
                Done::Restored
            }
            TaskKind::Unpin => {
                let migration = migration?;
                Done::Unpinned(
                    migration.plan.is_null() || self.scheduler()?.unpin(migration).await?,
                )
            }
            TaskKind::Uncordon => Done::Uncordoned(self.scheduler()?.uncordon(host).await?),
            TaskKind::Inspect => Done::Inspected(self.scheduler()?.inspect(host).await?),
            TaskKind::Probe => {
                let phase = case.machine.probe().ok_or_else(incomplete)?.phase;
                Done::Probed(self.probe(probe?, phase).await?)
            }
            TaskKind::EndProbe => {
                self.scheduler()?.end_probe(probe?).await?;
                Done::ProbeEnded
            }
            TaskKind::Send => self.send(case, &report?, turned_away).await?,
            TaskKind::Follow => {
                let report = &report?;
                let operation = report.operation.as_ref().ok_or_else(incomplete)?;
                Done::Reported(self.provider()?.follow(report, operation).await?)
            }
        })
    }

    async fn probe(&self, probe: &ProbeJob, phase: ProbePhase) -> Result<ProbeNews, ActionError> {
        let scheduler = self.scheduler()?;
        let is_scheduled = scheduler.runs_probes() && !self.setup.config.probe_command.is_empty();
        Ok(match phase {
            ProbePhase::Cordoning => {
                ProbeNews::Cordoned(scheduler.cordon(&probe.host, probe.case).await?)
            }
            ProbePhase::Waiting | ProbePhase::ByHand => {
                match scheduler.jobs_on(&probe.host).await?[..] {
                    [] => ProbeNews::Idle { is_scheduled },
                    _ => ProbeNews::Busy,
                }
            }
            ProbePhase::Starting if !is_scheduled => {
                return Err(ActionError::Refused(
                    "the settings for probes have been removed".into(),
                ));
            }
            ProbePhase::Starting => {
                scheduler.start_probe(probe).await?;
                ProbeNews::Started
            }
            ProbePhase::Running => ProbeNews::Watched(scheduler.watch_probe(probe).await?),
        })
    }

    async fn plan(
        &self,
        migration: &Migration,
    ) -> Result<(serde_json::Value, MovePlan), ActionError> {
        let (scheduler, Migration { job, hosts, plan }) = (self.scheduler()?, migration);
        self.verify(job, hosts).await?;
        let plan = match plan.is_null() {
            true => scheduler.plan(job, hosts).await?,
            false => scheduler.plan_again(migration).await?,
        };
        let planned = Migration { plan, ..migration.clone() };
        let words = scheduler.describe(&planned);
        Ok((planned.plan, words))
    }

    /// Adds the scheduler's plan. Each takes many calls, so they are made one at a time.
    pub async fn add_plan(&self, preview: &mut Preview, migration: &Migration) {
        let planning = async {
            let _turn = self.previews.lock().await;
            self.plan(migration).await
        };
        let late =
            || ActionError::Unavailable(format!("the scheduler took over {PREVIEW_TIMEOUT:?}"));
        match timeout(PREVIEW_TIMEOUT, planning).await.unwrap_or_else(|_| Err(late())) {
            Ok((_, words)) => preview.plan = Some(words),
            Err(error) => {
                let given_up =
                    matches!(error, ActionError::Refused(_) | ActionError::Manual { .. });
                let reason = error.to_string();
                let manual_step =
                    if let ActionError::Manual { step, .. } = error { Some(step) } else { None };
                preview.problem =
                    Some(Problem { task: TaskKind::Plan, reason, manual_step, given_up });
            }
        }
    }

    /// Agents say where a job runs, and the scheduler must agree.
    async fn verify(&self, job: &JobKey, hosts: &[String]) -> Result<(), ActionError> {
        let scheduler = self.scheduler()?;
        let objection = match scheduler.placement(&job.id).await? {
            Placement::Running { attempt: Some(attempt), .. } if attempt != job.attempt => {
                format!("is in attempt {attempt}, not {}", job.attempt)
            }
            Placement::Running { hosts: actual, .. } => {
                let Some(host) = hosts.iter().find(|host| !actual.contains(host)) else {
                    return Ok(());
                };
                format!("does not run on {host}")
            }
            Placement::Waiting(_) | Placement::Ended => "is not running".into(),
        };
        Err(ActionError::Refused(format!(
            "{} says that job {} {objection}",
            scheduler.name(),
            job.id
        )))
    }

    /// An agent's instance id is never used to find a machine, but it must not contradict.
    async fn look_up(&self, case: &Record) -> Result<Instance, ActionError> {
        let instance = self.provider()?.look_up(&case.host.name).await?;
        let (claimed, actual) = (&case.host.hardware.instance_id, &instance.id);
        if agree(claimed, actual) == Some(false) {
            let host = &case.host.name;
            return Err(ActionError::Refused(format!(
                "{host} is instance {actual}, but its agent says {claimed}"
            )));
        }
        Ok(instance)
    }

    async fn send(
        &self,
        case: &Record,
        report: &Report,
        turned_away: &mut bool,
    ) -> Result<Done, ActionError> {
        let provider = self.provider()?;
        if report.in_doubt {
            match provider.find(report).await {
                Ok(Some(progress)) => return Ok(Done::Reported(progress)),
                Ok(None) => {}
                // A person has looked, and approved it again.
                Err(ActionError::Manual { .. }) if report.status == ReportStatus::Approved => {}
                Err(error) => return Err(error),
            }
        }
        self.check_target(case, report).await?;
        let commit = |ledger: &mut Ledger| ledger.commit_to_sending(case.id, report);
        let Ok(Some(committed)) = self.decide(commit).await else { return Ok(Done::Deferred) };
        let Some(committed) = committed? else { return Ok(Done::Deferred) };
        let sent = provider.send(&committed).await;
        *turned_away =
            !report.in_doubt && matches!(sent, Err(ActionError::Busy(_) | ActionError::Refused(_)));
        sent.map(Done::Reported)
    }

    /// Names are reused, and hosts get new work, in the time that a case takes.
    async fn check_target(&self, case: &Record, report: &Report) -> Result<(), ActionError> {
        let host = &case.host.name;
        if let Some(scheduler) = &self.setup.scheduler {
            if !case.slowness.scheduler_agrees {
                self.verify(&case.slowness.job, std::slice::from_ref(host)).await?;
            }
            if report.approved_by.is_none()
                && let Some(job) = scheduler.jobs_on(host).await?.first()
            {
                return Err(ActionError::Refused(format!(
                    "job {job} runs on {host}, so a person must decide"
                )));
            }
        }
        let (then, now) = (&report.instance, self.look_up(case).await?);
        let change = if (&now.id, &now.resource) != (&then.id, &then.resource) {
            format!("is now instance {}, and the case is about {}", now.id, then.id)
        } else if !then.physical_host.is_empty() && now.physical_host != then.physical_host {
            "has moved to another physical host".into()
        } else {
            return Ok(());
        };
        Err(ActionError::Refused(format!("{host} {change}")))
    }
}
