//! Logs as JSON lines on standard error, with the keys that Cloud Logging lifts into an entry.
//!
//! Lines pass through a bounded queue, so a reader that stalls cannot stall detection.

use crate::clock;
use serde_json::{Map, Value};
use std::io::Write;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::Duration;
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

const MAX_WAITING_LINES: usize = 16_384;

enum Output {
    Line(String),
    Flush(SyncSender<()>),
}

static QUEUE: OnceLock<SyncSender<Output>> = OnceLock::new();
static DROPPED: AtomicU64 = AtomicU64::new(0);

/// Sends Laggard's events from `level` up, and its libraries' warnings, to standard error.
pub fn start(level: Level) {
    let (sender, receiver) = sync_channel(MAX_WAITING_LINES);
    std::thread::spawn(move || {
        for output in receiver {
            let done = match output {
                Output::Line(line) => std::io::stderr().write_all(line.as_bytes()).is_ok(),
                Output::Flush(flushed) => flushed.send(()).is_ok(),
            };
            DROPPED.fetch_add(u64::from(!done), Ordering::Relaxed);
        }
    });
    QUEUE.get_or_init(|| sender);
    let filter = Targets::new().with_default(Level::WARN).with_target("laggard", level);
    tracing_subscriber::registry().with(JsonLines).with(filter).init();
    std::panic::set_hook(Box::new(|panic| tracing::error!("a bug in Laggard: {panic}")));
}

/// Gives waiting lines a second to be written.
pub fn flush() {
    let (flushed, wait) = sync_channel(1);
    if QUEUE.get().is_some_and(|queue| queue.try_send(Output::Flush(flushed)).is_ok()) {
        let _ = wait.recv_timeout(Duration::from_secs(1));
    }
}

/// How many lines could not be written.
pub fn dropped() -> u64 {
    DROPPED.load(Ordering::Relaxed)
}

struct JsonLines;

impl<S: Subscriber> Layer<S> for JsonLines {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let severity = match *event.metadata().level() {
            Level::ERROR => "ERROR",
            Level::WARN => "WARNING",
            Level::INFO => "INFO",
            _ => "DEBUG",
        };
        let mut line = Line(Map::new());
        line.0.insert("time".into(), clock::format(clock::time_of_day_s()).into());
        line.0.insert("severity".into(), severity.into());
        event.record(&mut line);
        line.0.insert("logging.googleapis.com/severity".into(), line.0["severity"].clone());
        let text = format!("{}\n", Value::Object(line.0));
        if QUEUE.get().is_none_or(|queue| queue.try_send(Output::Line(text)).is_err()) {
            DROPPED.fetch_add(1, Ordering::Relaxed);
        }
    }
}

struct Line(Map<String, Value>);

impl Line {
    fn set(&mut self, field: &Field, value: impl Into<Value>) {
        self.0.insert(field.name().into(), value.into());
    }
}

impl Visit for Line {
    /// Fields cannot nest, so one named `entry` holds a JSON object whose keys join the line's.
    fn record_str(&mut self, field: &Field, value: &str) {
        match (field.name() == "entry").then(|| serde_json::from_str(value)) {
            Some(Ok(Value::Object(entry))) => self.0.extend(entry),
            _ => self.set(field, value),
        }
    }

    fn record_debug(&mut self, field: &Field, value: &dyn std::fmt::Debug) {
        self.set(field, format!("{value:?}"));
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.set(field, value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.set(field, value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.set(field, value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.set(field, value);
    }
}
