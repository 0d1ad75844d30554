//! The fleet and one job, as the page and `laggard status` show them.

use crate::analyzer::Analyzer;
use crate::text::{can_be_migrated, report_command};
use laggard_cases_core::history::LastHeard;
use laggard_detect::Engine;
use laggard_detect::result::{JobKey, JobResult, NotNamed, Verdict};
use laggard_detect::view::{Comparison, HeatMap, Step};
use laggard_history::gpus_lost;
use laggard_history::rerun::Rerun;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use utoipa::ToSchema;

/// The most jobs in a [`Fleet`].
const MAX_JOBS: usize = 2000;
/// The most suspects in a [`JobView`] that come with a [`HostView`].
pub const MAX_DESCRIBED: usize = 8;
const COLUMNS: usize = 60;

/// The whole fleet at a glance.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Fleet {
    /// The analyzer's time.
    pub now_s: f64,
    /// When the jobs were last judged.
    pub evaluated_s: Option<f64>,
    /// Whether evaluations are keeping to their schedule.
    pub detecting: bool,
    /// Why the latest poll of Prometheus failed, if one is followed and it did.
    pub prometheus_error: Option<String>,
    /// Whether this is `laggard demo`.
    pub simulated: bool,
    pub host_count: usize,
    /// How many of them are reporting, and have told of no GPU.
    pub hosts_without_gpus: usize,
    /// From the store, so it outlasts the window and a restart. `null` if no agent ever was.
    pub last_heard: Option<LastHeard>,
    pub job_count: usize,
    /// How many jobs have each verdict.
    pub verdicts: BTreeMap<Verdict, usize>,
    /// GPU-hours lost in each hour.
    pub gpus_lost: f64,
    /// The 2,000 jobs that lose most, worst first.
    pub jobs: Vec<FleetJob>,
    pub hosts_without_data: Vec<UnseenHost>,
    pub automation: laggard_cases_core::Status,
}

/// A job's result, and what it costs.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct FleetJob {
    #[serde(flatten)]
    pub result: JobResult,
    /// GPU-hours lost in each hour.
    pub gpus_lost: f64,
    /// When what the verdict names began, which is before it was given.
    #[serde(default)]
    pub began_s: f64,
    /// Given if it is slower than earlier runs of its work.
    #[serde(default)]
    pub rerun: Option<Rerun>,
}

/// A host whose agent is silent, or that gives no data on one of its jobs.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct UnseenHost {
    pub cluster: String,
    pub host: String,
    /// For how long its agent has been silent, if it is.
    pub silent_s: Option<f64>,
}

impl Fleet {
    pub fn new(analyzer: &Analyzer) -> Fleet {
        let (snapshot, now_s) = (analyzer.snapshot(), (analyzer.clock)());
        let mut jobs: Vec<_> =
            snapshot.jobs().map(|(job, began_s)| (gpus_lost(job), job, began_s)).collect();
        let history = analyzer.recorder.status();
        let place = |job: &JobResult| (job.verdict == Verdict::Healthy, job.verdict);
        jobs.sort_by(|a, b| b.0.total_cmp(&a.0).then(place(a.1).cmp(&place(b.1))));
        let (mut verdicts, mut unseen) = (BTreeMap::new(), BTreeMap::new());
        for (_, job, _) in &jobs {
            *verdicts.entry(job.verdict).or_default() += 1;
            unseen
                .extend(job.hosts_without_data.iter().map(|host| ((&job.key.cluster, host), None)));
        }
        for host in snapshot.hosts.iter().filter(|host| !host.up) {
            unseen.insert((&host.cluster, &host.host), Some(now_s - host.last_report_s));
        }
        Fleet {
            now_s,
            evaluated_s: snapshot.time_s,
            detecting: analyzer.is_detecting(),
            prometheus_error: analyzer.following.error(),
            simulated: analyzer.simulated,
            host_count: snapshot.hosts.len(),
            hosts_without_gpus: snapshot.hosts_without_gpus,
            last_heard: history.last_heard,
            job_count: jobs.len(),
            verdicts,
            gpus_lost: jobs.iter().fold(0.0, |sum, (lost, ..)| sum + lost),
            jobs: (jobs.iter().take(MAX_JOBS))
                .map(|&(gpus_lost, job, began_s)| FleetJob {
                    result: job.clone(),
                    gpus_lost,
                    began_s,
                    rerun: history.slower.get(&job.key).cloned(),
                })
                .collect(),
            hosts_without_data: (unseen.into_iter())
                .map(|((cluster, host), silent_s)| UnseenHost {
                    cluster: cluster.clone(),
                    host: host.clone(),
                    silent_s,
                })
                .collect(),
            automation: analyzer.cases.status(),
        }
    }
}

