//! Jobs, a detector that is never wrong about who is late, a scheduler and a provider.

use crate::Hardware;
use crate::case::Report;
use crate::observation::{Observation, SeenHost, SeenJob};
use crate::outside::*;
use laggard_detect::result::{Cause, JobKey, JobResult, NotNamed, Suspect, Verdict};
use laggard_detect::view::Step;
use serde_json::{Value, json};
use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};

#[derive(Clone, PartialEq)]
pub enum Fault {
    /// These hosts are slow in any job.
    Hosts(Vec<String>),
    /// Whichever host has this rank is.
    Rank(usize),
    /// n1 is, in a job's first attempt.
    UntilRestart,
    /// n1 is named, but the job is as slow without it.
    Job,
}

impl Fault {
    pub fn hosts(names: &[&str]) -> Fault {
        Fault::Hosts(names.iter().map(|&name| name.into()).collect())
    }
}

#[derive(Clone, Default)]
pub struct Job {
    pub key: JobKey,
    /// By rank.
    pub hosts: Vec<String>,
    pub pattern: u32,
    pub held: bool,
    /// Whether a move's settings are still on it, which only a held job can lose.
    pub pinned: bool,
    started_s: f64,
    steps: Vec<Step>,
}

pub struct World {
    pub now_s: f64,
    pub jobs: Vec<Job>,
    pub fault: Fault,
    /// Whether the fault has gone, although the detector has yet to notice.
    pub faded: bool,
    /// Whether the detector knows no step time, as with exporters alone.
    pub hides_steps: bool,
    pub cause: Cause,
    pub slow_gpus: Vec<u32>,
    pub physical_evidence: bool,
    /// Hosts that are named with no counter against them, and what each is said to cost.
    pub also_named: BTreeMap<String, f64>,
    /// Whether the detector knows that a later attempt's slow rank was slow before.
    pub remembers_ranks: bool,
    /// What the detector says of a job with no suspect.
    pub calm: Verdict,
    /// Hosts that differ from the usual.
    pub hosts: BTreeMap<String, SeenHost>,
    pub silent: usize,
    pub counts_attempts: bool,
    /// What the scheduler believes, where that differs from what agents say.
    pub placement: Option<Placement>,
    pub unseen_jobs: Vec<String>,
    pub cordons: BTreeMap<String, Cordon>,
    /// Nodes that the scheduler no longer has.
    pub deleted: Vec<String>,
    pub remaining_steps: Vec<String>,
    pub runs_probes: bool,
    /// Those that the scheduler has something of, each with whether its job has yet to end.
    pub probes: Vec<(ProbeJob, bool)>,
    pub needs_consent: Option<String>,
    /// A job that the scheduler refuses to free.
    pub forbidden_job: Option<&'static str>,
    pub instance_id: String,
    /// Hosts whose id is another.
    pub instance_ids: BTreeMap<String, String>,
    pub obstacles: Vec<String>,
    pub provider: &'static str,
    /// Whether a call has failed with [`crash`], and the analyzer is yet to be replaced.
    pub crashed: bool,
    /// The request id of each report that the provider acted on, repeats included.
    pub reports: Vec<String>,
    pub ending: Progress,
    /// How the next calls of each method fail. `NAME!` fails after it has had its effect.
    failures: BTreeMap<&'static str, VecDeque<ActionError>>,
    pub changes: Vec<String>,
    pub log: Vec<String>,
}

pub fn host(name: &str) -> SeenHost {
    let hardware = Hardware { gpu_uuids: vec![format!("GPU-{name}")], ..Hardware::default() };
    SeenHost { hardware, ..SeenHost::default() }
}

