//! Tells a file's kind from its content, and reads it.

mod lines;
mod table;
mod trace;

pub use trace::Traces;

use crate::error::{Error, Fault, Warnings};
use crate::files::Source;
use crate::names::{Naming, Origin};
use crate::recording::Builder;
use laggard_telemetry::lines::Format;
use std::path::Path;
use table::Layout;

pub const KNOWN_KINDS: &str = "Laggard reads, plain or gzipped and in UTF-8: CSV with the columns \
    host,rank,group,seq,op,start_s,duration_s (timings), host,nic,time_s,tx_bytes,rx_bytes (NIC \
    counters) or host,gpu,time_s,… (GPU samples); NCCL Inspector and CoMMA output; PyTorch profiler \
    traces; and `nvidia-smi --query-gpu` logs. docs/files.md says how to record each.";

/// What a reader works with.
pub struct File<'a> {
    pub path: &'a Path,
    /// Set for the kinds that have a [`Kind::naming`].
    pub origin: Origin,
    pub builder: &'a mut Builder,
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
    Trace,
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
        if text.trim_start().starts_with('{') && trace_keys.iter().any(|key| text.contains(key)) {
            return Ok(Kind::Trace);
        }
        let or_relative = |unusable| relative(&text).map_or(unusable, Unusable::Lacks);
        Layout::find(head).map(Kind::Table).map_err(or_relative)
    }

    /// What the file's path must tell, where its content does not.
    pub fn naming(&self) -> Option<Naming> {
        match self {
            Kind::Table(layout) if layout.lacks_host() => Some(Naming::Host),
            Kind::Lines(Format::Comma) => Some(Naming::Process),
            _ => None,
        }
    }

    /// Why a file of this kind may give nothing.
    pub fn why_empty(&self) -> &'static str {
        match self {
            Kind::Table(_) | Kind::Lines(Format::Timings) => "the table has no rows",
            Kind::Lines(Format::Inspector) => {
                "Inspector timed no kernel here; it needs NCCL 2.28 or later, and skips messages \
                 under NCCL_INSPECTOR_DUMP_MIN_SIZE_BYTES"
            }
            Kind::Lines(Format::Comma) => {
                "CoMMA timed no transfer here; it sees only calls that cross the network, so use \
                 Laggard's NCCL plugin or NCCL Inspector for a job on one host"
            }
            Kind::Trace => {
                "the trace has no NCCL kernel and no gloo call; profile steps of a distributed job, \
                 with activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]"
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
    } else if text.contains("collective_seq_id") && text.contains("profiling_name") {
        Some("this is a Flight Recorder dump, which is not read; record a profiler trace".into())
    } else {
        None
    }
}

/// Reads a file to its end, and gives the number of rows or calls that it held.
pub fn read(
    kind: &Kind,
    source: Source,
    file: &mut File,
    traces: &mut Traces,
) -> Result<u64, Fault> {
    let reader = source.read_ahead()?;
    match kind {
        Kind::Table(layout) => table::read(layout, reader, file),
        Kind::Lines(_) => lines::read(reader, file),
        Kind::Trace => traces.read(reader, file.path),
    }
}
