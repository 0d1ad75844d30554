//! Runs the stages in order, for one job at one moment.

use crate::decision::verdict::{self, WholeJob};
use crate::impact::{self, Shape};
use crate::measure::{self, hang};
use crate::memory::JobMemory;
use crate::model::{Snapshot, coverage};
use crate::result::{JobResult, MAX_LISTED, rounded};
use crate::timings::{self, Timings, durations};
use crate::view::Step;
use crate::{decision, hysteresis, words};

pub struct Judgement {
    pub result: JobResult,
    pub memory: JobMemory,
    /// From timings; an estimate from counters is only in the result.
    pub steps: Vec<Step>,
    pub needed_tracks: Vec<timings::peers::TrackId>,
}

pub fn judge(snapshot: &Snapshot) -> Judgement {
    let known = snapshot.memory;

    // Measure and price. GPU activity stands in for timings only where those compare nothing.
    let symptoms = measure::symptoms::find(snapshot);
    let timings = timings::examine(snapshot, &|member| {
        measure::symptoms::backs_slow_compute(&symptoms, member, &[])
    });
    let Timings { mut compared, mut step_s, mut shape, mut pace, slow: mut candidates, .. } =
        timings;
    let activity = (!compared).then(|| measure::gpu_time::measure(snapshot, &symptoms, step_s));
    if let Some(activity) = &activity {
        let by_calls = durations::examine(snapshot);
        compared = by_calls.compared || activity.compared;
        step_s = step_s.or(activity.rhythm.step_s);
        shape = Shape { stalls: activity.stalls.max(0.0), ..Shape::default() };
        candidates = if by_calls.compared {
            by_calls.slow
        } else {
            impact::busy_gpus::price(snapshot, activity)
        };
        if pace.points.is_empty() {
            pace = activity.pace.clone();
        }
    }
    let seen = (compared, step_s.is_some());
    candidates.extend(impact::symptoms::price(snapshot, &symptoms, &pace, &candidates, seen));
    let longest_pause_s = known.longest_pause_s.max(timings.longest_pause_s);
    let silence = hang::find(snapshot, step_s, longest_pause_s);
    let job = WholeJob { compared, baseline: pace.baseline(known.baseline), pace, shape, silence };

    // Decide, and hold.
    let stopped = job.silence.is_some();
    let decisions = decision::decide(snapshot, candidates, &symptoms, activity.as_ref(), stopped);
    let mut suspicions = hysteresis::hold(snapshot, &decisions, stopped);
    words::hosts::add_evidence(snapshot, &decisions, &mut suspicions);
    let suspects = hysteresis::suspects(&suspicions);
    let (reason, slowdown) = verdict::reason(snapshot, &job, &decisions, &suspicions, &suspects);

    // Put it into words.
    let (signals, members) = (coverage::signals(snapshot), &snapshot.job.members);
    let mut result = JobResult {
        hosts_without_data: coverage::hosts_without_data(snapshot, &signals),
        signals,
        step_time_s: step_s.and_then(|step_s| rounded(step_s as f32)),
        findings: words::hosts::findings(snapshot, &decisions, &symptoms, &suspects),
        not_named: words::hosts::not_named(snapshot, &decisions, &suspects),
        missing_ranks: job.silence.iter().flat_map(|silence| silence.missing.clone()).collect(),
        slowdown: slowdown.and_then(rounded),
        first_data_s: snapshot.job.first_data_s,
        last_data_s: snapshot.job.last_data_s,
        host_count: members.len(),
        gpu_count: members.iter().map(|member| member.gpus.len().max(member.ranks.len())).sum(),
        pattern: timings.pattern,
        suspects: suspects.clone(),
        ..JobResult::default()
    };
    let unseen_ranks = timings.largest_group.saturating_sub(snapshot.ranks().count());
    words::verdict::explain(&reason, &mut result, unseen_ranks);
    result.since_s =
        known.since_s.filter(|_| known.verdict == result.verdict).unwrap_or(snapshot.now_s);

    let step_before = |host: &decision::Decision| {
        Some((snapshot.name(host.candidate.member).into(), host.candidate.before.step?))
    };
    let memory = JobMemory {
        verdict: result.verdict,
        since_s: Some(result.since_s),
        baseline: job.baseline,
        longest_pause_s,
        rhythm: activity.map(|activity| activity.rhythm),
        in_seconds: job.pace.in_seconds,
        steps_before: decisions.hosts.iter().filter_map(step_before).take(MAX_LISTED).collect(),
        suspicions,
    };
    Judgement { result, memory, steps: timings.steps, needed_tracks: timings.needed_tracks }
}
