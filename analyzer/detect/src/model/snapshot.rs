//! One job at one moment, as every later stage sees it.

use crate::Config;
use crate::memory::{Before, JobMemory};
use crate::stats;
use crate::window::devices::GpuWindow;
use crate::window::rank::RankWindow;
use crate::window::series::{BUCKET_S, bucket_at};
use crate::window::{JobWindow, MemberWindow};
use std::ops::Range;

/// A suspect stays one down to this share of what it took to name it, so that it does not flap.
pub const KEPT_SHARE: f32 = 0.5;
/// Data from further ahead than this, twice what a report may be, is of a clock that has jumped.
const MAX_AHEAD_S: f64 = 60.0;

pub struct Snapshot<'a> {
    pub job: &'a JobWindow,
    pub config: &'a Config,
    pub memory: &'a JobMemory,
    pub now_s: f64,
    /// The members whose data is fresh.
    pub live: Vec<usize>,
    /// The buckets that the job's counters cover.
    pub buckets: Range<i64>,
    /// How many buckets lie from one reading of a GPU to the next: 1 with an agent, and 3 with
    /// dcgm-exporter's defaults.
    pub buckets_apart: i64,
}

/// The usual gap of the host that is read least often, so that all can be compared in a job that has
/// agents on some hosts only.
fn buckets_apart(job: &JobWindow) -> i64 {
    const SAMPLED_HOSTS: usize = 15;
    let of_gpu = |gpu: &GpuWindow| {
        let filled = gpu.series.filled();
        let gaps = filled.clone().zip(filled.skip(1)).map(|(last, next)| (next - last) as f32);
        // One gap alone may be an outage.
        (gaps.clone().count() > 1).then(|| stats::upper_median(gaps) as i64)
    };
    let gpus = stats::spread_over(&job.members, SAMPLED_HOSTS).filter_map(|host| host.gpus.first());
    gpus.filter_map(of_gpu).max().unwrap_or(1).max(1)
}

impl<'a> Snapshot<'a> {
    pub fn new(job: &'a JobWindow, config: &'a Config, memory: &'a JobMemory, now_s: f64) -> Self {
        let fresh = |&index: &usize| now_s - job.members[index].reported_s <= config.stale_after_s;
        let from_s = (now_s - config.window_s).max(job.restarted_s.unwrap_or(f64::NEG_INFINITY));
        let first = (bucket_at(from_s) + 1).max(bucket_at(job.first_data_s.next_up()));
        let live = (0..job.members.len()).filter(fresh).collect();
        Snapshot {
            job,
            config,
            memory,
            now_s,
            live,
            buckets: first..bucket_at(job.last_data_s.min(now_s + MAX_AHEAD_S)) + 1,
            buckets_apart: buckets_apart(job),
        }
    }

    /// Whether the GPUs are read too seldom for every bucket to have a reading.
    pub fn is_sparse(&self) -> bool {
        self.buckets_apart > 1
    }

    /// For how long the job has been seen.
    pub fn age_s(&self) -> f64 {
        self.now_s - self.job.first_data_s
    }

    /// The last `count` buckets, or all of fewer.
    pub fn last(&self, count: i64) -> Range<i64> {
        (self.buckets.end - count).max(self.buckets.start)..self.buckets.end
    }

    /// The buckets from the one at `place` on.
    pub fn since(&self, place: usize) -> Range<i64> {
        self.buckets.start + place as i64..self.buckets.end
    }

    /// When the bucket at `place` began.
    pub fn start_s(&self, place: usize) -> f64 {
        self.since(place).start as f64 * BUCKET_S
    }

    pub fn members(&self) -> impl Iterator<Item = (usize, &'a MemberWindow)> + Clone {
        self.live.iter().map(|&index| (index, &self.job.members[index]))
    }

    /// The ranks that have been alive lately, with their hosts.
    pub fn ranks(&self) -> impl Iterator<Item = (usize, &'a MemberWindow, &'a RankWindow)> + Clone {
        let since_s = self.now_s - self.config.stale_after_s;
        let of_host = move |(index, host): (usize, &'a MemberWindow)| {
            host.ranks
                .iter()
                .filter(move |rank| rank.reported_s >= since_s)
                .map(move |rank| (index, host, rank))
        };
        self.members().flat_map(of_host)
    }

    pub fn gpus(&self) -> impl Iterator<Item = (usize, &'a GpuWindow)> + Clone {
        self.members().flat_map(|(index, host)| host.gpus.iter().map(move |gpu| (index, gpu)))
    }

    pub fn name(&self, member: usize) -> &'a str {
        &self.job.members[member].host.name
    }

    /// What was usual for a host before its fault, if it is a suspect now.
    pub fn suspected(&self, member: usize) -> Option<&'a Before> {
        let suspicion = self.memory.suspicions.get(self.name(member))?;
        (!suspicion.cleared).then_some(&suspicion.before)
    }

    /// The job's step before a host's fault began, if that was seen in the same unit.
    pub fn step_before(&self, member: usize, in_seconds: bool) -> Option<f32> {
        let harmless = || self.memory.steps_before.get(self.name(member)).copied();
        let step = self.suspected(member).and_then(|before| before.step).or_else(harmless);
        step.filter(|_| self.memory.in_seconds == in_seconds)
    }

    /// The log-likelihood ratio that noise gives one of `subjects` no more often than is accepted.
    pub fn evidence_needed(&self, subjects: usize) -> f32 {
        (subjects.max(1) as f64 / self.config.significance).ln() as f32
    }

    /// The same, in standard deviations.
    pub fn deviations_needed(&self, subjects: usize) -> f32 {
        (2.0 * self.evidence_needed(subjects)).sqrt()
    }

    /// What a host must cost the job to be named, or to stay so.
    pub fn least_slowdown(&self, member: usize) -> f32 {
        self.config.min_job_slowdown as f32
            * if self.suspected(member).is_some() { KEPT_SHARE } else { 1.0 }
    }

    pub fn min_excess(&self) -> f32 {
        self.config.min_excess as f32
    }
}
