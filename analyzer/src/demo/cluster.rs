//! Simulated hosts, and the scheduler that places jobs on them.

use super::script::host_name;
use laggard_cases_core::Scheduler;
use laggard_cases_core::outside::{
    ActionError, Cordon, Migration, MovePlan, Placement, ProbeJob, async_trait,
};
use laggard_cases_core::probe::ProbeRecord;
use laggard_detect::result::JobKey;
use laggard_simulator::{Fault, Job, Spec};
use laggard_telemetry::report::{Batch, Report};
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, MutexGuard, PoisonError};
use tokio::sync::watch;

/// How long a moved job takes to start again.
const RESTART_S: f64 = 20.0;
const PROBE_S: f64 = 60.0;

pub struct Cluster {
    now_s: watch::Sender<f64>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    jobs: Vec<Job>,
    cordoned: BTreeSet<String>,
    /// What each host last sent.
    latest: BTreeMap<String, Batch>,
    hosts_used: usize,
    /// By host. A fault stays with its host when the job leaves.
    faults: BTreeMap<String, Fault>,
    /// Each with the time at which it ends.
    probes: Vec<(ProbeJob, f64)>,
}

impl Cluster {
    pub fn new(specs: Vec<Spec>, start_s: f64) -> Cluster {
        let faults = |spec: &Spec| {
            Vec::from_iter(spec.faults.iter().map(|it| (spec.hosts[it.host].clone(), *it)))
        };
        let state = State {
            faults: specs.iter().flat_map(faults).collect(),
            hosts_used: specs.iter().map(|spec| spec.hosts.len()).sum(),
            jobs: specs.into_iter().map(|spec| Job::new(Spec { start_s, ..spec })).collect(),
            ..State::default()
        };
        Cluster { now_s: watch::Sender::new(start_s), state: Mutex::new(state) }
    }

    pub fn now_s(&self) -> f64 {
        *self.now_s.borrow()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Lets time pass, and gives the batch that each host's agent then sends.
    pub fn advance(&self, seconds: f64) -> Vec<Batch> {
        let (state, now_s) = (&mut *self.state(), self.now_s() + seconds);
        state.latest.values_mut().for_each(|batch| make_idle(batch, seconds));
        let running = state.jobs.iter_mut().filter(|job| job.spec().start_s < now_s);
        let batches = running.flat_map(|job| job.advance(now_s));
        state.latest.extend(batches.map(|batch| (batch.host.name.clone(), batch)));
        self.now_s.send_replace(now_s);
        state.latest.values().cloned().collect()
    }

    /// What the probes that have just ended send.
    pub fn probe_results(&self) -> Vec<ProbeRecord> {
        let (state, now_s) = (&mut *self.state(), self.now_s());
        let result = |(ProbeJob { run, host, .. }, _)| {
            super::probe::result(&run, &host, state.faults.get(&host))
        };
        state.probes.extract_if(.., |(_, end_s)| *end_s <= now_s).map(result).collect()
    }
}

/// Turns a host's batch into its next one, if it has no job by then.
fn make_idle(batch: &mut Batch, seconds: f64) {
    batch.sent_s += seconds;
    for report in &mut batch.reports {
        *report =
            Report { start_s: report.end_s, end_s: report.end_s + seconds, ..Report::default() };
    }
}

#[async_trait]
impl Scheduler for Cluster {
    fn name(&self) -> &'static str {
        "the simulated scheduler"
    }

    async fn placement(&self, id: &str) -> Result<Placement, ActionError> {
        Ok(match self.state().jobs.iter().map(Job::spec).find(|spec| spec.id == id) {
            None => Placement::Ended,
            Some(spec) if spec.start_s >= self.now_s() => Placement::Waiting("starting".into()),
            Some(spec) => {
                Placement::Running { attempt: Some(spec.attempt), hosts: spec.hosts.clone() }
            }
        })
    }

    async fn jobs_on(&self, host: &str) -> Result<Vec<String>, ActionError> {
        let state = self.state();
        let uses = |spec: &&Spec| spec.hosts.iter().any(|name| name == host);
        Ok(state.jobs.iter().map(Job::spec).filter(uses).map(|spec| spec.id.clone()).collect())
    }

    async fn cordon(&self, host: &str, _case: i64) -> Result<Cordon, ActionError> {
        self.state().cordoned.insert(host.into());
        Ok(Cordon::Ours)
    }

    async fn uncordon(&self, host: &str) -> Result<bool, ActionError> {
        Ok(self.state().cordoned.remove(host))
    }

    async fn plan(&self, _job: &JobKey, _hosts: &[String]) -> Result<Value, ActionError> {
        Ok(Value::Null)
    }

    fn describe(&self, migration: &Migration) -> MovePlan {
        let spares = (self.state().hosts_used..).take(migration.hosts.len()).map(host_name);
        let step = format!(
            "Stops the job, and starts it again after {RESTART_S} s with its other hosts kept."
        );
        MovePlan { steps: vec![step], spares: spares.collect(), ..MovePlan::default() }
    }

    /// Spare hosts are sound, so a fault stays behind with the host that has it.
    async fn migrate(&self, migration: &Migration) -> Result<(), ActionError> {
        let (state, key) = (&mut *self.state(), &migration.job);
        let is_meant =
            |job: &&mut Job| job.spec().id == key.id && job.spec().attempt == key.attempt;
        let Some(job) = state.jobs.iter_mut().find(is_meant) else { return Ok(()) };
        let mut spec = job.spec().clone();
        for (index, host) in spec.hosts.iter_mut().enumerate() {
            if migration.hosts.contains(host) {
                *host = host_name(state.hosts_used);
                state.hosts_used += 1;
                spec.faults.retain(|fault| fault.host != index);
            }
        }
        let start_s = self.now_s() + RESTART_S;
        spec.faults.iter_mut().for_each(|fault| fault.onset_s -= start_s - spec.start_s);
        *job = Job::new(Spec { attempt: spec.attempt + 1, start_s, ..spec });
        Ok(())
    }

    async fn restore(&self, _migration: &Migration) -> Result<(), ActionError> {
        Ok(())
    }

    fn runs_probes(&self) -> bool {
        true
    }

    async fn start_probe(&self, probe: &ProbeJob) -> Result<(), ActionError> {
        self.state().probes.push((probe.clone(), self.now_s() + PROBE_S));
        Ok(())
    }

    async fn watch_probe(&self, probe: &ProbeJob) -> Result<Placement, ActionError> {
        let runs = self.state().probes.iter().any(|(it, _)| it.run == probe.run);
        Ok(if runs {
            Placement::Running { attempt: None, hosts: vec![probe.host.clone()] }
        } else {
            Placement::Ended
        })
    }

    async fn end_probe(&self, probe: &ProbeJob) -> Result<(), ActionError> {
        self.state().probes.retain(|(it, _)| it.run != probe.run);
        Ok(())
    }
}
