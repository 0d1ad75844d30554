//! What the case rules are told of one evaluation, and how that is copied out of the engine.

use crate::hardware::Hardware;
use foldhash::{HashMap, HashSet};
use laggard_detect::result::{Document, JobKey, JobResult, Suspect};
use laggard_detect::view::{Comparison, HostInfo, Step};
use laggard_detect::{Engine, Evidence};
use std::collections::{BTreeMap, BTreeSet};

/// The columns of a stored comparison.
const COLUMNS: usize = 60;
/// The most hosts that are compared with their peers after one evaluation.
const MAX_COMPARISONS: usize = 8;
/// No further job's window is copied after one evaluation once those of this many hosts have been.
const ENOUGH_EVIDENCE_HOSTS: usize = 32;
/// After a stall, agents get this many times `stale_after_s` to end their back-off and send again.
const WAKING: f64 = 2.0;

/// One cluster at one moment: its suspects, and whatever its cases asked after.
#[derive(Clone, Debug, Default)]
pub(crate) struct Observation {
    pub jobs: Vec<SeenJob>,
    /// Only hosts that are reporting now.
    pub hosts: BTreeMap<String, SeenHost>,
    /// When each host that fell silent in the middle of a job was last heard.
    pub silent_since_s: Vec<f64>,
    /// Since when some host has been reporting and the analyzer has not stalled, if any is.
    pub in_sight_since_s: Option<f64>,
    /// Whether it was taken with a [`Watch`]. If not, what it lacks may well exist.
    pub watched: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct SeenJob {
    pub result: JobResult,
    /// Those that report it now.
    pub hosts: BTreeSet<String>,
    /// The best identity of each of those that has one.
    pub machines: BTreeMap<String, String>,
    pub steps: Vec<Step>,
    /// For some suspects, now and then.
    pub comparisons: BTreeMap<String, Vec<Comparison>>,
    /// Now and then.
    pub evidence: Option<Evidence>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct SeenHost {
    pub hardware: Hardware,
    pub xids: Vec<u32>,
    pub jobs: Vec<JobKey>,
}

impl SeenJob {
    /// Those that are still in the job.
    pub fn suspects(&self) -> impl Iterator<Item = &Suspect> {
        self.result.suspects.iter().filter(|suspect| self.hosts.contains(&suspect.host))
    }
}

impl Observation {
    pub fn job(&self, key: &JobKey) -> Option<&SeenJob> {
        self.jobs.iter().find(|job| job.result.key == *key)
    }
}

/// What one cluster's cases want to hear of, beyond suspects.
#[derive(Clone, Debug, Default)]
pub(crate) struct Watch {
    pub job_ids: HashSet<String>,
    /// The patterns of slow jobs that have stopped, and may be submitted anew.
    pub patterns: HashSet<u32>,
    pub hosts: HashSet<String>,
    /// See [`Hardware::parts`].
    pub parts: HashSet<String>,
}

impl Watch {
    fn wants(&self, host: &HostInfo) -> bool {
        self.hosts.contains(&host.identity.name)
            || !self.parts.is_empty()
                && Hardware::parts_of(host).any(|part| self.parts.contains(part))
    }
}

/// Copies observations out of the engine, and spreads the costly parts over time.
#[derive(Default)]
pub(crate) struct Observer {
    pub watches: BTreeMap<String, Watch>,
    taken: HashMap<JobKey, Taken>,
    in_sight_since_s: HashMap<String, f64>,
    last_s: Option<f64>,
    /// When the analyzer last came out of a stall of its own.
    woke_s: Option<f64>,
}

#[derive(Default)]
struct Taken {
    /// When each suspect was last compared with its peers.
    compared_s: HashMap<String, f64>,
    evidence_due_s: f64,
    evidence_gap_s: f64,
    waits_for_evidence: bool,
}

impl Observer {
    /// Makes everything due again, because what was taken did not reach the store.
    pub fn forget_taken(&mut self) {
        self.taken.clear();
    }

    /// While the analyzer is frozen or starved, every host seems silent and every job ended. Says
    /// whether agents have had the time to be heard since that last happened.
    fn hears_again(&mut self, config: &laggard_detect::Config, now_s: f64) -> bool {
        let longest_gap_s = config.interval_s + config.stale_after_s / 2.0;
        if self.last_s.replace(now_s).is_some_and(|last_s| now_s - last_s > longest_gap_s) {
            self.woke_s = Some(now_s);
            self.in_sight_since_s.clear();
        }
        self.woke_s.is_none_or(|woke_s| now_s - woke_s > WAKING * config.stale_after_s)
    }

    pub fn observe(
        &mut self,
        engine: &Engine,
        document: &Document,
        now_s: f64,
        max_evidence_hosts: usize,
    ) -> BTreeMap<String, Observation> {
        let hears_again = self.hears_again(engine.config(), now_s);
        let mut clusters = BTreeMap::<String, Observation>::new();
        let suspects: HashSet<(&str, &str)> = (document.jobs.iter())
            .flat_map(|job| job.suspects.iter().map(|s| (&*job.key.cluster, &*s.host)))
            .collect();
        let mut jobs_of_watched_hosts = HashSet::default();
        for host in engine.hosts() {
            let (cluster, name) = (&host.identity.cluster, &host.identity.name);
            let seen = match clusters.get_mut(cluster) {
                Some(seen) => seen,
                None => clusters.entry(cluster.clone()).or_default(),
            };
            if now_s - host.last_report_s > engine.config().stale_after_s {
                let fell_silent = hears_again && !host.jobs.is_empty();
                seen.silent_since_s.extend(fell_silent.then_some(host.last_report_s));
                continue;
            }
            seen.in_sight_since_s = Some(now_s);
            let watched = self.watches.get(cluster).is_some_and(|watch| watch.wants(host));
            if watched || suspects.contains(&(cluster, name)) {
                jobs_of_watched_hosts.extend(&host.jobs);
                let (xids, jobs) = (host.xids.clone(), host.jobs.clone());
                seen.hosts
                    .insert(name.clone(), SeenHost { hardware: Hardware::of(host), xids, jobs });
            }
        }

        let mut earlier = std::mem::take(&mut self.taken);
        // Jobs that have no evidence yet come before those that would renew theirs.
        let renews = earlier.values().all(|taken| !taken.waits_for_evidence);
        let mut allowance = (MAX_COMPARISONS, ENOUGH_EVIDENCE_HOSTS);
        for result in &document.jobs {
            let key = &result.key;
            let watched = self.watches.get(&key.cluster).is_some_and(|watch| {
                watch.job_ids.contains(&key.id)
                    || result.pattern.is_some_and(|pattern| watch.patterns.contains(&pattern))
            });
            if result.suspects.is_empty() && !watched && !jobs_of_watched_hosts.contains(key) {
                continue;
            }
            let mut job = SeenJob {
                result: result.clone(),
                steps: engine.steps(key).to_vec(),
                ..SeenJob::default()
            };
            // Where a scheduler counts no attempts, a host can leave a job that keeps its key, or die.
            let stays = |host: &&HostInfo| {
                host.jobs.contains(key)
                    && now_s - host.last_report_s <= engine.config().stale_after_s
            };
            for member in engine.members(key) {
                let Some(host) = engine.host(&key.cluster, &member.host).filter(stays) else {
                    continue;
                };
                let identity = Hardware::parts_of(host).next().cloned();
                job.machines.extend(identity.map(|identity| (member.host.clone(), identity)));
                job.hosts.insert(member.host);
            }
            if job.suspects().next().is_some() {
                let mut taken = earlier.remove(key).unwrap_or_default();
                let fits = job.hosts.len() <= max_evidence_hosts;
                taken.attach(&mut job, engine, now_s, (fits, renews), &mut allowance);
                self.taken.insert(key.clone(), taken);
            }
            clusters.entry(key.cluster.clone()).or_default().jobs.push(job);
        }
        for cluster in self.watches.keys() {
            clusters.entry(cluster.clone()).or_default().watched = true;
        }
        let earlier = std::mem::take(&mut self.in_sight_since_s);
        for (cluster, seen) in &mut clusters {
            if let Some(since_s) = &mut seen.in_sight_since_s {
                *since_s = earlier.get(cluster).copied().unwrap_or(now_s);
                self.in_sight_since_s.insert(cluster.clone(), *since_s);
            }
        }
        clusters
    }
}

impl Taken {
    /// Adds what is due, within the comparisons and the hosts' worth of evidence that are left.
    /// Only a job that `fits` has evidence.
    fn attach(
        &mut self,
        job: &mut SeenJob,
        engine: &Engine,
        now_s: f64,
        (fits, renews): (bool, bool),
        left: &mut (usize, usize),
    ) {
        let (key, window_s) = (&job.result.key, engine.config().window_s);
        let mut due = Vec::new();
        for suspect in &job.result.suspects {
            let compared_s = self.compared_s.entry(suspect.host.clone()).or_insert_with(|| {
                (self.evidence_due_s, self.evidence_gap_s) = (now_s, 0.0);
                f64::NEG_INFINITY
            });
            if left.0 > 0 && now_s - *compared_s >= window_s / 10.0 {
                (left.0, *compared_s) = (left.0 - 1, now_s);
                due.push(suspect.host.as_str());
            }
        }
        let hosts = due.iter().map(ToString::to_string);
        job.comparisons.extend(hosts.zip(engine.compare(key, &due, COLUMNS)));
        let is_first = self.evidence_gap_s == 0.0;
        self.waits_for_evidence = fits && is_first && left.1 == 0;
        if fits && left.1 > 0 && now_s >= self.evidence_due_s && (is_first || renews) {
            left.1 = left.1.saturating_sub(job.hosts.len());
            self.evidence_gap_s = (self.evidence_gap_s * 2.0).max(window_s / 4.0);
            self.evidence_due_s = now_s + self.evidence_gap_s;
            job.evidence = engine.evidence(key);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use laggard_simulator::{Fault, FaultKind, Job, Spec};

    #[test]
    fn every_slow_job_has_evidence_before_any_renews_its_own() {
        let spec = |number: usize| Spec {
            faults: vec![Fault::new(2, FaultKind::Thermal, 0.3, 0.0)],
            gpus_per_host: 1,
            ..Spec::new(&format!("job-{number}"), &format!("node-{number}"), ENOUGH_EVIDENCE_HOSTS)
        };
        let mut engine = Engine::new(Default::default());
        let mut jobs: Vec<Job> = (0..3).map(spec).map(Job::new).collect();
        let mut document = Document::default();
        for now_s in (1..=12).map(|tick| f64::from(tick) * 5.0) {
            let batches = jobs.iter_mut().flat_map(|job| job.advance(now_s));
            batches.for_each(|batch| engine.ingest(&batch, now_s).unwrap());
            document = engine.evaluate(now_s);
        }
        // Each renewal is made due at once.
        let mut observer = Observer::default();
        let copied = (0..4).flat_map(|look| {
            observer.taken.values_mut().for_each(|taken| taken.evidence_due_s = 0.0);
            let seen = observer.observe(&engine, &document, 60.0 + f64::from(look), 256);
            let jobs = seen.into_values().flat_map(|seen| seen.jobs);
            jobs.filter(|job| job.evidence.is_some()).map(|job| job.result.key.id)
        });
        assert_eq!(copied.collect::<Vec<_>>(), ["job-0", "job-1", "job-2", "job-0"]);
    }
}
