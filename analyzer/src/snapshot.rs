//! What one evaluation found. Readers share it, so none of them holds up ingest.

use foldhash::HashSet;
use laggard_detect::Engine;
use laggard_detect::result::{Document, JobKey, JobResult, Suspect, Verdict};
use laggard_detect::view::HostInfo;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Debug, Default)]
pub struct Snapshot {
    /// `None` until the first evaluation.
    pub time_s: Option<f64>,
    pub document: Document,
    /// For each of its jobs, when what the verdict names began.
    pub began_s: Vec<f64>,
    /// In order of cluster and name.
    pub hosts: Vec<HostState>,
    /// The hosts that are reporting, and have told of no GPU.
    pub hosts_without_gpus: usize,
}

/// A host that was heard from within the window.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct HostState {
    pub cluster: String,
    pub host: String,
    /// As its agent gave it, like the three below. Empty if unknown.
    pub instance_id: String,
    pub project: String,
    pub zone: String,
    pub metrics_address: String,
    pub last_report_s: f64,
    /// Whether it has reported within `detect.stale_after_s`.
    pub up: bool,
    /// Whether it is a suspect. `null` if no job on it could be judged.
    pub straggler: Option<bool>,
}

impl Snapshot {
    /// `document` is what `engine` found at `now_s`.
    pub fn new(engine: &Engine, document: Document, now_s: f64) -> Snapshot {
        let is_up = |host: &HostInfo| now_s - host.last_report_s <= engine.config().stale_after_s;
        let mut snapshot = Snapshot {
            time_s: Some(now_s),
            began_s: document.jobs.iter().map(|job| engine.began_s(job)).collect(),
            document,
            hosts: Vec::new(),
            hosts_without_gpus: engine
                .hosts()
                .filter(|it| is_up(it) && it.gpu_uuids.is_empty())
                .count(),
        };
        let suspects: HashSet<_> =
            snapshot.suspects().map(|(job, suspect)| (&job.key.cluster, &suspect.host)).collect();
        let unseen: HashSet<_> = (snapshot.document.jobs.iter())
            .flat_map(|job| job.hosts_without_data.iter().map(|host| (&job.key, host)))
            .collect();
        let hosts = engine.hosts().map(|info| {
            let host = &info.identity;
            let up = is_up(info);
            let judged = |key| {
                snapshot.job(key).is_some_and(|job| job.verdict != Verdict::Unknown)
                    && !unseen.contains(&(key, &host.name))
            };
            let suspected = suspects.contains(&(&host.cluster, &host.name));
            HostState {
                cluster: host.cluster.clone(),
                host: host.name.clone(),
                instance_id: host.instance_id.clone(),
                project: host.project.clone(),
                zone: host.zone.clone(),
                metrics_address: host.metrics_address.clone(),
                last_report_s: info.last_report_s,
                up,
                straggler: (suspected || up && info.jobs.iter().any(judged)).then_some(suspected),
            }
        });
        snapshot.hosts = hosts.collect();
        snapshot.hosts.sort_unstable_by(|a, b| (&a.cluster, &a.host).cmp(&(&b.cluster, &b.host)));
        snapshot
    }

    pub fn job(&self, key: &JobKey) -> Option<&JobResult> {
        let jobs = &self.document.jobs;
        jobs.binary_search_by(|job| job.key.cmp(key)).ok().map(|index| &jobs[index])
    }

    /// Each job, with when what its verdict names began.
    pub fn jobs(&self) -> impl Iterator<Item = (&JobResult, f64)> {
        self.document.jobs.iter().zip(self.began_s.iter().copied())
    }

    pub fn host(&self, cluster: &str, name: &str) -> Option<&HostState> {
        let found =
            self.hosts.binary_search_by(|it| (&*it.cluster, &*it.host).cmp(&(cluster, name)));
        found.ok().map(|index| &self.hosts[index])
    }

    pub fn suspects(&self) -> impl Iterator<Item = (&JobResult, &Suspect)> {
        self.document.jobs.iter().flat_map(|job| job.suspects.iter().map(move |it| (job, it)))
    }
}
