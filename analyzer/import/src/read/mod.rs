//! Tells a file's kind from its content, and reads it.

mod dump;
mod lines;
mod table;
mod torn;
mod trace;

pub use dump::Dumps;
pub use trace::Traces;

use crate::error::{Error, Fault, Warnings};
use crate::exporters::{self, Scrapes};
use crate::files::Source;
use crate::names::{Naming, Origin};
use crate::recording::Builder;
use laggard_telemetry::lines::Format;
use std::path::Path;
use table::Layout;

pub const KNOWN_KINDS: &str = "Laggard reads, plain or gzipped and in UTF-8: CSV with the columns \
    host,rank,group,seq,op,start_s,duration_s (timings), host,nic,time_s,tx_bytes,rx_bytes (NIC \
    counters) or host,gpu,time_s,… (GPU samples); NCCL Inspector and CoMMA output; PyTorch profiler \
    traces and Flight Recorder dumps; `nvidia-smi --query-gpu` logs; dcgm-exporter's metrics, as \
    replies of Prometheus or as CSV; and tar or zip archives of these. docs/files.md says how to record each.";

/// What a reader works with.
pub struct File<'a> {
    pub path: &'a Path,
    /// Set for the kinds that have a [`Kind::naming`].
    pub origin: Origin,
    pub builder: &'a mut Builder,
    pub scrapes: &'a mut Scrapes,
    pub warnings: &'a mut Warnings,
}

impl File<'_> {
    fn warn(&mut self, line: u64, text: impl ToString) {
        self.warnings.add(Error::new(self.path, Fault::at(line, text)));
    }

    fn skip_half_written(&mut self, line: u64) {
        self.warn(line, "skipped the last line, which is half-written");
    }
}

pub enum Kind {
    Table(Layout),
    Lines(Format),
    /// What Prometheus's API answers to a query.
    Reply,
    Whole(WholeFormat),
}

/// The kinds of which one file is all that one rank has to say, and is read by itself.
#[derive(Clone, Copy)]
pub enum WholeFormat {
    Trace,
    Dump,
}

pub enum Whole {
    Trace(trace::Trace),
    Dump(dump::Dump),
}

impl WholeFormat {
    /// The inner error says why a sound file gives nothing.
    pub fn read(self, source: Source, path: &Path) -> Result<Result<Whole, String>, Fault> {
        // Other files keep the other cores busy, so a thread that reads ahead would gain nothing.
        let reader = source.into_reader();
        Ok(match self {
            WholeFormat::Trace => trace::Trace::read(reader, path)?.map(Whole::Trace),
            WholeFormat::Dump => Ok(Whole::Dump(dump::Dump::read(reader, path)?)),
        })
    }
}

/// Why a file is of no [`Kind`].
pub enum Unusable {
    Empty,
    /// It is nearly of one. The text says what is missing.
    Lacks(String),
    Foreign,
}

impl Kind {
    pub fn of(head: &[u8]) -> Result<Kind, Unusable> {
        if head.trim_ascii().is_empty() {
            return Err(Unusable::Empty);
        }
        let lines =
            || head.split(|&byte| byte == b'\n').filter(|line| !line.trim_ascii().is_empty());
        let is_json =
            |line: &[u8]| line.trim_ascii().starts_with(b"{") && line.trim_ascii().ends_with(b"}");
        // The first and the last line may be cut. Any other text shows a log or a manual that quotes.
        let quotes = lines().filter(|line| !is_json(line)).count() > 2 + lines().count() / 4;
        if let Some(format) = lines().find_map(Format::of).filter(|_| !quotes) {
            return Ok(Kind::Lines(format));
        }
        let text = String::from_utf8_lossy(head);
        let trace_keys = ["\"traceEvents\"", "\"distributedInfo\"", "\"deviceProperties\""];
        let has = |keys: &[&str]| keys.iter().any(|key| text.contains(key));
        let is_object = text.trim_start().starts_with('{');
        if is_object && has(&trace_keys) {
            return Ok(Kind::Whole(WholeFormat::Trace));
        }
        let dump_keys = ["pg_config", "pg_status", "profiling_name"];
        if (is_object || dump::is_pickle(head)) && has(&dump_keys) {
            return Ok(Kind::Whole(WholeFormat::Dump));
        }
        if is_object && has(&["\"resultType\"", "\"errorType\"", "\"__name__\""]) {
            return Ok(Kind::Reply);
        }
        let or_relative = |unusable| relative(&text).map_or(unusable, Unusable::Lacks);
        Layout::find(head).map(Kind::Table).map_err(or_relative)
    }

