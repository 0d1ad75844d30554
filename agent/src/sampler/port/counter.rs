//! Counters in files, which can fail, stick at their maximum or be reset by another tool.

use crate::board::Reading;
use crate::metrics::Metric;
use crate::reason::Reason;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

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
}

impl Counter {
    pub fn new(port: &Path, spec: Spec) -> Self {
        Counter { spec, path: port.join(spec.folder).join(spec.name), file: None }
    }

    /// Reads it, and keeps the file open for as long as that works.
    pub fn read_often(&mut self) -> Result<u64, Reason> {
        let file = self.file.take().map_or_else(|| File::open(&self.path), Ok)?;
        let count = self.parse(&file)?;
        self.file = Some(file);
        Ok(count)
    }

    fn parse(&self, file: &File) -> Result<u64, Reason> {
        let mut bytes = [0; 32];
        let length = file.read_at(&mut bytes, 0)?;
        let text = String::from_utf8_lossy(&bytes[..length]);
        match text.trim().parse::<u64>() {
            Ok(count) if count == u64::MAX >> (64 - self.spec.bits) => Err(Reason::Saturated),
            Ok(count) if count < 1 << 60 => Ok(count * self.spec.scale),
            _ if text.starts_with("N/A") => Err(Reason::Unsupported),
            _ => Err(Reason::Implausible),
        }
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
    pub fn read(&mut self, metric: &'static Metric, readings: &mut Vec<Reading>) -> Option<u64> {
        let before = self.total;
        let (mut any, mut saturated) = (false, false);
        for (counter, last) in &mut self.counters {
            let file = File::open(&counter.path).map_err(Reason::from);
            let count = file.and_then(|file| counter.parse(&file));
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