/// One attempt of one job over the window.
#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct JobView {
    pub key: JobKey,
    /// `null` once the attempt is over.
    pub job: Option<JobResult>,
    /// GPU-hours lost in each hour.
    pub gpus_lost: Option<f64>,
    /// When what the verdict names began. `null` once the attempt is over.
    pub began_s: Option<f64>,
    pub steps: Vec<Step>,
    pub heat_map: Option<HeatMap>,
    /// Why the host that was asked for is a suspect or is not. `null` once the attempt is over.
    pub why: Option<NotNamed>,
    /// The host that was asked for, then the first eight suspects.
    pub hosts: Vec<HostView>,
}

/// One host beside its peers.
#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct HostView {
    pub host: String,
    pub comparisons: Vec<Comparison>,
    /// The `gcloud` command that would report it, if Compute Engine is the provider and it is a
    /// suspect in a job of several hosts.
    pub report_command: Option<String>,
    /// What that command does to the host.
    pub report_consequence: Option<&'static str>,
}

/// Whether a host is one of the job's, or one that the job misses.
pub fn has_host(engine: &Engine, job: &JobResult, host: &str) -> bool {
    job.hosts_without_data.iter().any(|unseen| unseen == host)
        || engine.members(&job.key).iter().any(|member| member.host == host)
}

fn not_in_job(host: &str) -> NotNamed {
    let text = "It is not named, because no host of that name has reported this job.";
    NotNamed { host: host.into(), rule: "not_in_job".into(), text: text.into() }
}

impl JobView {
    pub fn new(
        engine: &Engine,
        key: JobKey,
        job: Option<JobResult>,
        asked: Option<&str>,
        on_compute_engine: bool,
    ) -> JobView {
        let mut view = JobView::charts(engine, key, job);
        view.describe_suspects(engine, on_compute_engine);
        if let Some(host) = asked {
            view.put_first(Asked::new(engine, &view, host, on_compute_engine));
        }
        view
    }

    /// The view with no host described. The parts are apart so that the engine is free between them.
    pub fn charts(engine: &Engine, key: JobKey, job: Option<JobResult>) -> JobView {
        JobView {
            why: None,
            hosts: Vec::new(),
            gpus_lost: job.as_ref().map(gpus_lost),
            began_s: job.as_ref().map(|job| engine.began_s(job)),
            steps: engine.steps(&key).to_vec(),
            heat_map: engine.heat_map(&key, COLUMNS),
            key,
            job,
        }
    }

    pub fn describe_suspects(&mut self, engine: &Engine, on_compute_engine: bool) {
        let suspects = self.job.iter().flat_map(|job| &job.suspects).take(MAX_DESCRIBED);
        self.hosts =
            self.describe(engine, &Vec::from_iter(suspects.map(|it| &*it.host)), on_compute_engine);
    }

    fn describe(&self, engine: &Engine, hosts: &[&str], on_compute_engine: bool) -> Vec<HostView> {
        let reportable = self.job.as_ref().filter(|job| on_compute_engine && can_be_migrated(job));
        let describe = |(&host, comparisons): (&&str, _)| {
            let identity = engine.host(&self.key.cluster, host).map(|info| &info.identity);
            let (project, zone) = identity.map_or(("", ""), |it| (&it.project, &it.zone));
            let suspect = reportable.and_then(|job| job.suspects.iter().find(|it| it.host == host));
            HostView {
                host: host.into(),
                comparisons,
                report_consequence: suspect
                    .map(|_| laggard_integrations::COMPUTE_ENGINE_CONSEQUENCE),
                report_command: suspect.and_then(|it| report_command(it, project, zone)),
            }
        };
        hosts.iter().zip(engine.compare(&self.key, hosts, COLUMNS)).map(describe).collect()
    }

    pub fn put_first(&mut self, Asked { why, hosts }: Asked) {
        self.hosts.retain(|other| hosts.iter().all(|asked| asked.host != other.host));
        self.hosts.splice(..0, hosts);
        self.why = why;
    }

    pub fn is_empty(&self) -> bool {
        self.job.is_none() && self.heat_map.is_none() && self.steps.is_empty()
    }

    /// The same as it is kept: times to the millisecond and values to three digits take half the room.
    pub fn rounded(mut self) -> JobView {
        let to = |value: f64, scale: f64| (value * scale).round() / scale;
        for step in &mut self.steps {
            *step = Step { time_s: to(step.time_s, 1e3), step_s: to(step.step_s, 1e4) };
        }
        for signal in self.hosts.iter_mut().flat_map(|host| &mut host.comparisons) {
            for value in signal.host.iter_mut().chain(&mut signal.peers).flatten() {
                *value = format!("{value:.2e}").parse().unwrap_or(*value);
            }
        }
        self
    }
}

/// What a [`JobView`] gains when a host is asked for.
#[derive(Clone)]
pub struct Asked {
    why: Option<NotNamed>,
    hosts: Vec<HostView>,
}

impl Asked {
    pub fn new(engine: &Engine, view: &JobView, host: &str, on_compute_engine: bool) -> Asked {
        let why = |job: &JobResult| {
            if has_host(engine, job, host) { job.why(host) } else { not_in_job(host) }
        };
        Asked {
            why: view.job.as_ref().map(why),
            hosts: view.describe(engine, &[host], on_compute_engine),
        }
    }
}