impl World {
    pub fn new() -> World {
        let mut world = World {
            now_s: 1.8e9,
            jobs: Vec::new(),
            fault: Fault::hosts(&["n1"]),
            faded: false,
            hides_steps: false,
            cause: Cause::Gpu,
            slow_gpus: Vec::new(),
            physical_evidence: true,
            also_named: BTreeMap::new(),
            remembers_ranks: false,
            calm: Verdict::Healthy,
            hosts: BTreeMap::new(),
            silent: 0,
            counts_attempts: true,
            placement: None,
            unseen_jobs: Vec::new(),
            cordons: BTreeMap::new(),
            deleted: Vec::new(),
            remaining_steps: Vec::new(),
            runs_probes: true,
            probes: Vec::new(),
            needs_consent: None,
            forbidden_job: None,
            instance_id: "1001".into(),
            instance_ids: BTreeMap::new(),
            obstacles: Vec::new(),
            provider: "fake",
            crashed: false,
            reports: Vec::new(),
            ending: Progress::Done,
            failures: BTreeMap::new(),
            changes: Vec::new(),
            log: Vec::new(),
        };
        world.run("7", 0, &["n0", "n1", "n2", "n3"]);
        world
    }

    /// Starts a job, in place of any of that id.
    pub fn run(&mut self, id: &str, attempt: u32, hosts: &[&str]) {
        self.jobs.retain(|job| job.key.id != id);
        let key = JobKey { cluster: "default".into(), id: id.into(), attempt };
        let hosts = hosts.iter().map(|&host| host.into()).collect();
        self.jobs.push(Job { key, hosts, started_s: self.now_s, ..Job::default() });
    }

    pub fn fail(&mut self, method: &'static str, times: usize, error: ActionError) {
        self.failures.insert(method, vec![error; times].into());
    }

    fn attempt(&mut self, method: &str) -> Result<(), ActionError> {
        let failure = self.failures.get_mut(method).and_then(VecDeque::pop_front);
        self.crashed |= failure == Some(crash());
        failure.map_or(Ok(()), Err)
    }

    pub fn stop_failing(&mut self) {
        self.failures.clear();
    }

    fn suspects(&self, job: &Job) -> Vec<Suspect> {
        let slow = |(rank, host): &(usize, &String)| match &self.fault {
            Fault::Hosts(hosts) => hosts.contains(host),
            Fault::Rank(slow) => rank == slow,
            Fault::UntilRestart => *host == "n1" && job.key.attempt == 0,
            Fault::Job => *host == "n1",
        };
        let suspect = |(rank, host): (usize, &String)| Suspect {
            host: host.clone(),
            ranks: vec![rank as u32],
            gpus: self.slow_gpus.clone(),
            cause: self.cause,
            physical_evidence: self.physical_evidence,
            job_slowdown: Some(0.2),
            evidence: vec![format!("Late in job {}.", job.key.id)],
            ..Suspect::default()
        };
        let named = |(rank, host): (usize, &String)| match self.also_named.get(host) {
            Some(&cost) => Some(Suspect {
                physical_evidence: false,
                job_slowdown: Some(cost),
                ..suspect((rank, host))
            }),
            None => slow(&(rank, host)).then(|| suspect((rank, host))),
        };
        job.hosts.iter().enumerate().filter_map(named).collect()
    }

    pub fn advance(&mut self) -> (f64, Observation) {
        self.now_s += 10.0;
        let mut seen = Observation {
            hosts: self.hosts.clone(),
            silent_since_s: vec![self.now_s - 40.0; self.silent],
            in_sight_since_s: Some(0.0),
            watched: true,
            ..Observation::default()
        };
        for index in 0..self.jobs.len() {
            let suspects = self.suspects(&self.jobs[index]);
            let slow = !suspects.is_empty() && !self.faded || self.fault == Fault::Job;
            let job = &mut self.jobs[index];
            if job.held {
                continue;
            }
            job.steps.retain(|step| step.time_s > self.now_s - 600.0);
            job.steps.extend([8.0, 6.0, 4.0, 2.0, 0.0].map(|age_s| {
                let time_s = self.now_s - age_s;
                Step { time_s, step_s: if slow { 2.4 } else { 2.0 } + 0.02 * time_s.sin() }
            }));
            job.steps.retain(|_| !self.hides_steps);
            for name in &job.hosts {
                seen.hosts
                    .entry(name.clone())
                    .or_insert_with(|| host(name))
                    .jobs
                    .push(job.key.clone());
            }
            let (suspects, followed) = match self.remembers_ranks && job.key.attempt > 0 {
                true => (Vec::new(), suspects),
                false => (suspects, Vec::new()),
            };
            let not_named = |suspect: Suspect| NotNamed {
                host: suspect.host,
                rule: "follows_rank".into(),
                text: String::new(),
            };
            let result = JobResult {
                not_named: followed.into_iter().map(not_named).collect(),
                key: job.key.clone(),
                verdict: if suspects.is_empty() { self.calm } else { Verdict::Straggler },
                suspects,
                first_data_s: job.started_s,
                pattern: Some(job.pattern),
                host_count: job.hosts.len(),
                ..JobResult::default()
            };
            let (hosts, steps) = (job.hosts.iter().cloned().collect(), job.steps.clone());
            let identity = |name: &String| {
                Some((name.clone(), seen.hosts[name].hardware.parts().next()?.clone()))
            };
            let machines = job.hosts.iter().filter_map(identity).collect();
            seen.jobs.push(SeenJob { result, hosts, machines, steps, ..SeenJob::default() });
        }
        (self.now_s, seen)
    }

