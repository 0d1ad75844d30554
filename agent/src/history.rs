//! The last ten minutes of reports, kept for an analyzer that restarts or was unreachable.

use laggard_telemetry::report::Report;
use laggard_telemetry::wire::{MAX_REPORTS, MAX_UNPACKED_BYTES};
use prost::Message;
use std::collections::VecDeque;

const KEEP_S: f64 = 600.0;
const MAX_BYTES: usize = 16 << 20;
/// What a batch's host and framing leave of the wire's limit.
const MAX_BATCH_BYTES: usize = MAX_UNPACKED_BYTES - (32 << 10);

/// Reports are numbered from 0, and held encoded, which takes a fraction of the memory.
#[derive(Default)]
pub struct History {
    reports: VecDeque<(f64, Box<[u8]>)>,
    first: u64,
    bytes: usize,
}

impl History {
    /// Whether the report is small enough to be sent, and so was kept.
    pub fn push(&mut self, report: &Report) -> bool {
        if report.encoded_len() > MAX_BATCH_BYTES {
            return false;
        }
        self.bytes += report.encoded_len();
        self.reports.push_back((report.end_s, report.encode_to_vec().into()));
        while let Some((_, old)) = self
            .reports
            .pop_front_if(|(end_s, _)| report.end_s - *end_s > KEEP_S || self.bytes > MAX_BYTES)
        {
            self.bytes -= old.len();
            self.first += 1;
        }
        true
    }

    /// The numbers of the reports that are held.
    pub fn held(&self) -> std::ops::Range<u64> {
        self.first..self.first + self.reports.len() as u64
    }

    /// As many reports as fit in a batch, starting with number `from`.
    pub fn batch(&self, from: u64) -> Vec<Report> {
        let mut bytes = 0;
        let reports = self.reports.iter().skip(from.saturating_sub(self.first) as usize);
        reports
            .take(MAX_REPORTS)
            .take_while(|(_, report)| {
                bytes += report.len();
                bytes <= MAX_BATCH_BYTES
            })
            .filter_map(|(_, report)| Report::decode(&**report).ok())
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use laggard_telemetry::report::{Batch, Host, Wave};
    use laggard_telemetry::wire;

    fn report(end_s: f64, samples: usize) -> Report {
        let levels = (0..samples).map(|_| rand::random()).collect();
        let wave = Wave { intervals_ms: vec![1; samples], levels, ..Wave::default() };
        Report { start_s: end_s, end_s, port_wave: Some(wave), ..Report::default() }
    }

    #[test]
    fn ten_minutes_are_kept() {
        let mut history = History::default();
        (0..1000).for_each(|n| assert!(history.push(&report(f64::from(n) * 5.0, 0))));
        assert_eq!(history.held(), 879..1000);
        assert_eq!(history.batch(879).len(), MAX_REPORTS);
        assert_eq!(history.batch(999)[0].end_s, 4995.0);
    }

    #[test]
    fn large_reports_keep_within_memory_and_the_wire_limits() {
        let mut history = History::default();
        assert!(!history.push(&report(0.0, MAX_UNPACKED_BYTES / 2)));
        let large = report(0.0, 200_000);
        (0..50).for_each(|_| assert!(history.push(&large)));
        assert_eq!(history.held(), 9..50);
        let host = Host { name: "a".into(), ..Host::default() };
        let batch = Batch { host, sent_s: 0.0, reports: history.batch(9) };
        assert_eq!(wire::decode(&wire::encode(&batch).unwrap()).unwrap().reports.len(), 2);
    }
}
