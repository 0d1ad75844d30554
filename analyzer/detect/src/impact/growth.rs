//! Keeps a host from being charged with work that its job has taken on since the fault began.

use crate::measure::pace::Pace;
use crate::measure::workload::Workload;
use crate::model::Snapshot;
use crate::window::series::BUCKET_S;
use std::cell::OnceCell;

/// The work before a fault is taken over this long, and over at least the shorter time.
const BEFORE_S: f64 = 120.0;
const LEAST_BEFORE_S: f64 = 30.0;
/// Work has grown if it has by this much, and by the share of a step in the time that shows it.
/// A margin over the 2% by which a job drifts.
const LEAST_GROWTH: f32 = 0.025;

pub struct WorkGrowth<'a> {
    snapshot: &'a Snapshot<'a>,
    /// Few evaluations have a fault to price.
    workload: OnceCell<Workload>,
}

impl<'a> WorkGrowth<'a> {
    pub fn new(snapshot: &'a Snapshot<'a>) -> Self {
        WorkGrowth { snapshot, workload: OnceCell::new() }
    }

    fn workload(&self) -> &Workload {
        self.workload.get_or_init(|| Workload::of(self.snapshot))
    }

    /// The job's work in a step before a host's fault: as remembered, or as the window shows it.
    pub fn before(&self, pace: &Pace, member: usize, onset_s: f64) -> Option<f32> {
        let remembered = self.snapshot.memory.work_before.get(self.snapshot.name(member)).copied();
        let from_s = (onset_s - BEFORE_S).max(self.snapshot.start_s(1));
        let seen = || {
            self.workload()
                .per_step(pace, from_s..onset_s - BUCKET_S)
                .filter(|_| onset_s - from_s >= LEAST_BEFORE_S)
        };
        remembered.filter(|_| self.snapshot.memory.in_seconds == pace.in_seconds).or_else(seen)
    }

    /// [`Self::factor`] for a late rank, which itself changes its peers' own time.
    pub fn counted_factor(&self, pace: &Pace, fault: (usize, f64), slowed: f32) -> f32 {
        if self.workload().is_counted() { self.factor(pace, fault, slowed) } else { 1.0 }
    }

    /// How many times longer than before the fault the job's step would now be without it, in the
    /// unit of `pace`. It has been seen to be `slowed` times longer.
    pub fn factor(&self, pace: &Pace, (member, onset_s): (usize, f64), slowed: f32) -> f32 {
        let since_s = onset_s.max(self.snapshot.start_s(0))..self.snapshot.job.last_data_s;
        let doubt = pace.span_s / (since_s.end - since_s.start).min(BEFORE_S);
        let growth =
            self.before(pace, member, onset_s).zip(self.workload().per_step(pace, since_s));
        let growth = growth.map(|(before, since)| since / before);
        let Some(growth) = growth.filter(|it| it - 1.0 >= LEAST_GROWTH + doubt as f32 / 2.0) else {
            return 1.0;
        };
        let unit = if pace.is_per_work { growth } else { 1.0 };
        if self.snapshot.suspected(member).is_none() {
            // A host is not newly named on an estimate: the whole step may have grown with the work.
            return growth / unit;
        }
        let compute = (self.workload().busy * slowed * unit / growth).min(1.0);
        (1.0 + compute * (growth - 1.0)) / unit
    }
}
