//! The analyzer's metrics. Those that describe the fleet are made afresh from the latest
//! evaluation at each scrape, so they vanish with their hosts and jobs.

pub mod catalogue;

use crate::analyzer::Analyzer;
use crate::snapshot::{HostState, Snapshot};
use catalogue::*;
use laggard_cases_core::Status;
use laggard_cases_core::case::{ReportStatus, State};
use laggard_cases_core::history::HistoryStatus;
use laggard_detect::result::Verdict;
use laggard_history::gpus_lost;
use laggard_history::rerun::RerunOutcome;
use prometheus::core::Collector;
use prometheus::{
    CounterVec, GaugeVec, Histogram, HistogramOpts, IntCounter, IntGauge, Opts, Registry,
    TextEncoder, proto,
};

const DECLARED_WELL: &str = "a test registers every metric of the catalogue";

/// Why a request or connection was turned away.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reason {
    Overloaded,
    OverLimit,
    TooLarge,
    Invalid,
    Slow,
    Unauthorized,
}

impl Reason {
    const NAMES: [&str; 6] =
        ["overloaded", "over_limit", "too_large", "invalid", "slow", "unauthorized"];

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }
}

/// What is counted as it happens.
pub struct Counters {
    registry: Registry,
    pub evaluation_seconds: Histogram,
    pub reports_accepted: IntCounter,
    pub batches_accepted: IntCounter,
    pub batches_refused: CounterVec,
    pub queue_bytes: IntGauge,
    pub connections: IntGauge,
    pub connections_refused: IntCounter,
    pub notices_failed: IntCounter,
}

impl Metric {
    fn options(&self) -> Opts {
        Opts::new(self.name, self.help)
    }
}

fn register<C: Collector + Clone + 'static>(registry: &Registry, new: prometheus::Result<C>) -> C {
    let collector = new.expect(DECLARED_WELL);
    registry.register(Box::new(collector.clone())).expect(DECLARED_WELL);
    collector
}

impl Counters {
    pub fn new() -> Counters {
        let registry = Registry::new();
        let counter = |metric: Metric| register(&registry, IntCounter::with_opts(metric.options()));
        let gauge = |metric: Metric| register(&registry, IntGauge::with_opts(metric.options()));
        let buckets =
            vec![0.001, 0.005, 0.02, 0.05, 0.1, 0.25, 0.5, 0.75, 1.0, 1.5, 2.0, 3.0, 5.0, 10.0];
        let durations = HistogramOpts::from(EVALUATION_DURATION.options()).buckets(buckets);
        let refused = CounterVec::new(BATCHES_REFUSED.options(), BATCHES_REFUSED.labels);
        let batches_refused = register(&registry, refused);
        for reason in Reason::NAMES {
            batches_refused.with_label_values(&[reason]);
        }
        Counters {
            evaluation_seconds: register(&registry, Histogram::with_opts(durations)),
            reports_accepted: counter(REPORTS_ACCEPTED),
            batches_accepted: counter(BATCHES_ACCEPTED),
            batches_refused,
            queue_bytes: gauge(INGEST_QUEUE),
            connections: gauge(CONNECTIONS),
            connections_refused: counter(CONNECTIONS_REFUSED),
            notices_failed: counter(NOTICES_FAILED),
            registry,
        }
    }
}

/// The series of one scrape.
#[derive(Default)]
struct Scrape(Registry);

impl Scrape {
    fn gauges(&self, metric: Metric) -> impl Fn(&[&str], Option<f64>) + use<> {
        let series = register(&self.0, GaugeVec::new(metric.options(), metric.labels));
        move |labels, value| {
            if let Some(value) = value {
                series.with_label_values(labels).set(value);
            }
        }
    }

    fn count(&self, metric: Metric, value: u64) {
        register(&self.0, IntCounter::with_opts(metric.options())).inc_by(value);
    }

    fn suspects(&self, snapshot: &Snapshot) {
        let slowdown = self.gauges(SUSPECT_SLOWDOWN);
        for (job, suspect) in snapshot.suspects() {
            let instance_id = suspect.instance_id.as_deref().unwrap_or_default();
            let labels =
                [&*job.key.cluster, &job.key.id, &suspect.host, instance_id, suspect.cause.name()];
            slowdown(&labels, Some(suspect.job_slowdown.unwrap_or(f64::NAN)));
        }
    }

    fn automation(&self, status: &Status) {
        let (cases, reports) = (self.gauges(CASES), self.gauges(CASE_REPORTS));
        for state in State::ALL {
            cases(&[state.name()], Some(*status.cases.get(state).unwrap_or(&0) as f64));
        }
        for stage in ReportStatus::ALL {
            reports(&[stage.name()], Some(*status.reports.get(stage).unwrap_or(&0) as f64));
        }
        self.gauges(CASES_STUCK)(&[], Some(status.stuck as f64));
        self.gauges(CORDONED)(&[], Some(status.cordoned as f64));
        self.gauges(BREAKERS)(&[], Some(status.breakers.len() as f64));
        self.gauges(AUTOMATION)(&[status.mode.name()], Some(status.paused.is_none().into()));
        self.gauges(STORE_UP)(&[], Some(status.store_error.is_none().into()));
        self.count(LOG_ENTRIES_UNSTORED, status.logs_dropped);
    }

