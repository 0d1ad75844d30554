//! The latest state of every source, which `/metrics` and `check` read without touching a device.

use crate::metrics::{self, Metric};
use crate::reason::{Fault, Reason};
use crate::{clock, lock};
use prometheus::{CounterVec, GaugeVec, Opts, Registry, TextEncoder};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

/// One value of a device, or why there is none.
#[derive(Clone, Copy, Debug)]
pub struct Reading {
    pub metric: &'static Metric,
    /// The metric's last label, if it has one more than its device.
    pub kind: &'static str,
    pub value: Result<f64, Reason>,
}

impl Reading {
    pub fn new(metric: &'static Metric, kind: &'static str, value: Result<f64, Reason>) -> Self {
        Reading { metric, kind, value }
    }

    /// Its name in messages and in the `signal` label.
    pub fn signal(&self) -> String {
        let separator = if self.kind.is_empty() { "" } else { ":" };
        format!("{}{separator}{}", self.metric.name, self.kind)
    }
}

/// A value with labels that are not known beforehand. They follow those of its device.
pub type Series = (&'static Metric, Vec<String>, f64);

/// What is known of one source or device.
#[derive(Clone)]
pub struct View {
    pub source: &'static str,
    pub device: String,
    /// The first labels of each of its values.
    pub labels: Vec<String>,
    pub readings: Vec<Reading>,
    pub series: Vec<Series>,
    pub fault: Option<Fault>,
    lifetime_s: f64,
    updated_s: f64,
}

/// A source's place on the board, which it keeps until this is dropped.
#[derive(Clone)]
pub struct Panel(Arc<Mutex<View>>);

impl Panel {
    /// Says that the source works, and replaces its readings.
    pub fn show(&self, readings: impl IntoIterator<Item = Reading>) {
        let mut view = lock(&self.0);
        view.readings.clear();
        view.readings.extend(readings);
        view.updated_s = clock::now_s();
        if view.fault.take().is_some_and(|fault| fault.reason != Reason::Starting) {
            let (source, device) = (view.source, view.device.clone());
            drop(view);
            tracing::info!(source, device, "the source works again");
        }
    }

    /// Says that the source does not work, and withdraws its readings.
    pub fn fail(&self, fault: Fault) {
        let mut view = lock(&self.0);
        view.updated_s = clock::now_s();
        if view.fault.replace(fault.clone()).is_none_or(|old| old.reason != fault.reason) {
            let (source, device) = (view.source, view.device.clone());
            // Logging can block, and a scrape must not wait for it.
            drop(view);
            let (reason, remedy) = fault.reason.describe();
            tracing::warn!(source, device, reason, remedy, "{}", fault.detail);
        }
    }

    pub fn set_labels(&self, labels: Vec<String>) {
        lock(&self.0).labels = labels;
    }

    pub fn set_series(&self, series: Vec<Series>) {
        lock(&self.0).series = series;
    }
}

#[derive(Default)]
pub struct Board {
    panels: Mutex<Vec<Weak<Mutex<View>>>>,
    values: Mutex<BTreeMap<(&'static Metric, Vec<String>), f64>>,
}

impl Board {
    /// Adds a panel that counts as hung when it has not been updated for `lifetime_s`.
    pub fn panel(&self, source: &'static str, device: &str, lifetime_s: f64) -> Panel {
        let view = Arc::new(Mutex::new(View {
            source,
            device: device.into(),
            labels: Vec::new(),
            readings: Vec::new(),
            series: Vec::new(),
            fault: Some(Fault::new(Reason::Starting, "nothing has been read yet")),
            lifetime_s,
            updated_s: clock::now_s(),
        }));
        let mut panels = lock(&self.panels);
        panels.retain(|panel| panel.strong_count() > 0);
        panels.push(Arc::downgrade(&view));
        Panel(view)
    }

    /// Adds to a counter. Labels must come from a small fixed set.
    pub fn add(&self, metric: &'static Metric, labels: &[&str], amount: usize) {
        *lock(&self.values).entry((metric, owned(labels))).or_default() += amount as f64;
    }

    pub fn set(&self, metric: &'static Metric, labels: &[&str], value: f64) {
        lock(&self.values).insert((metric, owned(labels)), value);
    }

    pub fn count_dropped(&self, source: &str, reason: &str, amount: usize) {
        if amount > 0 {
            self.add(&metrics::DROPPED, &[source, reason], amount);
        }
    }

    /// Every panel as it stands at `now_s`. One with a fault has no readings.
    pub fn views(&self, now_s: f64) -> Vec<View> {
        let panels: Vec<_> = lock(&self.panels).iter().filter_map(Weak::upgrade).collect();
        let mut views: Vec<View> = panels.iter().map(|view| lock(view).clone()).collect();
        for view in &mut views {
            let age_s = now_s - view.updated_s;
            if age_s > view.lifetime_s {
                view.fault = Some(Fault::new(Reason::Hung, format!("silent for {age_s:.0} s")));
            }
            if view.fault.is_some() {
                view.readings.clear();
            }
        }
        views.sort_by_key(|view| (view.source, view.device.len(), view.device.clone()));
        views
    }

    /// Everything, in Prometheus's text format.
    pub fn exposition(&self, host: &str, now_s: f64) -> prometheus::Result<String> {
        let mut values = lock(&self.values).clone();
        for view in self.views(now_s) {
            let place = [view.source, &view.device];
            values.insert((&metrics::SOURCE_UP, owned(&place)), f64::from(view.fault.is_none()));
            let missing = |signal: &str, reason: Reason| {
                (&metrics::MISSING, owned(&[place[0], place[1], signal, reason.label()]))
            };
            if let Some(fault) = &view.fault {
                values.insert(missing("all", fault.reason), 1.0);
            }
            for reading in &view.readings {
                let kind = Some(reading.kind.to_owned()).filter(|kind| !kind.is_empty());
                let labels = view.labels.iter().cloned().chain(kind).collect();
                match reading.value {
                    Ok(value) => values.insert((reading.metric, labels), value),
                    Err(reason) => values.insert(missing(&reading.signal(), reason), 1.0),
                };
            }
            for (metric, labels, value) in &view.series {
                values.insert((metric, [&view.labels[..], labels].concat()), *value);
            }
        }
        encode(host, &Vec::from_iter(values))
    }
}

fn owned(labels: &[&str]) -> Vec<String> {
    labels.iter().map(|&label| label.into()).collect()
}

/// A fresh registry for each scrape, so that no series outlives what it describes.
fn encode(host: &str, values: &[((&Metric, Vec<String>), f64)]) -> prometheus::Result<String> {
    let registry = Registry::new();
    for family in values.chunk_by(|a, b| a.0.0.name == b.0.0.name) {
        let Metric { name, labels, help } = *family[0].0.0;
        let options = Opts::new(name, help).namespace(metrics::PREFIX).const_label("host", host);
        if name.ends_with("_total") {
            let counters = CounterVec::new(options, labels)?;
            for ((_, labels), value) in family {
                counters.get_metric_with_label_values(labels)?.inc_by(*value);
            }
            registry.register(Box::new(counters))?;
        } else {
            let gauges = GaugeVec::new(options, labels)?;
            for ((_, labels), value) in family {
                gauges.get_metric_with_label_values(labels)?.set(*value);
            }
            registry.register(Box::new(gauges))?;
        }
    }
    TextEncoder::new().encode_to_string(&registry.gather())
}
