//! Every sample of a recording, by host and in order of time.

mod builder;
mod clocks;
mod cursor;
mod idling;
mod lifetimes;
mod runs;
mod series;

pub use builder::{Builder, GpuName, UNNAMED_JOB, gpu_number};
pub use cursor::{Cursor, Event, Sample};
pub use series::{GpuRow, Job, Stream};

use crate::supplement::Supplement;
use laggard_telemetry::sample::{GpuHealth, GpuIdentity, JobRef, PortSample, Process};
use series::{CallRow, Timed};
use std::sync::Arc;

/// [`Recording::samples`] sorts this much time at once.
const SLICE_S: f64 = 5.0;

/// What some files hold, with the hosts' clocks aligned.
pub struct Recording {
    names: Vec<Arc<str>>,
    hosts: Vec<Host>,
    streams: Vec<Stream>,
    warnings: Vec<String>,
    pub(crate) supplement: Supplement,
}

/// One host's samples. Every list is in order of time, and no list of rows is empty.
#[derive(Default)]
struct Host {
    processes: Vec<Calls>,
    /// Of the groups in which they make calls, where the files give names.
    group_names: Vec<String>,
    ports: Vec<Port>,
    gpus: Vec<Gpu>,
    /// Which job the host's counters belong to, from when on.
    jobs: Vec<(f64, JobRef)>,
    /// When its counters stop belonging to a job that has finished.
    releases: Vec<(f64,)>,
    /// When processes end, with their places in `processes`.
    endings: Vec<(f64, usize)>,
    /// Until when its agent would have reported, if that is after its last sample.
    waits_until_s: Option<f64>,
    /// The time of its job's last call, if the files end there with processes inside a call.
    cut_off_s: Option<f64>,
    /// Its GPUs' samples are from Prometheus, which stamps all hosts' by one clock.
    is_scraped: bool,
}

struct Calls {
    process: Process,
    rows: Vec<CallRow>,
}

struct Port {
    name: String,
    rows: Vec<PortSample>,
}

struct Gpu {
    index: u32,
    /// Whose it is, from when on.
    identities: Vec<(f64, GpuIdentity)>,
    /// Its times are in an unknown time zone.
    local_time: bool,
    rows: Vec<GpuRow>,
    /// Its counts of errors. This list may be empty.
    errors: Vec<GpuHealth>,
}

/// The earliest and the latest of some times.
#[derive(Clone, Copy, Debug)]
struct Span {
    from_s: f64,
    to_s: f64,
}

impl Span {
    fn of(rows: &[impl Timed]) -> Option<Span> {
        Some(Span { from_s: rows.first()?.time_s(), to_s: rows.last()?.time_s() })
    }

    fn over(spans: impl IntoIterator<Item = Option<Span>>) -> Option<Span> {
        let join =
            |a: Span, b: Span| Span { from_s: a.from_s.min(b.from_s), to_s: a.to_s.max(b.to_s) };
        spans.into_iter().flatten().reduce(join)
    }
}

impl Host {
    fn call_span(&self) -> Option<Span> {
        Span::over(self.processes.iter().map(|calls| Span::of(&calls.rows)))
    }

    fn counter_span(&self) -> Option<Span> {
        let ports = self.ports.iter().map(|port| Span::of(&port.rows));
        Span::over(ports.chain(self.gpus.iter().map(|gpu| Span::of(&gpu.rows))))
    }

    fn span(&self) -> Option<Span> {
        Span::over([self.call_span(), self.counter_span()])
    }
}

impl Recording {
    /// The hosts' names, sorted. [`Event::host`] is a place in this list.
    pub fn hosts(&self) -> &[Arc<str>] {
        &self.names
    }

    /// Whether a host's name was made from a file's name or a rank, so that it may be no machine's.
    pub fn is_guessed(&self, host: &str) -> bool {
        self.supplement.guessed_hosts.contains(host)
    }

    /// What was skipped or corrected, free of control characters.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Every sample, in the order in which live agents would have come to know of them.
    pub fn samples(&self) -> impl Iterator<Item = Event<'_>> {
        let mut cursors = self.cursors();
        let slices = std::iter::from_fn(move || {
            let until_s = cursors.iter().filter_map(Cursor::next_s).reduce(f64::min)? + SLICE_S;
            let mut events = Vec::new();
            for (host, cursor) in cursors.iter_mut().enumerate() {
                cursor.play(until_s, |time_s, sample| events.push(Event { time_s, host, sample }));
            }
            events.sort_by(|a, b| a.time_s.total_cmp(&b.time_s));
            Some(events)
        });
        slices.flatten()
    }

    pub(crate) fn cursors(&self) -> Vec<Cursor<'_>> {
        self.hosts.iter().map(|host| Cursor::new(host, &self.streams)).collect()
    }
}
