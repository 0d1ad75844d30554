//! Adds up the separate fault-free run, of which no trial is kept.

use super::trial::{EachMode, Trial};
use laggard_detect::result::Verdict;
use laggard_simulator::Spec;
use std::collections::BTreeMap;

/// Whether a job is of the kinds in which a healthy rank most easily looks late.
pub fn is_sharded_or_uneven(spec: &Spec) -> bool {
    spec.shape.is_sharded() || spec.has_uneven_batches()
}

/// Each array is in the order of the modes.
#[derive(Default)]
pub struct FaultFree {
    pub host_days: f64,
    pub sharded_or_uneven_host_days: f64,
    pub accusations: EachMode<usize>,
    /// How many evaluations gave each verdict.
    pub verdicts: EachMode<BTreeMap<Verdict, usize>>,
}

impl FaultFree {
    pub fn of(trial: &Trial) -> FaultFree {
        let host_days = trial.host_days();
        FaultFree {
            host_days,
            sharded_or_uneven_host_days: host_days * f64::from(is_sharded_or_uneven(&trial.spec)),
            accusations: trial.outcomes.each_ref().map(|outcome| outcome.named.len()),
            verdicts: trial.outcomes.each_ref().map(|outcome| outcome.verdicts.clone()),
        }
    }

    pub fn and(mut self, other: FaultFree) -> FaultFree {
        self.host_days += other.host_days;
        self.sharded_or_uneven_host_days += other.sharded_or_uneven_host_days;
        for (mode, verdicts) in other.verdicts.into_iter().enumerate() {
            self.accusations[mode] += other.accusations[mode];
            for (verdict, count) in verdicts {
                *self.verdicts[mode].entry(verdict).or_default() += count;
            }
        }
        self
    }
}
