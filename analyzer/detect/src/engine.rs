//! Holds every job's window, and judges them.

use crate::evidence::{Evidence, Memory};
use crate::hosts::{HostRecord, cluster_of};
use crate::job::Job;
use crate::model::Snapshot;
use crate::namesakes::{Namesakes, Naming};
use crate::result::{Document, JobKey, JobResult, Verdict};
use crate::view::{Comparison, HeatMap, HostInfo, Member, Profile, Standing, Step};
use crate::window::{Commons, Refusal};
use crate::{Config, charts, cores, profile, standings};
use foldhash::HashMap;
use laggard_telemetry::report::Batch;
use std::collections::BTreeMap;

/// A job that was moved off a suspect may wait this long in the queue for its next attempt.
const REQUEUED_WITHIN_S: f64 = 86_400.0;

/// The detector.
pub struct Engine {
    config: Config,
    /// By cluster, then by name.
    hosts: HashMap<String, HashMap<String, HostRecord>>,
    host_count: usize,
    namesakes: Namesakes,
    pub(crate) jobs: BTreeMap<JobKey, Job>,
    /// By cluster and job id: when it last had suspects, and its `slow_ranks` for later attempts.
    slow_ranks: HashMap<(String, String), (f64, BTreeMap<u32, String>)>,
    commons: Commons,
    is_recording: bool,
}

impl Engine {
    /// `config` must have passed [`Config::check`].
    pub fn new(config: Config) -> Self {
        let commons = Commons::new(config.max_ranks);
        Engine {
            config,
            hosts: HashMap::default(),
            host_count: 0,
            namesakes: Namesakes::default(),
            jobs: BTreeMap::new(),
            slow_ranks: HashMap::default(),
            commons,
            is_recording: false,
        }
    }

    /// The same, for data that is all there will be. Its advice is what to record, and never to wait.
    pub fn for_recording(config: Config) -> Self {
        Engine { is_recording: true, ..Engine::new(config) }
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Takes a checked batch that arrived at `now_s`. Repeated, late and reordered ones are harmless.
    pub fn ingest(&mut self, batch: &Batch, now_s: f64) -> Result<(), Refusal> {
        let cluster = cluster_of(&batch.host);
        match self.namesakes.name(cluster, batch, now_s, &self.config) {
            Naming::AsGiven => self.take(batch, now_s),
            Naming::Unknown => Ok(()),
            Naming::Apart { name, is_news } => {
                if is_news {
                    self.forget_host(cluster, &batch.host.name);
                }
                let mut batch = batch.clone();
                batch.host.name = name;
                self.take(&batch, now_s)
            }
        }
    }

    fn forget_host(&mut self, cluster: &str, name: &str) {
        let known = self.hosts.get_mut(cluster).and_then(|hosts| hosts.remove(name));
        self.host_count -= usize::from(known.is_some());
        for (_, job) in self.jobs.iter_mut().filter(|(key, _)| key.cluster == cluster) {
            job.forget_host(name);
        }
    }

    fn take(&mut self, batch: &Batch, now_s: f64) -> Result<(), Refusal> {
        let (cluster, name) = (cluster_of(&batch.host), &batch.host.name);
        let known = self.hosts.get_mut(cluster).and_then(|hosts| hosts.get_mut(name));
        let host = match known {
            Some(host) => host,
            None if self.host_count >= self.config.max_hosts => return Err(Refusal::TooManyHosts),
            None => {
                self.host_count += 1;
                self.hosts.entry(cluster.into()).or_default().entry(name.clone()).or_default()
            }
        };
        host.hear(batch, now_s, &self.config);
        let mut outcome = Ok(());
        for report in &batch.reports {
            if !host.admit(report, now_s, &self.config) {
                continue;
            }
            for share in &report.jobs {
                let key = JobKey {
                    cluster: cluster.into(),
                    id: share.id.clone(),
                    attempt: share.attempt,
                };
                if self.jobs.len() >= self.config.max_jobs && !self.jobs.contains_key(&key) {
                    outcome = Err(Refusal::TooManyJobs);
                    continue;
                }
                let slow_ranks = &self.slow_ranks;
                let job = self.jobs.entry(key).or_insert_with_key(|key| {
                    let earlier = slow_ranks.get(&(key.cluster.clone(), key.id.clone()));
                    Job::after(earlier.map(|(_, ranks)| ranks.clone()).unwrap_or_default())
                });
                job.window.is_recording = self.is_recording;
                outcome = outcome.and(job.window.add(
                    &host.identity,
                    (report, share),
                    host.offset_s,
                    &mut self.commons,
                ));
                job.took(share, &self.config, now_s);
            }
        }
        if outcome.is_err() {
            // The names of refused jobs count towards no limit, so they are not kept.
            let joined = |job: &Job| job.window.member(name).is_some();
            host.info.jobs.retain(|key| self.jobs.get(key).is_some_and(joined));
            host.info.jobs.shrink_to_fit();
        }
        outcome
    }

    /// Drops what has left the window and judges every job that is running, in order of key.
    pub fn evaluate(&mut self, now_s: f64) -> Document {
        for (cluster, name) in self.namesakes.expire(now_s, &self.config) {
            self.forget_host(&cluster, &name);
        }
        let config = &self.config;
        self.hosts
            .values_mut()
            .for_each(|hosts| hosts.retain(|_, host| host.expire(now_s, config)));
        self.hosts.retain(|_, hosts| !hosts.is_empty());
        self.host_count = self.hosts.values().map(HashMap::len).sum();
        self.jobs.retain(|_, job| now_s - job.window.last_data_s < config.window_s);

        let judge = |(key, job): (&JobKey, &mut Job)| {
            let hosts = self.hosts.get(&key.cluster);
            for member in &mut job.window.members {
                let host = hosts.and_then(|hosts| hosts.get(&member.host.name));
                member.heard_s = host.map_or(member.heard_s, |host| host.info.last_report_s);
            }
            job.is_due(now_s, config).then(|| {
                job.window.drop_replaced(now_s - config.stale_after_s);
                job.window.drop_before(now_s - config.window_s);
                JobResult { key: key.clone(), ..job.evaluate(config, now_s) }
            })
        };
        let jobs: Vec<JobResult> =
            cores::map(&mut self.jobs, self.host_count, judge).into_iter().flatten().collect();
        self.commons.recount(config.max_ranks, self.jobs.values().map(|job| &job.window));
        self.slow_ranks.retain(|_, (seen_s, _)| now_s - *seen_s < REQUEUED_WITHIN_S);
        for JobResult { key, .. } in jobs.iter().filter(|job| !job.suspects.is_empty()) {
            if let Some(job) =
                self.jobs.get(key).filter(|_| self.slow_ranks.len() < config.max_jobs)
            {
                self.slow_ranks.insert(
                    (key.cluster.clone(), key.id.clone()),
                    (now_s, job.memory.slow_ranks.clone()),
                );
            }
        }
        Document { jobs }
    }

    /// Every host heard from within the window.
    pub fn hosts(&self) -> impl Iterator<Item = &HostInfo> {
        self.hosts.values().flat_map(HashMap::values).map(|host| &host.info)
    }

    pub fn host(&self, cluster: &str, name: &str) -> Option<&HostInfo> {
        Some(&self.hosts.get(cluster)?.get(name)?.info)
    }

    /// A job as it was when last judged.
    fn snapshot(&self, job: &JobKey) -> Option<Snapshot<'_>> {
        let job = self.jobs.get(job)?;
        Some(Snapshot::new(&job.window, &self.config, &job.memory, job.judged?.0))
    }