    /// Lets a held job run, with the spare `s-HOST` for each of the hosts in `leave`.
    fn release(&mut self, id: &str, leave: &[String]) {
        let Some(job) = self.jobs.iter_mut().find(|job| job.key.id == id && job.held) else {
            return;
        };
        job.held = false;
        job.hosts
            .iter_mut()
            .filter(|host| leave.contains(host))
            .for_each(|host| host.insert_str(0, "s-"));
        if self.counts_attempts {
            (job.key.attempt, job.started_s, job.steps) =
                (job.key.attempt + 1, self.now_s, Vec::new());
        }
    }
}

/// The scheduler and the provider, with the provider's name.
pub struct Fake(pub Arc<Mutex<World>>, pub &'static str);

impl Fake {
    fn call(&self, method: &str) -> Result<MutexGuard<'_, World>, ActionError> {
        let mut world = self.0.lock().unwrap();
        world.attempt(method).map(|()| world)
    }
}

#[async_trait]
impl Scheduler for Fake {
    fn name(&self) -> &'static str {
        "fake"
    }

    async fn placement(&self, id: &str) -> Result<Placement, ActionError> {
        let world = self.call("placement")?;
        Ok(world.placement.clone().unwrap_or(
            match world.jobs.iter().find(|job| job.key.id == id) {
                Some(job) if job.held => Placement::Waiting("resources".into()),
                Some(job) => {
                    Placement::Running { attempt: Some(job.key.attempt), hosts: job.hosts.clone() }
                }
                None => Placement::Ended,
            },
        ))
    }

    async fn jobs_on(&self, host: &str) -> Result<Vec<String>, ActionError> {
        let world = self.call("jobs_on")?;
        let here =
            world.jobs.iter().filter(|job| !job.held && job.hosts.iter().any(|it| it == host));
        Ok(world.unseen_jobs.iter().chain(here.map(|job| &job.key.id)).cloned().collect())
    }

    fn runs_probes(&self) -> bool {
        self.0.lock().unwrap().runs_probes
    }

    async fn start_probe(&self, probe: &ProbeJob) -> Result<(), ActionError> {
        let mut world = self.call("start_probe")?;
        if world.probes.iter().all(|(it, _)| it.run != probe.run) {
            world.changes.push(format!("probe {}", probe.host));
            world.probes.push((probe.clone(), true));
        }
        world.attempt("start_probe!")
    }

    async fn watch_probe(&self, probe: &ProbeJob) -> Result<Placement, ActionError> {
        let runs =
            self.call("watch_probe")?.probes.iter().any(|(it, runs)| it.run == probe.run && *runs);
        Ok(if runs { Placement::Waiting("resources".into()) } else { Placement::Ended })
    }

    async fn end_probe(&self, probe: &ProbeJob) -> Result<(), ActionError> {
        let mut world = self.call("end_probe")?;
        world.changes.push(format!("restore {}", probe.host));
        world.probes.retain(|(it, _)| it.run != probe.run);
        world.attempt("end_probe!")
    }

    async fn cordon(&self, host: &str, _: i64) -> Result<Cordon, ActionError> {
        let mut world = self.call("cordon")?;
        if !world.cordons.contains_key(host) {
            world.changes.push(format!("cordon {host}"));
        }
        let cordon = world.cordons.entry(host.into()).or_insert(Cordon::Ours).clone();
        world.attempt("cordon!").map(|()| cordon)
    }

    /// It trusts its caller, so that the stories show whose cordons the rules would lift.
    async fn uncordon(&self, host: &str) -> Result<bool, ActionError> {
        let mut world = self.call("uncordon")?;
        assert!(world.probes.iter().all(|(it, _)| it.host != host), "{host} is still being probed");
        world.changes.push(format!("uncordon {host}"));
        let lifted = world.cordons.remove(host).is_some();
        world.attempt("uncordon!").map(|()| lifted)
    }

    async fn plan(&self, _: &JobKey, _: &[String]) -> Result<Value, ActionError> {
        self.call("plan").map(|_| json!("plan"))
    }

    async fn migrate(&self, Migration { job, hosts, plan }: &Migration) -> Result<(), ActionError> {
        let mut world = self.call("migrate")?;
        assert_eq!(plan, "plan");
        if let Some(running) = world.jobs.iter_mut().find(|it| it.key == *job && !it.held) {
            (running.held, running.pinned) = (true, true);
            world.changes.push(format!("move {} off {}", job.id, hosts.join(" ")));
        }
        world.attempt("migrate!")?;
        if world.attempt("spare").is_ok() {
            world.release(&job.id, hosts);
        }
        Ok(())
    }

    async fn restore(&self, Migration { job, .. }: &Migration) -> Result<(), ActionError> {
        let mut world = self.call("restore")?;
        if world.forbidden_job == Some(&job.id) {
            return Err(ActionError::Refused("forbidden".into()));
        }
        world.changes.push(format!("restore {}", job.id));
        world.release(&job.id, &[]);
        Ok(())
    }

    fn describe(&self, migration: &Migration) -> MovePlan {
        let spares = migration.hosts.iter().map(|host| format!("s-{host}")).collect();
        MovePlan {
            spares,
            needs_consent: self.0.lock().unwrap().needs_consent.clone(),
            ..MovePlan::default()
        }
    }

    async fn inspect(&self, host: &str) -> Result<NodeState, ActionError> {
        let world = self.call("inspect")?;
        let is_gone = world.deleted.iter().any(|deleted| deleted == host);
        Ok(NodeState { is_gone, remaining_steps: world.remaining_steps.clone() })
    }

    async fn unpin(&self, Migration { job, .. }: &Migration) -> Result<bool, ActionError> {
        let mut world = self.call("unpin")?;
        let Some(job) = world.jobs.iter_mut().find(|it| it.key.id == job.id) else {
            return Ok(true);
        };
        job.pinned &= !job.held;
        Ok(!job.pinned)
    }
}

