//! Finds, from the lengths of calls alone, the rank that waits least in all: the others wait for it.

use crate::model::Snapshot;
use crate::stats::{self, Estimate, median, quantile};
use crate::window::rank::RankWindow;
use foldhash::HashMap;
use laggard_telemetry::sample::Op;
use std::collections::BTreeMap;

/// The latest shares of each stream that are looked at, so that a new fault is not diluted.
const SUFFIXES: [f64; 6] = [1.0, 0.5, 0.25, 0.125, 0.06, 0.03];
/// The fewest calls that a rank must share with its peers.
const MIN_CALLS: usize = 12;
/// Calls that were all written out within this time say nothing of how long they took in all.
const MIN_ELAPSED_S: f64 = 10.0;
/// The first report's calls took this long before it came.
const REPORT_S: f64 = 5.0;
/// A call this many times longer than this quantile of its stream's, among this many, is a stall.
const STALL_RATIO: f32 = 4.0;
const STALL_QUANTILE: f32 = 0.9;
const STALL_SAMPLE: usize = 2048;
/// A rank that has its victims among its peers lowers their median, so a higher quantile is usual.
const ELSEWHERE_QUANTILE: f32 = 0.67;
/// Where calls overlap nearly all of the work, own time is taken as this share of the whole.
const LEAST_OWN: f32 = 0.25;
/// A fault that comes and goes adds to a rank's scatter, which chance would not have. At least this
/// share of its scatter counts all the same.
const LEAST_OWN_SCATTER: f32 = 0.6;
/// With no elapsed time the deficit is a share of the calls' time, and must be this many times larger.
const WITHOUT_TIME_RATIO: f32 = 3.0;
/// A rank is a candidate from this share of the evidence that names it.
const LEANING_SHARE: f32 = 0.7;
/// It has recovered once its latest deficit is this many standard errors under this share of its worst.
const RECOVERED_ERRORS: f32 = 2.0;
const RECOVERED_SHARE: f32 = 0.5;

/// One stream over all of its members: each call's sequence number, subject and seconds, in order.
struct Stream {
    group: u64,
    members: Vec<usize>,
    calls: Vec<(u64, usize, f32)>,
}

/// Seconds in all, with their variance.
#[derive(Clone, Copy, Default)]
struct Total {
    seconds: f32,
    variance: f32,
}

impl Total {
    fn add(&mut self, calls: f32, each: Estimate) {
        if each.count > 1 {
            self.seconds += calls * each.mean;
            self.variance += (calls * each.error).powi(2);
        }
    }
}

/// What one rank spent in calls.
#[derive(Clone, Copy, Default)]
struct Waits {
    /// In its widest group: its time, and how much less that is than others' in the same calls.
    among_peers: Total,
    deficit: Total,
    matched: usize,
    elsewhere: Total,
}

/// A rank that waits less than its peers.
#[derive(Clone, Debug)]
pub struct ShortWaits {
    pub member: usize,
    /// Its rank in the job, or its PID.
    pub number: u32,
    pub rank: Option<u32>,
    pub gpu: Option<u32>,
    pub peers: usize,
    /// How much less it waited, and in how long a time where that is known.
    pub deficit_s: f32,
    pub span_s: Option<f32>,
    /// That deficit over its peers' own time, and over their time in calls.
    pub excess: f32,
    pub less: f32,
    pub matched: usize,
    pub is_proven: bool,
    /// The deficit in standard errors.
    deviations: f32,
}

#[derive(Default)]
pub struct Durations {
    pub compared: bool,
    pub short: Vec<ShortWaits>,
}