    /// A job's hosts. This and the views below answer for a window's length after the job ends.
    pub fn members(&self, job: &JobKey) -> Vec<Member> {
        let members = self.jobs.get(job).into_iter().flat_map(|job| &job.window.members);
        let describe = |member: &crate::window::MemberWindow| Member {
            host: member.host.name.clone(),
            ranks: member.ranks.iter().filter_map(|rank| rank.job_rank()).collect(),
            gpus: member.gpus.iter().map(|gpu| gpu.index).collect(),
        };
        members.map(describe).collect()
    }

    /// A job's step times over the window, oldest first, as of the last evaluation.
    pub fn steps(&self, job: &JobKey) -> &[Step] {
        self.jobs.get(job).map_or(&[], |job| &job.steps)
    }

    pub fn heat_map(&self, job: &JobKey, columns: usize) -> Option<HeatMap> {
        Some(charts::heat_map(
            &self.snapshot(job)?,
            self.steps(job).last().map(|step| step.step_s),
            columns,
        ))
    }

    /// Each of `hosts` beside its peers, signal by signal. Several cost little more than one.
    pub fn compare(&self, job: &JobKey, hosts: &[&str], columns: usize) -> Vec<Vec<Comparison>> {
        match self.snapshot(job).filter(|_| !hosts.is_empty()) {
            Some(snapshot) => charts::compare(&snapshot, hosts, columns),
            None => vec![Vec::new(); hosts.len()],
        }
    }

    /// When what a job's latest verdict names began. That is before the verdict, which takes evidence.
    pub fn began_s(&self, result: &JobResult) -> f64 {
        let hang = self.jobs.get(&result.key).and_then(|job| job.memory.hang.as_ref());
        let hang = hang.filter(|_| result.verdict == Verdict::Hung);
        let onsets = result.suspects.iter().map(|it| result.first_data_s + it.onset_after_s);
        let stop = hang.map(|hang| hang.seen_s - f64::from(hang.seconds));
        onsets.chain(stop).fold(result.since_s, f64::min)
    }

    /// `None` until the job has kept a pace for a while.
    #[doc(hidden)]
    pub fn profile(&self, job: &JobKey) -> Option<Profile> {
        Some(profile::of_job(&self.snapshot(job)?, self.jobs.get(job)?.pace?))
    }

    /// It costs about as much as judging the job.
    #[doc(hidden)]
    pub fn standings(&self, job: &JobKey) -> Vec<Standing> {
        let step_s = self.steps(job).last().map(|step| step.step_s);
        self.snapshot(job).map(|snapshot| standings::of_job(&snapshot, step_s)).unwrap_or_default()
    }

    /// What the last evaluation of a job rested on.
    pub fn evidence(&self, job: &JobKey) -> Option<Evidence> {
        let snapshot = self.snapshot(job)?;
        let memory = Memory {
            job: job.clone(),
            now_s: snapshot.now_s,
            config: self.config.clone(),
            first_data_s: snapshot.job.first_data_s,
            remembered: snapshot.memory.clone(),
        };
        Some(Evidence { window: snapshot.job.clone(), memory })
    }
}
