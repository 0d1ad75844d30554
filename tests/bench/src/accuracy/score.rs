//! Counts right and wrong accusations, in the same way for every detector.

use super::fault_free::FaultFree;
use super::rivals::{HOLDS, RULES};
use super::trial::{Faulty, Named, Trial};
use serde::Serialize;

/// Naming a faulty host is wrong if its fault costs the job less than this.
pub const LEAST_COST: f64 = 0.01;
/// Recall counts the faults that cost the job this much.
const MUST_FIND: f64 = 0.05;
/// A cost is right if it is this close to the truth: 3 points.
const COST_TOLERANCE: f64 = 0.03;
/// The delay is taken over jobs with steps no longer than this.
const SHORT_STEP_S: f64 = 3.0;

impl Faulty {
    pub fn must_be_found(&self) -> bool {
        self.is_costly() && !self.is_standing_storm
    }

    pub fn is_costly(&self) -> bool {
        self.slowdown >= MUST_FIND
    }
}

impl Named {
    /// A cost that is not given is as wrong as can be.
    fn cost_error(&self) -> f64 {
        self.slowdown.map_or(f64::INFINITY, |cost| (cost - self.true_slowdown).abs())
    }

    pub fn has_right_cost(&self) -> bool {
        self.cost_error() <= COST_TOLERANCE
    }
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Score {
    pub precision: Option<f64>,
    pub recall: Option<f64>,
    pub f1: f64,
    /// The hosts that precision and recall are shares of.
    pub hosts_named: usize,
    pub hosts_due: usize,
    pub median_delay_s: Option<f64>,
    /// Hosts that were accused in fault-free jobs, and how long those ran.
    pub false_accusations: usize,
    pub host_days: f64,
    /// The most false accusations in 1,000 host-days that this leaves plausible, at 95%.
    pub false_accusations_bound: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub median_slowdown_error: Option<f64>,
    /// The share of faulty hosts, of those named, whose `job_slowdown` is within 3 points.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub costs_within_3_points: Option<f64>,
    /// A tuned rule's setting.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub setting: Option<String>,
}

/// What one detector said of one job.
pub struct Said {
    /// Hosts that it accused while nothing was wrong with them.
    pub wrong: usize,
    /// When it first named each faulty host after the onset.
    pub named_s: Vec<Option<f64>>,
}

pub fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().filter(|value| value.is_finite())
}

pub fn share(part: usize, all: usize) -> Option<f64> {
    (all > 0).then(|| part as f64 / all as f64)
}

/// The upper end of a one-sided 95% interval for a Poisson mean.
fn poisson_bound(count: usize) -> Option<f64> {
    use statrs::distribution::{ContinuousCDF, Gamma};
    Some(Gamma::new(count as f64 + 1.0, 1.0).ok()?.inverse_cdf(0.95))
}

pub fn score<'a>(
    trials: impl IntoIterator<Item = &'a Trial>,
    said: impl Fn(&Trial) -> Said,
) -> Score {
    let (mut right, mut wrong, mut found, mut due) = (0, 0, 0, 0);
    let (mut delays, mut score) = (Vec::new(), Score::default());
    for trial in trials {
        let said = said(trial);
        wrong += said.wrong;
        if trial.faulty.is_empty() {
            score.false_accusations += said.wrong;
            score.host_days += trial.host_days();
        }
        for (faulty, named_s) in trial.faulty.iter().zip(said.named_s) {
            *(if faulty.costs { &mut right } else { &mut wrong }) += usize::from(named_s.is_some());
            if faulty.must_be_found() {
                due += 1;
                found += usize::from(named_s.is_some());
                let delay_s = named_s.map(|named_s| named_s - faulty.onset_s);
                delays.extend(delay_s.filter(|_| trial.spec.step_s <= SHORT_STEP_S));
            }
        }
    }
    let (precision, recall) = (share(right, right + wrong), share(found, due));
    let f1 = precision.zip(recall).filter(|(p, r)| p + r > 0.0).map(|(p, r)| 2.0 * p * r / (p + r));
    Score {
        precision,
        recall,
        f1: f1.unwrap_or(0.0),
        hosts_named: right + wrong,
        hosts_due: due,
        median_delay_s: median(delays.into_iter()),
        ..score
    }
}

