//! The published rules. Each gives every host a score, and flags those that hold a high one.

use super::readings::{Host, METRICS, Readings, SAMPLES, Worker, median};
use std::collections::BTreeMap;

pub const HOLDS: usize = 3;

pub struct Rule {
    pub name: &'static str,
    pub score: fn(&Readings) -> Vec<f32>,
    pub threshold: f32,
    /// For how long the score must be held: as published, then two others to tune over.
    pub holds_s: [f64; HOLDS],
}

impl Rule {
    pub fn setting(&self, hold: usize, threshold: f32) -> String {
        format!("{threshold:.3} for {} s", self.holds_s[hold])
    }
}

const AT_ONCE: [f64; HOLDS] = [0.0, 60.0, 240.0];

pub const RULES: [Rule; 7] = [
    Rule { name: "nvrx", score: nvrx, threshold: 0.25, holds_s: AT_ONCE },
    Rule {
        name: "aegis_tier_1",
        score: aegis_tier_1,
        threshold: 2.0,
        holds_s: [600.0, 60.0, 240.0],
    },
    Rule { name: "aegis_tier_2", score: aegis_tier_2, threshold: 0.2, holds_s: AT_ONCE },
    Rule { name: "mad", score: mad, threshold: 2.0, holds_s: AT_ONCE },
    Rule { name: "minder", score: minder, threshold: 1e-6, holds_s: [240.0, 0.0, 60.0] },
    Rule { name: "gpud", score: gpud, threshold: 6.0, holds_s: AT_ONCE },
    Rule { name: "role_median", score: role_median, threshold: 1.1, holds_s: AT_ONCE },
];

/// Each host's highest score among its workers.
fn by_worker(readings: &Readings, score: impl Fn(&Worker) -> f32) -> Vec<f32> {
    let mut scores = vec![0.0_f32; readings.hosts.len()];
    readings.workers().for_each(|(host, worker)| scores[host] = scores[host].max(score(worker)));
    scores
}

/// What `centre` makes of the means of each role's workers.
fn by_role(readings: &Readings, centre: fn(&mut [f32]) -> f32) -> BTreeMap<usize, f32> {
    let mut roles: BTreeMap<usize, Vec<f32>> = BTreeMap::new();
    readings
        .workers()
        .for_each(|(_, worker)| roles.entry(worker.role).or_default().push(worker.mean));
    roles.into_iter().map(|(role, mut means)| (role, centre(&mut means))).collect()
}

fn mean(values: &mut [f32]) -> f32 {
    values.iter().sum::<f32>() / values.len() as f32
}

/// How many standard deviations each value lies above the mean.
fn standard_scores(mut values: Vec<f32>) -> Vec<f32> {
    let centre = mean(&mut values);
    let spread = mean(&mut values.iter().map(|x| (x - centre).powi(2)).collect::<Vec<_>>()).sqrt();
    let varies = spread > 1e-4 * centre.abs();
    values.iter().map(|x| if varies { (x - centre) / spread } else { 0.0 }).collect()
}

/// 1 less the section score, which is the fastest rank's median time over this rank's.
fn nvrx(readings: &Readings) -> Vec<f32> {
    let fastest = readings.workers().map(|(_, worker)| worker.median).fold(f32::INFINITY, f32::min);
    by_worker(readings, |worker| 1.0 - fastest / worker.median)
}

/// The highest standard score among a host's metrics.
fn aegis_tier_1(readings: &Readings) -> Vec<f32> {
    let mut scores = vec![0.0_f32; readings.hosts.len()];
    for metric in 0..METRICS {
        let level = |host: &Host| {
            host.metrics.iter().map(|m| m[metric]).sum::<f32>() / host.metrics.len().max(1) as f32
        };
        let standard = standard_scores(readings.hosts.iter().map(level).collect());
        scores.iter_mut().zip(standard).for_each(|(score, z)| *score = score.max(z));
    }
    scores
}

/// 1 less a rank's time in collectives over its group's mean.
fn aegis_tier_2(readings: &Readings) -> Vec<f32> {
    let means = by_role(readings, mean);
    by_worker(readings, |worker| 1.0 - (1.0 - worker.mean) / (1.0 - means[&worker.role]))
}

/// A host's distance above the median, in scaled median absolute deviations. It needs five hosts.
fn mad(readings: &Readings) -> Vec<f32> {
    let levels = by_worker(readings, |worker| worker.mean);
    let centre = median(&mut levels.clone());
    let spread =
        1.4826 * median(&mut levels.iter().map(|x| (x - centre).abs()).collect::<Vec<_>>());
    let usable = levels.len() >= 5 && spread > 0.0;
    levels.iter().map(|x| if usable { (x - centre) / spread } else { 0.0 }).collect()
}

/// In each metric, the host whose window lies furthest from the others' gets the standard score of
/// that distance. A mean of two samples stands in for the paper's learned denoiser.
fn minder(readings: &Readings) -> Vec<f32> {
    let mut scores = vec![0.0_f32; readings.hosts.len()];
    if readings.hosts.iter().any(|host| host.metrics.len() < SAMPLES) {
        return scores;
    }
    for metric in 0..METRICS {
        let window = |host: &Host| -> [f32; SAMPLES / 2] {
            std::array::from_fn(|i| host.metrics[2 * i][metric] + host.metrics[2 * i + 1][metric])
        };
        let windows: Vec<_> = readings.hosts.iter().map(window).collect();
        let others = || windows.iter().step_by(windows.len().div_ceil(16));
        let distance = |a: &[f32; SAMPLES / 2], b: &[f32; SAMPLES / 2]| {
            a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt()
        };
        let sums = windows.iter().map(|own| others().map(|other| distance(own, other)).sum());
        let standard = standard_scores(sums.collect());
        if let Some((host, &top)) = standard.iter().enumerate().max_by(|a, b| a.1.total_cmp(b.1)) {
            scores[host] = scores[host].max(top);
        }
    }
    scores
}

/// In how many of the last ten minutes a host was throttled.
fn gpud(readings: &Readings) -> Vec<f32> {
    readings.hosts.iter().map(|host| host.throttled_minutes.len() as f32).collect()
}

/// A rank's own time over the median of its role.
fn role_median(readings: &Readings) -> Vec<f32> {
    let medians = by_role(readings, median);
    by_worker(readings, |worker| worker.mean / medians[&worker.role])
}

#[cfg(test)]
mod tests {
    use super::super::super::trial::{AGENT_MODES, Plan, Trial};
    use super::*;
    use laggard_simulator::{Fault, FaultKind, Spec};

    #[test]
    fn every_rule_as_published_names_a_blatant_fault() {
        let faults = vec![Fault::new(5, FaultKind::Thermal, 0.5, 60.0)];
        let spec = Spec { gpus_per_host: 1, faults, ..Spec::new("1", "host", 12) };
        let trial = Trial::run(spec, Plan { rivals: true, ..Plan::laggard_alone(800.0) });
        for outcome in &trial.outcomes[..AGENT_MODES] {
            for (rule, peaks) in RULES.iter().zip(outcome.rivals.iter().step_by(HOLDS)) {
                assert!(peaks.said(rule.threshold).named_s[0].is_some(), "{}", rule.name);
            }
        }
    }
}