    /// What the file's path must tell, where its content does not.
    pub fn naming(&self) -> Option<Naming> {
        match self {
            Kind::Table(layout) if layout.is_named_by_path() => Some(Naming::Host),
            Kind::Lines(Format::Comma) => Some(Naming::Process),
            _ => None,
        }
    }

    /// Why a file of this kind may give nothing.
    pub fn why_empty(&self) -> &'static str {
        match self {
            Kind::Table(layout) if layout.holds_metrics() => exporters::NO_METRICS,
            Kind::Reply => exporters::NO_METRICS,
            Kind::Table(_) | Kind::Lines(Format::Timings) | Kind::Whole(_) => {
                "the table has no rows"
            }
            Kind::Lines(Format::Inspector) => {
                "Inspector timed no kernel here; it needs NCCL 2.28 or later, and skips messages \
                 under NCCL_INSPECTOR_DUMP_MIN_SIZE_BYTES"
            }
            Kind::Lines(Format::Comma) => {
                "CoMMA timed no transfer here; it sees only calls that cross the network, so use \
                 Laggard's NCCL plugin or NCCL Inspector for a job on one host"
            }
        }
    }
}

/// What to record instead, for files that people may expect to work.
fn relative(text: &str) -> Option<String> {
    let first_line = text.lines().find(|line| !line.trim().is_empty())?.to_ascii_lowercase();
    let words: Vec<_> = first_line.split([' ', ',', '#']).collect();
    let smi = |what: &str| format!("{what}; record `{}`", table::SMI_COMMAND);
    let stamped = first_line.split(", ").any(|cell| table::local_time_s(cell.as_bytes()).is_some());
    let dmon_columns = ["pwr", "sm", "fb", "pclk", "rxpci"];
    if first_line.starts_with('#')
        && words.contains(&"gpu")
        && dmon_columns.iter().any(|column| words.contains(column))
    {
        Some(smi("this is `nvidia-smi dmon` output, which is not read"))
    } else if stamped && first_line.contains(", ") && first_line.contains('/') {
        Some(smi("this looks like an nvidia-smi log without its header, so leave out `noheader`"))
    } else if text.contains("=NVSMI LOG=") || text.contains("| NVIDIA-SMI ") {
        Some(smi("this is one nvidia-smi report, not a log over time"))
    } else if text.contains("nccl_collective_exec_time_microseconds{") {
        Some("Inspector's Prometheus output has only means; unset NCCL_INSPECTOR_PROM_DUMP".into())
    } else if text.contains("# TYPE DCGM_FI_") {
        Some("this is one scrape of dcgm-exporter; use --prometheus, or export a range".into())
    } else {
        None
    }
}

/// Reads a file to its end, and gives the number of rows or calls that it held.
pub fn rows(kind: &Kind, source: Source, file: &mut File) -> Result<u64, Fault> {
    let reader = source.read_ahead()?;
    match kind {
        Kind::Table(layout) => table::read(layout, reader, file),
        Kind::Lines(_) => lines::read(reader, file),
        Kind::Reply => Ok(file.scrapes.read_reply(reader).map_err(|error| error.to_string())?),
        Kind::Whole(_) => Ok(0),
    }
}
