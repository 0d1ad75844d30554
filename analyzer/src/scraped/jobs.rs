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

#[cfg(test)]
mod tests {
    use super::*;
    use laggard_cases_core::outside::{ActionError, Cordon, Migration, async_trait};
    use laggard_detect::result::JobKey;
    use std::sync::Mutex;

    type Answer<T> = Result<T, ActionError>;

    /// Each job's id, attempt and hosts, and the questions that have been asked.
    #[derive(Default)]
    struct Queue(Mutex<Vec<(&'static str, u32, Vec<String>)>>, Mutex<usize>);

    #[async_trait]
    impl Scheduler for Queue {
        fn name(&self) -> &'static str {
            "queue"
        }
        async fn placement(&self, job: &str) -> Answer<Placement> {
            *self.1.lock().unwrap() += 1;
            let found = self.0.lock().unwrap().iter().find(|it| it.0 == job).cloned();
            Ok(found.map_or(Placement::Ended, |(_, attempt, hosts)| Placement::Running {
                attempt: Some(attempt),
                hosts,
            }))
        }
        async fn jobs_on(&self, host: &str) -> Answer<Vec<String>> {
            *self.1.lock().unwrap() += 1;
            let jobs = self.0.lock().unwrap();
            Ok(jobs.iter().filter(|it| it.2.contains(&host.into())).map(|it| it.0.into()).collect())
        }
        async fn cordon(&self, _: &str, _: i64) -> Answer<Cordon> {
            unreachable!()
        }
        async fn uncordon(&self, _: &str) -> Answer<bool> {
            unreachable!()
        }
        async fn plan(&self, _: &JobKey, _: &[String]) -> Answer<serde_json::Value> {
            unreachable!()
        }
        async fn migrate(&self, _: &Migration) -> Answer<()> {
            unreachable!()
        }
        async fn restore(&self, _: &Migration) -> Answer<()> {
            unreachable!()
        }
    }

    #[test]
    fn a_gpu_with_no_label_follows_its_hosts_only_job_and_the_scheduler_is_asked_seldom() {
        let (queue, runtime) =
            (Arc::new(Queue::default()), tokio::runtime::Runtime::new().unwrap());
        let mut jobs = Jobs::new(Some(queue.clone()), runtime.handle().clone());
        let mut poll = |now_s: f64| {
            jobs.start(now_s);
            ["a", "b", "c"].map(|host| {
                jobs.of(host, None).map(|it| format!("{} {}", it.id, it.attempt)).unwrap()
            })
        };
        let on = |hosts: &[&str]| hosts.iter().map(|host| host.to_string()).collect();
        *queue.0.lock().unwrap() =
            vec![("7", 0, on(&["a", "b"])), ("8", 0, on(&["c"])), ("9", 0, on(&["c"]))];
        assert_eq!(poll(0.0), ["7 0", "7 0", "host/c 0"]);
        let asked = *queue.1.lock().unwrap();
        *queue.0.lock().unwrap() = vec![("7", 1, on(&["a", "c"]))];
        assert_eq!((poll(30.0), *queue.1.lock().unwrap()), (poll(45.0), asked));
        assert_eq!(poll(60.0), ["7 1", "host/b 0", "7 1"]);
    }
}
