//! Counters in files, which can fail, stick at their maximum or be reset by another tool.

use crate::board::Reading;
use crate::metrics::Metric;
use crate::reason::Reason;
use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

/// A counter that refuses a read is left alone for this long, and then for longer each time. The
/// restricted adapters of DGX B200 and GB200 refuse for ever, with a line in the kernel's log.
const FIRST_REST_S: f64 = 10.0;
const REST_GROWTH: f64 = 10.0;
const LONGEST_REST_S: f64 = 6.0 * 3600.0;

/// A file in a pod may be anything, so opening it must not wait.
fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)
}

/// The start of a file, which is all that any of a port's has.
fn text(file: &File) -> io::Result<String> {
    let mut bytes = [0; 32];
    let length = file.read_at(&mut bytes, 0)?;
    Ok(String::from_utf8_lossy(&bytes[..length]).trim().into())
}

pub fn attribute(port: &Path, name: &str) -> io::Result<String> {
    text(&open(&port.join(name))?)
}

#[derive(Clone, Copy)]
pub struct Spec {
    pub folder: &'static str,
    pub name: &'static str,
    /// The width at whose maximum it stops counting.
    pub bits: u32,
    pub scale: u64,
}

pub struct Counter {
    spec: Spec,
    path: PathBuf,
    file: Option<File>,
    rest: Option<Rest>,
}

#[derive(Clone, Copy)]
struct Rest {
    why: Reason,
    length_s: f64,
    until_s: f64,
}

impl Counter {
    pub fn new(port: &Path, spec: Spec) -> Self {
        Counter { spec, path: port.join(spec.folder).join(spec.name), file: None, rest: None }
    }

    /// Reads it, and keeps the file open for as long as that works.
    pub fn read_often(&mut self, now_s: f64) -> Result<u64, Reason> {
        if let Some(rest) = self.rest.filter(|rest| now_s < rest.until_s) {
            return Err(rest.why);
        }
        let file = self.file.take().map_or_else(|| open(&self.path), Ok)?;
        let text = text(&file).map_err(|error| self.refused(error, now_s))?;
        self.rest = None;
        let count = match text.parse::<u64>() {
            Ok(count) if count == u64::MAX >> (64 - self.spec.bits) => Err(Reason::Saturated),
            Ok(count) if count < 1 << 60 => Ok(count * self.spec.scale),
            _ if text.starts_with("N/A") => Err(Reason::Unsupported),
            _ => Err(Reason::Implausible),
        }?;
        self.file = Some(file);
        Ok(count)
    }

    fn read(&mut self, now_s: f64) -> Result<u64, Reason> {
        let count = self.read_often(now_s);
        self.file = None;
        count
    }

    fn refused(&mut self, error: io::Error, now_s: f64) -> Reason {
        let is_restricted = error.kind() == io::ErrorKind::InvalidInput;
        let why = if is_restricted { Reason::Unsupported } else { error.into() };
        let length_s = self.rest.map_or(FIRST_REST_S, |rest| rest.length_s * REST_GROWTH);
        let length_s = length_s.min(LONGEST_REST_S);
        self.rest = Some(Rest { why, length_s, until_s: now_s + length_s });
        why
    }
}

/// The total rise of several counters, so that one which drops out or is reset makes no jump.
pub struct Sum {
    counters: Vec<(Counter, Option<u64>)>,
    total: u64,
}

impl Sum {
    pub fn new(port: &Path, specs: &[Spec]) -> Self {
        let counters = specs.iter().map(|&spec| (Counter::new(port, spec), None));
        Sum { counters: counters.filter(|(counter, _)| counter.path.exists()).collect(), total: 0 }
    }

    /// Adds each counter to `readings`, and gives the total if it says anything.
    pub fn read(
        &mut self,
        metric: &'static Metric,
        readings: &mut Vec<Reading>,
        now_s: f64,
    ) -> Option<u64> {
        let before = self.total;
        let (mut any, mut saturated) = (false, false);
        for (counter, last) in &mut self.counters {
            let count = counter.read(now_s);
            if let Some((count, last)) = count.ok().zip(*last) {
                self.total = self.total.saturating_add(count.saturating_sub(last));
            }
            *last = count.ok();
            any |= count.is_ok();
            saturated |= count == Err(Reason::Saturated);
            readings.push(Reading::new(metric, counter.spec.name, count.map(|n| n as f64)));
        }
        // A stuck counter may be hiding errors, so "none" would be untrue.
        (any && (!saturated || self.total > before)).then_some(self.total)
    }
}