#[async_trait]
impl Provider for Fake {
    fn name(&self) -> &'static str {
        self.1
    }

    async fn obstacles(&self, _: &Instance) -> Result<Vec<String>, ActionError> {
        Ok(self.call("obstacles")?.obstacles.clone())
    }

    async fn look_up(&self, host: &str) -> Result<Instance, ActionError> {
        let world = self.call("look_up")?;
        let id = world.instance_ids.get(host).unwrap_or(&world.instance_id).clone();
        Ok(Instance { id, resource: host.into(), ..Instance::default() })
    }

    fn request(&self, filing: Filing<'_>) -> Request {
        Request {
            url: filing.instance.resource.clone(),
            body: json!(filing.request_id),
            ..Request::default()
        }
    }

    async fn send(&self, report: &Report) -> Result<Progress, ActionError> {
        let mut world = self.call("send")?;
        world.reports.push(report.request_id.clone());
        world.changes.push(format!("report {}", report.request.url));
        world.attempt("send!").map(|()| Progress::Pending("operation".into()))
    }

    async fn find(&self, report: &Report) -> Result<Option<Progress>, ActionError> {
        let found = self.call("find")?.reports.contains(&report.request_id);
        Ok(found.then(|| Progress::Pending("operation".into())))
    }

    async fn follow(&self, _: &Report, _: &str) -> Result<Progress, ActionError> {
        Ok(self.call("follow")?.ending.clone())
    }
}

pub fn down() -> ActionError {
    ActionError::Unavailable("it is down".into())
}

/// The analyzer dies before it has stored how the call went.
pub fn crash() -> ActionError {
    ActionError::Unavailable("the analyzer crashed".into())
}