pub fn laggard_said(trial: &Trial, mode: usize) -> Said {
    let named = &trial.outcomes[mode].named;
    let after_onset = |faulty: &Faulty| {
        named.get(&faulty.host).map(|named| named.first_s).filter(|&at_s| at_s > faulty.onset_s)
    };
    let named_s: Vec<_> = trial.faulty.iter().map(after_onset).collect();
    Said { wrong: named.len() - named_s.iter().flatten().count(), named_s }
}

/// Laggard's score. Its false accusations are those of the separate fault-free run, if there is one.
pub fn laggard(trials: &[&Trial], fault_free: Option<&FaultFree>, mode: usize) -> Score {
    let mut score = score(trials.iter().copied(), |trial| laggard_said(trial, mode));
    if let Some(run) = fault_free {
        (score.false_accusations, score.host_days) = (run.accusations[mode], run.host_days);
    }
    let priced = || {
        trials.iter().flat_map(|trial| {
            let named = &trial.outcomes[mode].named;
            trial.faulty.iter().filter_map(|faulty| named.get(&faulty.host))
        })
    };
    let right = priced().filter(|named| named.has_right_cost()).count();
    bounded(Score {
        median_slowdown_error: median(priced().map(Named::cost_error)),
        costs_within_3_points: share(right, priced().count()),
        ..score
    })
}

fn bounded(score: Score) -> Score {
    let bound = poisson_bound(score.false_accusations).map(|count| 1e3 * count / score.host_days);
    Score { false_accusations_bound: bound.filter(|bound| bound.is_finite()), ..score }
}

/// Each published rule as published, and at the setting that gives it its best F1 on these jobs.
pub fn rivals(trials: &[Trial], mode: usize) -> Vec<(String, Score)> {
    let mut scores = Vec::new();
    if trials.iter().any(|trial| trial.outcomes[mode].rivals.is_empty()) {
        return scores;
    }
    for (number, rule) in RULES.iter().enumerate() {
        let variant = |hold: usize| number * HOLDS + hold;
        let at = |hold: usize, threshold: f32| {
            score(trials, |trial| trial.outcomes[mode].rivals[variant(hold)].said(threshold))
        };
        let published = at(0, rule.threshold);
        let mut best =
            Score { setting: Some(rule.setting(0, rule.threshold)), ..published.clone() };
        for hold in 0..HOLDS {
            // F1 is highest at a threshold that just takes in some faulty host.
            let tops = |trial: &Trial| trial.outcomes[mode].rivals[variant(hold)].faulty_tops();
            for threshold in trials.iter().flat_map(tops) {
                let tried = at(hold, threshold);
                if tried.f1 > best.f1 {
                    best = Score { setting: Some(rule.setting(hold, threshold)), ..tried };
                }
            }
        }
        scores.push((rule.name.to_string(), bounded(published)));
        scores.push((format!("{}_tuned", rule.name), bounded(best)));
    }
    scores
}

#[cfg(test)]
mod tests {
    use super::*;
    use laggard_simulator::Spec;

    fn faulty(slowdown: f64) -> Faulty {
        let costs = slowdown >= LEAST_COST;
        Faulty { host: 0, onset_s: 100.0, slowdown, costs, is_standing_storm: false }
    }

    fn trial(faulty: Vec<Faulty>) -> Trial {
        Trial {
            spec: Spec::new("1", "host", 8),
            run_s: 900.0,
            faulty,
            outcomes: Default::default(),
        }
    }

    #[test]
    fn a_storm_from_the_start_is_outside_recall_and_right_to_name_only_if_it_costs() {
        let storm = |slowdown| Faulty { is_standing_storm: true, ..faulty(slowdown) };
        let trial = trial([0.002, 0.2, 0.2].map(storm).into());
        let named_s = [Some(110.0), Some(110.0), None];
        let score = score([&trial], |_| Said { wrong: 0, named_s: named_s.into() });
        assert_eq!((score.precision, score.recall), (Some(0.5), None));
    }

    #[test]
    fn a_harmless_fault_is_wrong_to_name_and_a_small_one_may_be_missed() {
        let trial = trial([0.002, 0.03, 0.03, 0.2, 0.2].map(faulty).into());
        let named_s = [Some(110.0), Some(110.0), None, Some(130.0), None];
        let score = score([&trial], |_| Said { wrong: 1, named_s: named_s.into() });
        assert_eq!(
            (score.precision, score.recall, score.median_delay_s),
            (Some(0.5), Some(0.5), Some(30.0))
        );
    }

    #[test]
    fn no_false_accusation_bounds_the_rate_at_three() {
        assert!((poisson_bound(0).unwrap() - 2.996).abs() < 0.01);
    }
}
