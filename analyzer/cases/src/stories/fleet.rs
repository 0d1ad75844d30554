//! The world's jobs as simulated agents report them, judged by the real detector.

use super::*;
use laggard_detect::Engine;
use laggard_detect::result::JobKey;
use laggard_simulator::{FaultKind, Job, LookAlike, Spec};
use std::collections::BTreeMap;

/// What slows a job.
#[derive(Clone, Debug)]
pub enum Trouble {
    /// This host does, in any job.
    Host(String, FaultKind),
    /// Whichever host has this place in the job does.
    Rank(usize),
    /// The same, until the job is restarted. It befalls each host in one job only: one that is slow
    /// in two jobs and cured by a move cannot be told from a faulty one.
    RankUntilRestart(usize),
}

pub struct Fleet {
    engine: Engine,
    runs: BTreeMap<(JobKey, Vec<String>), Job>,
    pub troubles: Vec<Trouble>,
    /// The job in which each host has had [`Trouble::RankUntilRestart`].
    unlucky_in: BTreeMap<String, String>,
    /// Without them, a host is known by its instance id alone.
    pub has_gpus: bool,
    pub has_timings: bool,
    /// Hosts whose agents say nothing.
    pub dead: Vec<String>,
}

impl Fleet {
    pub fn new(troubles: Vec<Trouble>) -> Fleet {
        let engine = Engine::new(Default::default());
        Fleet {
            engine,
            runs: BTreeMap::new(),
            troubles,
            unlucky_in: BTreeMap::new(),
            has_gpus: true,
            has_timings: true,
            dead: Vec::new(),
        }
    }

    fn start(&mut self, job: &world::Job, start_s: f64) -> Job {
        let fault = |trouble: &Trouble| {
            let (place, kind) = match trouble {
                Trouble::Host(host, kind) => (job.hosts.iter().position(|it| it == host)?, *kind),
                Trouble::Rank(place) => (*place, FaultKind::PlainSlow),
                Trouble::RankUntilRestart(place) => {
                    let first = self
                        .unlucky_in
                        .entry(job.hosts[*place].clone())
                        .or_insert(job.key.id.clone());
                    (job.key.attempt == 0 && *first == job.key.id)
                        .then_some((*place, FaultKind::PlainSlow))?
                }
            };
            Some(laggard_simulator::Fault::new(place, kind, 0.3, 0.0))
        };
        Job::new(Spec {
            attempt: job.key.attempt,
            hosts: job.hosts.clone(),
            start_s,
            gpus_per_host: 1,
            step_s: 2.0,
            timings: self.has_timings,
            faults: self.troubles.iter().filter_map(fault).collect(),
            look_alikes: vec![LookAlike::HarmlessWear],
            // A job makes the same calls in every attempt.
            seed: job.key.id.bytes().map(u64::from).sum(),
            ..Spec::new(&job.key.id, "", 0)
        })
    }

    /// Lets ten seconds pass, in which agents report twice.
    fn hear(&mut self, world: &mut World) {
        let running: Vec<_> = world.jobs.iter().filter(|job| !job.held).cloned().collect();
        let mut earlier = std::mem::take(&mut self.runs);
        for job in &running {
            let key = (job.key.clone(), job.hosts.clone());
            let run = earlier.remove(&key).unwrap_or_else(|| self.start(job, world.now_s));
            self.runs.insert(key, run);
        }
        for _ in 0..2 {
            world.now_s += 5.0;
            let mut batches: Vec<_> =
                self.runs.values_mut().flat_map(|run| run.advance(world.now_s)).collect();
            // The agent of a host that a job has left goes on reporting.
            let left = self
                .engine
                .hosts()
                .filter(|host| batches.iter().all(|it| it.host.name != host.identity.name));
            let idle: Vec<_> = left.map(|host| idle(&host.identity, world.now_s)).collect();
            batches.extend(idle);
            for mut batch in
                batches.into_iter().filter(|batch| !self.dead.contains(&batch.host.name))
            {
                batch
                    .reports
                    .iter_mut()
                    .filter(|_| !self.has_gpus)
                    .for_each(|report| report.gpus.clear());
                world.instance_ids.insert(batch.host.name.clone(), batch.host.instance_id.clone());
                self.engine.ingest(&batch, world.now_s).unwrap();
            }
        }
    }

    /// Gives the analyzer an evaluation of the present.
    pub fn evaluate(&mut self, story: &Story) {
        let document = self.engine.evaluate(story.world().now_s);
        story.cases.observe(&self.engine, &document);
    }

    pub fn advance(&mut self, story: &Story) {
        self.hear(&mut story.world());
        self.evaluate(story);
    }

    /// Lets much time pass, after which the jobs go on as they were.
    pub fn skip(&mut self, story: &Story, seconds: f64) {
        story.world().now_s += seconds;
        self.runs.clear();
    }

    async fn pass(&mut self, story: &Story, seconds: u32) {
        for _ in 0..seconds / 10 {
            self.advance(story);
            story.cases.step().await;
        }
    }
}

fn idle(host: &laggard_telemetry::report::Host, now_s: f64) -> laggard_telemetry::report::Batch {
    let report = laggard_telemetry::report::Report {
        start_s: now_s - 5.0,
        end_s: now_s,
        ..Default::default()
    };
    laggard_telemetry::report::Batch { host: host.clone(), sent_s: now_s, reports: vec![report] }
}

#[tokio::test]
async fn the_analyzers_own_stall_does_not_trip_the_breaker_and_real_silence_does() {
    let story = Story::new(Config { breaker_silent_hosts: 2, ..on_request(Mode::Auto) }).await;
    let mut fleet = Fleet::new(Vec::new());
    fleet.pass(&story, 60).await;
    // It wakes, and evaluates before it has heard anyone.
    fleet.skip(&story, 90.0);
    fleet.evaluate(&story);
    story.cases.step().await;
    fleet.pass(&story, 100).await;
    assert_eq!(story.cases.status().breakers, BTreeMap::new());

    fleet.dead = ["n0", "n1", "n2"].map(String::from).into();
    fleet.pass(&story, 50).await;
    assert_says(&story.cases.status().breakers["default"].reason, "3 hosts fell silent");
}

#[tokio::test]
async fn a_node_that_died_spoils_no_later_test_where_attempts_are_not_counted() {
    for has_timings in [true, false] {
        let story =
            Story::new(Config { measure_s: Some(120.0), ..on_request(Mode::Approve) }).await;
        story.world().counts_attempts = false;
        story.world().run("7", 0, &["n0", "n1", "n2", "n3", "n4", "n5"]);
        let mut fleet = Fleet::new(vec![Trouble::Host("n1".into(), FaultKind::Thermal)]);
        fleet.has_timings = has_timings;
        fleet.pass(&story, 200).await;
        assert_eq!(story.case().await.state, State::Suspected);

        fleet.dead.push("n3".into());
        story.world().jobs[0].held = true;
        fleet.pass(&story, 40).await;
        story.world().run("7", 0, &["n0", "n1", "n2", "fresh", "n4", "n5"]);
        fleet.pass(&story, 300).await;
        story.act(Action::Test).await.unwrap();
        fleet.pass(&story, 450).await;
        let case = story.case().await;
        assert_eq!(case.state, State::Confirmed, "timings {has_timings}: {}", case.summary);
    }
}