fn streams(subjects: &[(usize, &RankWindow)]) -> Vec<Stream> {
    let mut streams: BTreeMap<_, Vec<(u64, usize, f32)>> = BTreeMap::new();
    for (subject, (_, rank)) in subjects.iter().enumerate() {
        for call in &rank.durations {
            let private = Op::try_from(call.op)
                .is_ok_and(Op::is_point_to_point)
                .then_some((subject, call.peer));
            streams.entry((call.group, call.op, private)).or_default().push((
                call.seq,
                subject,
                call.duration_s,
            ));
        }
    }
    let stream = |((group, _, _), mut calls): (_, Vec<(u64, usize, f32)>)| {
        calls.sort_unstable_by_key(|&(seq, subject, _)| (seq, subject));
        calls.dedup_by_key(|&mut (seq, subject, _)| (seq, subject));
        let mut members: Vec<usize> = calls.iter().map(|call| call.1).collect();
        members.sort_unstable();
        members.dedup();
        Stream { group, members, calls }
    };
    streams.into_iter().map(stream).collect()
}

fn waits(streams: &[Stream], widest: &[(usize, u64)], suffix: f64) -> Vec<Waits> {
    let mut waits = vec![Waits::default(); widest.len()];
    for stream in streams {
        let (first, last) = (stream.calls[0].0, stream.calls[stream.calls.len() - 1].0);
        let span = ((last - first) as f64 + 1.0) * suffix;
        let calls =
            &stream.calls[stream.calls.partition_point(|call| (last - call.0) as f64 >= span)..];
        // Everyone waits out a checkpoint but the rank that writes it.
        let stall_s = STALL_RATIO
            * quantile(
                stats::spread_over(&stream.calls, STALL_SAMPLE).map(|call| call.2),
                STALL_QUANTILE,
            );
        let mut by_subject: HashMap<usize, (Vec<f32>, Vec<f32>)> = HashMap::default();
        for call in calls
            .chunk_by(|a, b| a.0 == b.0)
            .filter(|call| call.iter().all(|member| member.2 <= stall_s))
        {
            let mut sorted: Vec<f32> = call.iter().map(|member| member.2).collect();
            sorted.sort_unstable_by(f32::total_cmp);
            for &(_, subject, seconds) in call {
                let (lengths, deficits) = by_subject.entry(subject).or_default();
                lengths.push(seconds);
                if sorted.len() > 1 {
                    let middle = (sorted.len() - 1) / 2;
                    deficits
                        .push(sorted[middle + usize::from(seconds <= sorted[middle])] - seconds);
                }
            }
        }
        for (subject, (lengths, deficits)) in by_subject {
            let waits = &mut waits[subject];
            if widest[subject].1 == stream.group && stream.members.len() > 1 {
                waits.among_peers.add(span as f32, Estimate::of(lengths.iter().copied()));
                waits.deficit.add(span as f32, Estimate::of(deficits.iter().copied()));
                waits.matched += deficits.len();
            } else {
                waits.elsewhere.add(span as f32, Estimate::of(lengths.iter().copied()));
            }
        }
    }
    waits
}

