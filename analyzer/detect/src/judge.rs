//! Weighs what every test found into one verdict.

use crate::counters::signs::{self, Sign};
use crate::counters::{activity, cost, waveform};
use crate::memory::{JobMemory, Suspicion};
use crate::pace::{Growth, Pace};
use crate::result::{Cause, Finding, JobResult, ProposedReport, Signal, Suspect, Verdict};
use crate::scene::{self, Scene, Slow};
use crate::timings::hang::{self, Silence};
use crate::timings::{self, Shape, Timings, durations};
use crate::view::Step;
use crate::window::MemberWindow;
use crate::wording::{self, percent};
use std::collections::BTreeMap;

/// The most findings that are listed for a job.
const MAX_FINDINGS: usize = 256;

/// Why a job has its verdict.
pub enum Reason<'a> {
    Hung(&'a Silence),
    /// The costliest of the suspects.
    Straggler(&'a Suspect, Option<(f32, usize)>),
    /// Hosts that are slow together, and the topology label that they share.
    Together {
        hosts: usize,
        label: Option<String>,
        network: bool,
    },
    Slowed(Growth),
    Shape(Shape),
    Healthy,
    NoData,
    NotCommunicating(&'a Silence),
    NotCompared,
}

pub struct Judgement {
    pub result: JobResult,
    pub memory: JobMemory,
    /// From timings; an estimate from counters is only in the result.
    pub steps: Vec<Step>,
    pub needed_tracks: Vec<timings::peers::TrackId>,
}

/// What the tests found.
struct Found {
    compared: bool,
    slow: Vec<Slow>,
    pace: Pace,
    shape: Shape,
    step_s: Option<f64>,
    rhythm: Option<waveform::JobRhythm>,
}

/// Runs the sharpest test that the job's data allows.
fn examine(scene: &Scene, signs: &[Sign], timings: &mut Timings) -> Found {
    let Timings { compared, step_s, shape, .. } = *timings;
    let (slow, pace) = (std::mem::take(&mut timings.slow), std::mem::take(&mut timings.pace));
    let mut found = Found { compared, slow, pace, shape, step_s, rhythm: None };
    if !compared {
        let rhythm = waveform::job_rhythm(scene);
        let step_s = step_s.or(rhythm.step_s);
        let (by_calls, by_counters) = (
            durations::examine(scene),
            activity::examine(scene, signs, rhythm.step_s.or(step_s), &rhythm),
        );
        found = Found {
            compared: by_calls.compared || by_counters.compared,
            slow: if by_calls.compared { by_calls.slow } else { by_counters.slow },
            pace: if found.pace.points.is_empty() { by_counters.pace } else { found.pace },
            shape: Shape { stalls: by_counters.stalls.max(0.0), ..Shape::default() },
            step_s,
            rhythm: Some(rhythm),
        };
    }
    let by_signs = cost::examine(
        scene,
        signs,
        &found.pace,
        &found.slow,
        (found.compared, found.step_s.is_some()),
    );
    found.slow.extend(by_signs);
    found.slow = scene::by_host(found.slow);
    found
}

fn signs_of(signs: &[Sign], member: usize) -> &[Sign] {
    &signs[signs.partition_point(|sign| sign.member < member)
        ..signs.partition_point(|sign| sign.member <= member)]
}

fn suspect(scene: &Scene, slow: &Slow, signs: &[Sign]) -> Suspect {
    // A sign explains the slowness if it is of the same kind, and on a GPU that is slow.
    let in_work = slow.in_work || slow.excess.is_some() || slow.cause == Cause::Compute;
    let on_gpu =
        |sign: &Sign| sign.gpu.is_none_or(|gpu| slow.gpus.is_empty() || slow.gpus.contains(&gpu));
    let (causes, besides): (Vec<&Sign>, Vec<&Sign>) = signs_of(signs, slow.member)
        .iter()
        .partition(|sign| sign.kind.slows_work() == in_work && on_gpu(sign));
    let host = &scene.job.members[slow.member].host;
    let mut evidence = slow.evidence.clone();
    let texts = causes.iter().take(6).map(|sign| sign.text.clone());
    let at = if in_work && !slow.in_work { evidence.len() } else { 0 };
    evidence.splice(at..at, texts);
    evidence.extend(besides.iter().take(2).map(|sign| sign.text.clone()));
    let starved = in_work && causes.is_empty() && activity::is_starved(scene, slow);
    Suspect {
        host: host.name.clone(),
        instance_id: Some(host.instance_id.clone()).filter(|id| !id.is_empty()),
        ranks: slow.ranks.clone(),
        gpus: slow.gpus.clone(),
        cause: causes
            .first()
            .map_or(if starved { Cause::Cpu } else { slow.cause }, |sign| sign.kind.cause()),
        physical_evidence: !causes.is_empty(),
        job_slowdown: slow.slowdown.and_then(rounded),
        delay_s: slow.delay_s.and_then(rounded),
        flagged_after_s: tenths(scene.age_s()),
        onset_after_s: tenths((slow.onset_s - scene.job.first_data_s).max(0.0)),
        evidence,
        proposed_report: Some(ProposedReport::straggler()),
    }
}

fn rounded(value: f32) -> Option<f64> {
    value.is_finite().then(|| (f64::from(value) * 1e4).round() / 1e4)
}

fn tenths(seconds: f64) -> f64 {
    (seconds * 10.0).round() / 10.0
}

/// The topology label under which most hosts, and at least two, are slow, while others are not.
fn shared_label(scene: &Scene, slow: &[&Slow]) -> Option<(String, Vec<usize>)> {
    let mut under: BTreeMap<_, Vec<usize>> = BTreeMap::new();
    for slow in slow {
        let labels = &scene.job.members[slow.member].host.topology;
        labels.iter().for_each(|label| under.entry(label).or_default().push(slow.member));
    }
    let shared = under.into_iter().filter(|((key, value), members)| {
        let all = || {
            scene
                .members()
                .filter(|(_, member)| member.host.topology.get(*key) == Some(*value))
                .count()
        };
        members.len() >= 2 && 2 * members.len() > all() && all() < scene.live.len()
    });
    shared
        .max_by_key(|(_, members)| members.len())
        .map(|((key, value), members)| (format!("{key} {value}"), members))
}

/// Keeps each suspect until it has been well for long enough, and its story for a window more.
fn remember(
    scene: &Scene,
    named: Vec<(Suspect, &Slow)>,
    release: bool,
) -> BTreeMap<String, Suspicion> {
    let (config, now_s) = (scene.config, scene.now_s);
    let mut suspicions = scene.memory.suspicions.clone();
    for (mut suspect, slow) in named {
        let known = suspicions.remove(&suspect.host);
        if let Some(known) = known.as_ref().filter(|known| !known.cleared) {
            suspect.flagged_after_s = known.suspect.flagged_after_s;
            suspect.onset_after_s = known.suspect.onset_after_s;
        }
        let relapses = known.map_or(0, |known| known.relapses + u32::from(known.cleared));
        let suspicion = Suspicion {
            suspect,
            last_slow_s: now_s,
            cleared: false,
            relapses,
            before: slow.before.clone(),
        };
        suspicions.insert(suspicion.suspect.host.clone(), suspicion);
    }
    for (host, suspicion) in &mut suspicions {
        let hold_s = (config.recovery_s * f64::from(1 << suspicion.relapses.min(8)))
            .min(config.window_s / 2.0);
        let seen =
            scene.job.member(host).is_some_and(|member| scene.live.binary_search(&member).is_ok());
        let well_s = now_s - suspicion.last_slow_s;
        suspicion.cleared |= well_s >= hold_s || !seen || (release && well_s > 0.0);
    }
    suspicions.retain(|_, suspicion| now_s - suspicion.last_slow_s < config.window_s);
    suspicions
}

fn findings(scene: &Scene, slow: &[Slow], signs: &[Sign], suspects: &[Suspect]) -> Vec<Finding> {
    let of_slow = |slow: &Slow| {
        let cost = slow
            .slowdown
            .map_or(String::new(), |cost| format!(" That costs the job {}.", percent(cost)));
        let text = format!("{}{cost}", slow.evidence.first()?);
        (slow.certain && slow.excess.is_some()).then(|| Finding {
            host: scene.name(slow.member).into(),
            cause: slow.cause,
            text,
        })
    };
    let of_sign = |sign: &Sign| Finding {
        host: scene.name(sign.member).into(),
        cause: sign.kind.cause(),
        text: sign.text.clone(),
    };
    let all = slow.iter().filter_map(of_slow).chain(signs.iter().map(of_sign));
    all.filter(|finding| suspects.iter().all(|suspect| suspect.host != finding.host))
        .take(MAX_FINDINGS)
        .collect()
}

fn signals(scene: &Scene) -> Vec<Signal> {
    let has = |signal: &Signal, host: &MemberWindow| match signal {
        Signal::Timings => !host.ranks.is_empty(),
        Signal::Gpu => !host.gpus.is_empty(),
        Signal::Nic => !host.ports.is_empty(),
        Signal::Cpu => !host.cpu.is_empty(),
    };
    Signal::ALL
        .iter()
        .copied()
        .filter(|signal| scene.members().any(|(_, host)| has(signal, host)))
        .collect()
}

/// Hosts that are silent, or lack the best signal that the others have.
fn hosts_without_data(scene: &Scene, signals: &[Signal]) -> Vec<String> {
    let unseen = |(index, host): &(usize, &MemberWindow)| match signals.first() {
        _ if scene.live.binary_search(index).is_err() => !host.has_left(),
        Some(Signal::Timings) => host.ranks.is_empty(),
        Some(Signal::Gpu) => host.gpus.is_empty(),
        _ => false,
    };
    scene
        .job
        .members
        .iter()
        .enumerate()
        .filter(unseen)
        .map(|(_, member)| member.host.name.clone())
        .collect()
}

pub fn judge(scene: &Scene) -> Judgement {
    let (config, known) = (scene.config, scene.memory);
    let signs = signs::find(scene);
    let mut timings = timings::examine(scene, &|member| {
        signs_of(&signs, member).iter().any(Sign::shows_slow_work)
    });
    let found = examine(scene, &signs, &mut timings);
    let longest_pause_s = known.longest_pause_s.max(timings.longest_pause_s);
    let silence = hang::find(scene, found.step_s, longest_pause_s);

    let costs =
        |slow: &&Slow| slow.slowdown.is_none_or(|cost| cost >= scene.least_slowdown(slow.member));
    let costly: Vec<&Slow> =
        found.slow.iter().filter(costs).filter(|_| silence.is_none()).collect();
    let hosts = scene.live.len();
    let most = (config.widespread_hosts as f64).max(config.widespread_share * hosts as f64);
    let many = costly.len() as f64 > most || (costly.len() == hosts && hosts > 1);
    let label = shared_label(scene, &costly);
    let in_incident = |slow: &Slow| {
        many || label.as_ref().is_some_and(|(_, members)| members.contains(&slow.member))
    };
    let (incident, alone): (Vec<&Slow>, Vec<&Slow>) =
        costly.iter().partition(|slow| in_incident(slow));
    let named = alone
        .iter()
        .filter(|slow| slow.certain)
        .map(|slow| (suspect(scene, slow, &signs), *slow))
        .collect();
    let suspicions = remember(scene, named, silence.is_some() || !incident.is_empty());
    let mut suspects: Vec<Suspect> =
        suspicions.values().filter(|s| !s.cleared).map(|s| s.suspect.clone()).collect();
    suspects
        .sort_by(|a, b| b.job_slowdown.unwrap_or(0.0).total_cmp(&a.job_slowdown.unwrap_or(0.0)));

    let baseline = found.pace.baseline(known.baseline);
    let loss = |verdicts: &[Verdict]| {
        config.min_job_loss as f32 * if verdicts.contains(&known.verdict) { 0.8 } else { 1.0 }
    };
    // A host that is about to be named, or has just recovered, explains a slower job too.
    let explained = !alone.is_empty()
        || suspicions.values().any(|s| scene.now_s - s.last_slow_s < 2.0 * config.recovery_s);
    let slowed = found
        .pace
        .slowed(baseline, loss(&[Verdict::Widespread, Verdict::Network]))
        .filter(|_| !explained);
    let Shape { stalls, rotating, heavy_role } = found.shape;
    let (reason, slowdown) = if let Some(silence) = &silence {
        (
            if silence.waiting > 0 {
                Reason::Hung(silence)
            } else {
                Reason::NotCommunicating(silence)
            },
            None,
        )
    } else if let Some(worst) = suspects.first() {
        let excess = alone
            .iter()
            .find(|slow| scene.name(slow.member) == worst.host)
            .and_then(|slow| slow.excess);
        (Reason::Straggler(worst, excess), worst.job_slowdown.map(|cost| cost as f32))
    } else if incident.iter().any(|slow| slow.certain) {
        let network = incident.iter().all(|slow| slow.cause == Cause::Network);
        let label =
            label.filter(|(_, members)| 2 * members.len() > incident.len()).map(|(label, _)| label);
        let cost = incident.iter().filter_map(|slow| slow.slowdown).reduce(f32::max);
        (Reason::Together { hosts: incident.len(), label, network }, cost)
    } else if 2 * hosts < scene.job.members.iter().filter(|member| !member.has_left()).count()
        || hosts == 0
    {
        (Reason::NoData, None)
    } else if let Some((slowdown, growth)) = slowed {
        (Reason::Slowed(if found.compared { growth } else { Growth::Unknown }), Some(slowdown))
    } else if !found.compared {
        (Reason::NotCompared, None)
    } else if stalls + rotating + heavy_role >= loss(&[Verdict::Workload]) && alone.is_empty() {
        let share = (stalls + rotating + heavy_role).min(0.95);
        (Reason::Shape(found.shape), Some(share / (1.0 - share)))
    } else {
        (Reason::Healthy, None)
    };

    let signals = signals(scene);
    let mut result = JobResult {
        hosts_without_data: hosts_without_data(scene, &signals),
        signals,
        step_time_s: found.step_s.and_then(|step_s| rounded(step_s as f32)),
        findings: findings(scene, &found.slow, &signs, &suspects),
        missing_ranks: silence.as_ref().map(|silence| silence.missing.clone()).unwrap_or_default(),
        slowdown: slowdown.and_then(rounded),
        first_data_s: scene.job.first_data_s,
        last_data_s: scene.job.last_data_s,
        host_count: scene.job.members.len(),
        gpu_count: scene
            .job
            .members
            .iter()
            .map(|member| member.gpus.len().max(member.ranks.len()))
            .sum(),
        pattern: timings.pattern,
        suspects: suspects.clone(),
        ..JobResult::default()
    };
    wording::explain(
        &reason,
        &mut result,
        timings.largest_group.saturating_sub(scene.ranks().count()),
    );
    result.since_s =
        known.since_s.filter(|_| known.verdict == result.verdict).unwrap_or(scene.now_s);
    let memory = JobMemory {
        verdict: result.verdict,
        since_s: Some(result.since_s),
        baseline,
        longest_pause_s,
        rhythm: found.rhythm,
        in_seconds: found.pace.in_seconds,
        steps_before: found
            .slow
            .iter()
            .filter_map(|slow| Some((scene.name(slow.member).into(), slow.before.step?)))
            .take(MAX_FINDINGS)
            .collect(),
        suspicions,
    };
    Judgement { result, memory, steps: timings.steps, needed_tracks: timings.needed_tracks }
}
