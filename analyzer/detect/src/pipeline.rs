//! Runs the stages in order, for one job at one moment.

use crate::decision::verdict::{self, Reason, WholeJob};
use crate::impact::growth::WorkGrowth;
use crate::impact::{self, Shape};
use crate::measure::{self, durations, hang, ranks};
use crate::memory::JobMemory;
use crate::model::peers::{self, TrackId};
use crate::model::{Snapshot, coverage};
use crate::profile::RecentPace;
use crate::result::{JobResult, MAX_LISTED, rounded};
use crate::view::Step;
use crate::{decision, hysteresis, words};

pub struct Judgement {
    pub result: JobResult,
    pub memory: JobMemory,
    /// From timings; an estimate from counters is only in the result.
    pub steps: Vec<Step>,
    pub pace: Option<RecentPace>,
    pub needed_tracks: Vec<TrackId>,
}

pub fn judge(snapshot: &Snapshot) -> Judgement {
    let known = snapshot.memory;

    // Model.
    let groups = peers::groups(snapshot);
    let signals = coverage::signals(snapshot);
    let hosts_without_data = coverage::hosts_without_data(snapshot, &signals);

    // Measure and price. GPU activity stands in for timings only where those compare nothing.
    let symptoms = measure::symptoms::find(snapshot);
    let timings = ranks::measure(snapshot, &groups, &symptoms);
    let (steps, mut pace) = (timings.steps(), timings.pace(snapshot));
    let (mut compared, mut step_s) =
        (timings.sound().next().is_some(), ranks::recent_step_s(&steps));
    let unseen_hosts = if compared { timings.unseen_hosts(snapshot) } else { Vec::new() };
    let mut shape = impact::shape::price(&timings);
    let growth = WorkGrowth::new(snapshot);
    let mut candidates = impact::late_ranks::price(snapshot, &timings, (&pace, &growth));
    let links = step_s.map(|step_s| measure::transfers::measure(snapshot, step_s));
    let slow_links = links
        .as_ref()
        .and_then(|links| impact::slow_links::price(snapshot, links.slow()?, &pace, &growth));
    let activity = (!compared).then(|| measure::gpu_time::measure(snapshot, &symptoms, step_s));
    if let Some(activity) = &activity {
        let by_calls = durations::measure(snapshot);
        compared = by_calls.compared || activity.compared;
        step_s = step_s.or(activity.rhythm.step_s);
        shape = Shape { stalls: activity.pace.stalls, ..Shape::default() };
        candidates = if by_calls.compared {
            impact::short_waits::price(snapshot, &by_calls)
        } else {
            impact::busy_gpus::price(snapshot, activity, &growth)
        };
        if pace.points.is_empty() {
            pace = activity.pace.clone();
        } else {
            // Steps are remembered in the unit of the job's pace, and theirs are not in seconds.
            candidates.iter_mut().for_each(|candidate| candidate.before.step = None);
        }
    }
    let seen = (compared, step_s.is_some());
    candidates.extend(impact::symptoms::price(
        snapshot,
        &symptoms,
        (&pace, &growth, links.as_ref()),
        &candidates,
        seen,
    ));
    candidates.extend(slow_links.as_ref().and_then(|links| links.candidate(snapshot)));
    let longest_pause_s = known.longest_pause_s.max(timings.longest_pause_s());
    let silence = hang::find(snapshot, step_s, longest_pause_s);
    let job = WholeJob {
        compared,
        lacks_hosts: !hosts_without_data.is_empty(),
        unseen_hosts,
        unseen_ranks: coverage::unseen_ranks(snapshot),
        baseline: pace.baseline(known.baseline),
        pace,
        shape,
        slow_links,
        silence,
    };

    // Decide, and hold.
    let hang = job.silence.as_ref().filter(|silence| silence.is_final).map(|silence| &silence.hang);
    let stopped = hang.is_some();
    let decisions = decision::decide(snapshot, candidates, &symptoms, activity.as_ref(), stopped);
    let mut suspicions = hysteresis::hold(snapshot, &decisions, stopped);
    words::hosts::add_evidence(snapshot, &decisions, &mut suspicions);
    let suspects = hysteresis::suspects(&suspicions);
    let (reason, slowdown) = verdict::reason(snapshot, &job, &decisions, &suspicions, &suspects);

    // Put it into words.
    let members = &snapshot.job.members;
    let waiting = job.silence.iter().map(|silence| &silence.hang).filter(|_| suspects.is_empty());
    let mut result = JobResult {
        hosts_without_data,
        signals,
        step_time_s: step_s.and_then(|step_s| rounded(step_s as f32)),
        findings: words::hosts::findings(snapshot, &decisions, &symptoms, &suspects),
        not_named: words::hosts::not_named(snapshot, &decisions, &suspects),
        missing_ranks: waiting
            .clone()
            .flat_map(|hang| [&hang.mismatched[..], &hang.absent].concat())
            .collect(),
        stacks: waiting.clone().flat_map(|hang| hang.stacks.clone()).collect(),
        phases: measure::phases::of_job(snapshot),
        stuck_in: waiting.flat_map(|hang| hang.calls.clone()).collect(),
        late_ranks: impact::waited_for::list(snapshot, &timings),
        slowdown: slowdown.and_then(rounded),
        first_data_s: snapshot.job.first_data_s,
        last_data_s: snapshot.job.last_data_s,
        host_count: members.len(),
        gpu_count: members.iter().map(|member| member.gpus.len().max(member.ranks.len())).sum(),
        pattern: ranks::pattern(snapshot),
        suspects: suspects.clone(),
        ..JobResult::default()
    };
    if let Reason::SlowLinks(members) = reason {
        result.not_named.extend(words::hosts::behind_slow_links(snapshot, members));
        result.not_named.truncate(MAX_LISTED);
    }
    result.warnings = words::warnings::list(snapshot, &timings, &result, job.unseen_ranks);
    words::verdict::explain(snapshot, &reason, &mut result, job.unseen_ranks);
    result.since_s =
        known.since_s.filter(|_| known.verdict == result.verdict).unwrap_or(snapshot.now_s);

    let step_before = |host: &decision::Decision| {
        Some((snapshot.name(host.candidate.member).into(), host.candidate.before.step?))
    };
    let work_before = |decision::Decision { candidate, .. }: &decision::Decision| {
        candidate.before.step?;
        let work = growth.before(&job.pace, candidate.member, candidate.onset_s)?;
        Some((snapshot.name(candidate.member).into(), work))
    };
    let mut memory = JobMemory {
        work_before: decisions.hosts.iter().filter_map(work_before).take(MAX_LISTED).collect(),
        verdict: result.verdict,
        since_s: Some(result.since_s),
        baseline: job.baseline,
        longest_pause_s,
        rhythm: activity.map(|activity| activity.rhythm),
        in_seconds: known.in_seconds,
        steps_before: decisions.hosts.iter().filter_map(step_before).take(MAX_LISTED).collect(),
        hang: hang.filter(|hang| !hang.calls.is_empty()).cloned(),
        slow_ranks: hysteresis::slow_ranks(snapshot, &suspects),
        late_by_design: hysteresis::late_by_design(snapshot, &decisions),
        pace_kind: known.pace_kind,
        restarted_s: known.restarted_s,
        suspicions,
    };
    memory.follow_pace(job.pace.kind);
    if !job.pace.points.is_empty() {
        memory.follow_unit(job.pace.in_seconds);
    }
    let pace = RecentPace::of(&job.pace, step_s);
    Judgement { result, memory, steps, pace, needed_tracks: peers::needed_tracks(&groups) }
}
