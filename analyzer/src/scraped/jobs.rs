//! Which job a scraped GPU works for: by its labels, else by the scheduler, else by its host.

use laggard_cases_core::Scheduler;
use laggard_cases_core::outside::Placement;
use laggard_import::exporters::Workload;
use laggard_telemetry::sample::JobRef;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::runtime::Handle;

/// A job is looked up this often, and so is a busy host that has none.
const JOB_STANDS_S: f64 = 60.0;
/// While a host's job still has it, the host is looked up only to see whether others share it.
const HOST_STANDS_S: f64 = 600.0;
/// The scheduler gets this long in each poll, so that a slow one makes no host look silent.
const PATIENCE: Duration = Duration::from_secs(4);

struct Running {
    attempt: Option<u32>,
    hosts: HashSet<String>,
}

/// Each answer is kept with when it was asked for.
pub struct Jobs {
    scheduler: Option<(Arc<dyn Scheduler>, Handle)>,
    /// A host's only job. Which GPUs of a shared host are whose, no scheduler says.
    on_hosts: HashMap<String, (f64, Option<String>)>,
    placements: HashMap<String, (f64, Option<Running>)>,
    now_s: f64,
    deadline: Instant,
}

impl Jobs {
    pub fn new(scheduler: Option<Arc<dyn Scheduler>>, runtime: Handle) -> Jobs {
        let (on_hosts, placements) = Default::default();
        let scheduler = scheduler.map(|scheduler| (scheduler, runtime));
        Jobs { scheduler, on_hosts, placements, now_s: 0.0, deadline: Instant::now() }
    }

    /// Begins a poll, and forgets what has not been needed for a while.
    pub fn start(&mut self, now_s: f64) {
        (self.now_s, self.deadline) = (now_s, Instant::now() + PATIENCE);
        self.on_hosts.retain(|_, (asked_s, _)| now_s - *asked_s < 2.0 * HOST_STANDS_S);
        self.placements.retain(|_, (asked_s, _)| now_s - *asked_s < 2.0 * HOST_STANDS_S);
    }

    /// The outer `None` is for a question that there was no time to ask.
    fn ask<T, E>(
        &self,
        question: impl AsyncFnOnce(&dyn Scheduler) -> Result<T, E>,
    ) -> Option<Option<T>> {
        let Some((scheduler, runtime)) = &self.scheduler else { return Some(None) };
        let answer = async { tokio::time::timeout(PATIENCE, question(&**scheduler)).await };
        (Instant::now() < self.deadline).then(|| runtime.block_on(answer).ok()?.ok())
    }

    fn running(&mut self, id: &str) -> Option<&Running> {
        let is_fresh = self.placements.get(id).is_some_and(|it| self.now_s - it.0 < JOB_STANDS_S);
        if !is_fresh && let Some(answer) = self.ask(async |it| it.placement(id).await) {
            let known = self.placements.entry(id.into()).or_default();
            known.0 = self.now_s;
            match answer {
                Some(Placement::Running { attempt, hosts }) => {
                    known.1 = Some(Running { attempt, hosts: hosts.into_iter().collect() });
                }
                // Its last samples still belong to the attempt that it had.
                Some(_) => known.1.iter_mut().for_each(|running| running.hosts.clear()),
                None => {}
            }
        }
        self.placements.get(id)?.1.as_ref()
    }

    /// The outer `None` is for a host that has yet to be asked about.
    fn on_host(&mut self, host: &str) -> Option<Option<String>> {
        let known = self.on_hosts.get(host).cloned();
        let stands = known.as_ref().is_some_and(|(asked_s, id)| {
            let is_there = |id: &str| self.running(id).is_some_and(|it| it.hosts.contains(host));
            let stands_s =
                if id.as_deref().is_some_and(is_there) { HOST_STANDS_S } else { JOB_STANDS_S };
            self.now_s - asked_s < stands_s
        });
        let known = known.map(|(_, id)| id);
        let answer = if stands { None } else { self.ask(async |it| it.jobs_on(host).await) };
        let Some(answer) = answer else { return known };
        let id = answer.map_or(known.flatten(), |mut ids| ids.pop().filter(|_| ids.is_empty()));
        self.on_hosts.insert(host.into(), (self.now_s, id.clone()));
        Some(id)
    }

    /// `None` until the scheduler has been asked.
    pub fn of(&mut self, host: &str, workload: Option<&Workload>) -> Option<JobRef> {
        let named = match workload {
            Some(Workload::Named(job)) => Some(job.clone()),
            _ => self.on_host(host)?.map(|id| JobRef { id: id.into(), attempt: 0 }),
        };
        Some(match (named, workload) {
            (Some(job), _) => {
                let attempt = self.running(&job.id).and_then(|running| running.attempt);
                JobRef { attempt: attempt.unwrap_or(0).max(job.attempt), ..job }
            }
            (None, Some(guessed)) => guessed.job().clone(),
            // Jobs load GPUs differently, so these are compared only within their host.
            (None, None) => JobRef { id: format!("host/{host}").into(), attempt: 0 },
        })
    }
}