pub fn measure(snapshot: &Snapshot) -> Durations {
    let timed = snapshot.ranks().filter(|(_, _, rank)| !rank.durations.is_empty());
    let subjects: Vec<(usize, &RankWindow)> =
        timed.map(|(member, _, rank)| (member, rank)).collect();
    let streams = streams(&subjects);
    let mut widest = vec![(0, 0); subjects.len()];
    // A barrier at the start, or now and then, has everyone in it and too few calls to compare.
    for stream in streams.iter().filter(|it| it.calls.len() >= MIN_CALLS * it.members.len()) {
        stream
            .members
            .iter()
            .for_each(|&at| widest[at] = widest[at].max((stream.members.len(), stream.group)));
    }
    let seen_s =
        |rank: &RankWindow| Some(rank.durations.back()?.seen_s - rank.durations.front()?.seen_s);
    let elapsed_s =
        f64::from(median(subjects.iter().filter_map(|(_, rank)| Some(seen_s(rank)? as f32))));
    let elapsed_s = (elapsed_s >= MIN_ELAPSED_S).then_some(elapsed_s + REPORT_S);

    let mut result = Durations::default();
    let mut best: BTreeMap<usize, ShortWaits> = BTreeMap::new();
    let mut latest = vec![(0.0, 0.0); subjects.len()];
    for suffix in SUFFIXES
        .into_iter()
        .filter(|suffix| elapsed_s.is_none_or(|s| s * suffix >= snapshot.config.min_evidence_s))
    {
        let waits = waits(&streams, &widest, suffix);
        let span_s = elapsed_s.map(|elapsed_s| (elapsed_s * suffix) as f32);
        let mut groups: BTreeMap<u64, Vec<usize>> = BTreeMap::new();
        (0..subjects.len())
            .filter(|&at| waits[at].matched >= MIN_CALLS)
            .for_each(|at| groups.entry(widest[at].1).or_default().push(at));
        // Each rank's group, seconds less waited, their error, and the time to measure them against.
        let mut measured = Vec::new();
        for peers in groups.values() {
            let elsewhere_s =
                quantile(peers.iter().map(|&at| waits[at].elsewhere.seconds), ELSEWHERE_QUANTILE);
            let in_calls_s =
                elsewhere_s + median(peers.iter().map(|&at| waits[at].among_peers.seconds));
            let own_s =
                span_s.map_or(in_calls_s, |span_s| (span_s - in_calls_s).max(LEAST_OWN * span_s));
            let error_s =
                |at: usize| (waits[at].deficit.variance + waits[at].elsewhere.variance).sqrt();
            let usual_error_s = median(peers.iter().map(|&at| error_s(at)));
            for &at in peers {
                let Waits { deficit, elsewhere, .. } = waits[at];
                let error_s = error_s(at).min(usual_error_s.max(LEAST_OWN_SCATTER * error_s(at)));
                let deficit_s = deficit.seconds + elsewhere_s - elsewhere.seconds;
                measured.push((at, peers.len(), deficit_s, error_s, own_s));
            }
        }
        result.compared |= !measured.is_empty();
        let excesses: Vec<f32> =
            measured.iter().map(|&(_, _, deficit_s, _, own_s)| deficit_s / own_s).collect();
        let floor = snapshot.min_excess() * if span_s.is_some() { 1.0 } else { WITHOUT_TIME_RATIO };
        let limit = stats::healthy_limit(&excesses, groups.len(), floor);
        let limit = if span_s.is_some() { limit.min(stats::BEYOND_ANY_FLEET) } else { limit };
        let needed = snapshot.deviations_needed(subjects.len());
        for (at, peers, deficit_s, error_s, own_s) in measured {
            let ((member, rank), excess, deviations) =
                (subjects[at], deficit_s / own_s, deficit_s / error_s);
            latest[at] = (excess, error_s / own_s);
            if excess < limit
                || deviations < LEANING_SHARE * needed
                || best.get(&at).is_some_and(|best| best.deviations >= deviations)
            {
                continue;
            }
            let less = deficit_s
                / (waits[at].among_peers.seconds + waits[at].elsewhere.seconds + deficit_s);
            let short = ShortWaits {
                member,
                number: rank.number(),
                rank: rank.job_rank(),
                gpu: rank.gpu,
                peers: peers - 1,
                deficit_s,
                span_s,
                excess,
                less,
                matched: waits[at].matched,
                is_proven: deviations >= needed,
                deviations,
            };
            best.insert(at, short);
        }
    }
    best.retain(|&at, short| {
        latest[at].0 + RECOVERED_ERRORS * latest[at].1 >= RECOVERED_SHARE * short.excess
    });
    // Where sends and receives were not recorded, each stage of a slow pipeline looks guilty.
    let unrecorded = |&at: &usize| {
        streams.iter().all(|s| s.group == widest[at].1 || s.members.binary_search(&at).is_err())
    };
    let elsewhere = |at: usize| {
        best.keys()
            .any(|&other| widest[other].1 != widest[at].1 && subjects[other].0 != subjects[at].0)
    };
    let doubtful: Vec<bool> = best.keys().map(|at| unrecorded(at) && elsewhere(*at)).collect();
    result.compared &= !doubtful.contains(&true);
    result.short = best
        .into_values()
        .zip(doubtful)
        .filter(|(_, doubtful)| !doubtful)
        .map(|(short, _)| short)
        .collect();
    result
}
