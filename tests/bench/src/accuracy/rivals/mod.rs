//! Runs the published rules on the reports that Laggard gets.

mod readings;
mod rules;

use super::score::Said;
use super::trial::INTERVAL_S;
use laggard_telemetry::report::Report;
use readings::Readings;
pub use rules::{HOLDS, RULES};
use std::collections::VecDeque;

/// How high one rule, with one holding time, scored each host. Any threshold can be tried on it.
#[derive(Clone)]
pub struct Peaks {
    /// Each host's highest score while nothing was wrong with it.
    pub healthy: Vec<f32>,
    /// For each faulty host, each new highest score since its onset, with the time.
    records: Vec<Vec<(f64, f32)>>,
}

impl Peaks {
    pub fn said(&self, threshold: f32) -> Said {
        let first = |records: &Vec<(f64, f32)>| Some(records.iter().find(|r| r.1 >= threshold)?.0);
        Said {
            wrong: self.healthy.iter().filter(|&&score| score >= threshold).count(),
            named_s: self.records.iter().map(first).collect(),
        }
    }

    pub fn faulty_tops(&self) -> Vec<f32> {
        self.records.iter().filter_map(|records| Some(records.last()?.1)).collect()
    }
}

/// Every rule over one job.
pub struct Watch {
    readings: Readings,
    onsets: Vec<(usize, f64)>,
    /// Each rule's latest scores, newest first.
    scores: Vec<VecDeque<Vec<f32>>>,
    /// For each rule, each holding time.
    peaks: Vec<Peaks>,
}

impl Watch {
    /// `roles` has the true role of each rank. Without them, the ends of a pipeline are told apart.
    pub fn new(hosts: usize, onsets: &[(usize, f64)], roles: Vec<usize>) -> Self {
        let peaks = Peaks { healthy: vec![0.0; hosts], records: vec![Vec::new(); onsets.len()] };
        Watch {
            readings: Readings::new(hosts, roles),
            onsets: onsets.to_vec(),
            scores: vec![VecDeque::new(); RULES.len()],
            peaks: vec![peaks; RULES.len() * HOLDS],
        }
    }

    pub fn take(&mut self, host: usize, report: &Report, now_s: f64) {
        self.readings.take(host, report, now_s);
    }

    pub fn evaluate(&mut self, now_s: f64) {
        self.readings.settle(now_s);
        for ((rule, past), peaks) in
            RULES.iter().zip(&mut self.scores).zip(self.peaks.chunks_mut(HOLDS))
        {
            let looks = |hold_s: f64| (hold_s / INTERVAL_S) as usize + 1;
            past.push_front((rule.score)(&self.readings));
            past.truncate(rule.holds_s.into_iter().map(looks).max().unwrap_or(1));
            for (hold_s, peaks) in rule.holds_s.into_iter().zip(peaks) {
                if past.len() < looks(hold_s) {
                    continue;
                }
                let mut held = past[0].clone();
                for scores in past.range(1..looks(hold_s)) {
                    held.iter_mut().zip(scores).for_each(|(held, &score)| *held = held.min(score));
                }
                for (&(host, onset_s), records) in self.onsets.iter().zip(&mut peaks.records) {
                    if now_s > onset_s {
                        let score = std::mem::take(&mut held[host]);
                        if score > records.last().map_or(0.0, |record| record.1) {
                            records.push((now_s, score));
                        }
                    }
                }
                peaks
                    .healthy
                    .iter_mut()
                    .zip(held)
                    .for_each(|(peak, score)| *peak = peak.max(score));
            }
        }
    }

    pub fn finish(self) -> Vec<Peaks> {
        self.peaks
    }
}