    fn totals(&self, history: &HistoryStatus) {
        let counters =
            |metric: Metric| register(&self.0, CounterVec::new(metric.options(), metric.labels));
        let (lost, won_back) = (counters(LOST), counters(WON_BACK));
        for (cluster, totals) in &history.totals {
            for (cause, &gpu_s) in totals {
                match cause {
                    Some(cause) => lost.with_label_values(&[cluster, cause.name()]).inc_by(gpu_s),
                    None => won_back.with_label_values(&[cluster]).inc_by(gpu_s),
                }
            }
        }
    }

    fn jobs(&self, snapshot: &Snapshot, history: &HistoryStatus) {
        let verdict = self.gauges(JOB_VERDICT);
        let gauges = [
            JOB_ATTEMPT,
            JOB_STEP_TIME,
            JOB_SLOWDOWN,
            JOB_GPUS_LOST,
            JOB_RERUN_SLOWDOWN,
            JOB_HOSTS,
            JOB_HOSTS_WITHOUT_DATA,
        ]
        .map(|metric| self.gauges(metric));
        let attempts = snapshot
            .document
            .jobs
            .chunk_by(|a, b| (&a.key.cluster, &a.key.id) == (&b.key.cluster, &b.key.id));
        for job in attempts.filter_map(<[_]>::last) {
            for value in Verdict::ALL {
                verdict(
                    &[&job.key.cluster, &job.key.id, value.name()],
                    Some((job.verdict == *value).into()),
                );
            }
            let values = [
                Some(job.key.attempt.into()),
                job.step_time_s,
                job.slowdown,
                Some(gpus_lost(job)),
                history
                    .slower
                    .get(&job.key)
                    .filter(|it| it.outcome == RerunOutcome::Slower)
                    .map(|it| it.slowdown),
                Some(job.host_count as f64),
                Some(job.hosts_without_data.len() as f64),
            ];
            for (gauge, value) in gauges.iter().zip(values) {
                gauge(&[&job.key.cluster, &job.key.id], value);
            }
        }
    }
}

/// Hosts are many, distinct and in order. A registry, which would hash and sort their labels, takes
/// several times as long.
fn write_hosts(
    text: &mut String,
    metric: Metric,
    snapshot: &Snapshot,
    value: impl Fn(&HostState) -> Option<bool>,
) -> prometheus::Result<()> {
    let series = |host: &HostState| {
        let mut gauge = proto::Gauge::default();
        gauge.set_value(value(host)?.into());
        let label = |(name, value): (&&str, &String)| {
            let mut label = proto::LabelPair::default();
            label.set_name(name.to_string());
            label.set_value(value.clone());
            label
        };
        let labels = metric.labels.iter().zip([&host.cluster, &host.host, &host.instance_id]);
        let mut series = proto::Metric::from_gauge(gauge);
        series.set_label(labels.map(label).collect());
        Some(series)
    };
    let mut family = proto::MetricFamily::default();
    family.set_name(metric.name.into());
    family.set_help(metric.help.into());
    family.set_field_type(proto::MetricType::GAUGE);
    family.set_metric(snapshot.hosts.iter().filter_map(series).collect());
    if family.get_metric().is_empty() { Ok(()) } else { TextEncoder.encode_utf8(&[family], text) }
}

/// The text of `/metrics`.
pub fn render(analyzer: &Analyzer) -> prometheus::Result<String> {
    let (scrape, snapshot) = (Scrape::default(), analyzer.snapshot());
    scrape.gauges(BUILD_INFO)(&[env!("CARGO_PKG_VERSION")], Some(1.0));
    scrape.gauges(LAST_EVALUATION)(&[], snapshot.time_s);
    scrape.gauges(PROMETHEUS_UP)(&[], analyzer.following.is_up().map(f64::from));
    scrape.gauges(DETECTING)(&[], Some(analyzer.is_detecting().into()));
    scrape.count(LOG_LINES_DROPPED, crate::logging::dropped());
    scrape.suspects(&snapshot);
    let history = analyzer.recorder.status();
    scrape.jobs(&snapshot, &history);
    scrape.totals(&history);
    scrape.count(HISTORY_DROPPED, analyzer.recorder.dropped());
    scrape.automation(&analyzer.cases.status());
    let mut families = analyzer.counters.registry.gather();
    families.extend(scrape.0.gather());
    let mut text = TextEncoder.encode_to_string(&families)?;
    write_hosts(&mut text, HOST_STRAGGLER, &snapshot, |host| host.straggler)?;
    write_hosts(&mut text, HOST_UP, &snapshot, |host| Some(host.up))?;
    Ok(text)
}
