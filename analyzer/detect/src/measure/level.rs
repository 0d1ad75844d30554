//! Finds a GPU that has been busier than its peers from the start, with no healthy past to show it.
//!
//! Stages and experts are busier than each other by design, so this needs to know roles. GPUs are
//! only set beside those of the same model and index on other hosts: local rank 0 is often less active.

use super::activity::{Busy, Subject, work};
use super::change::MIN_UNBACKED_BUCKETS;
use super::noise::Noise;
use super::symptoms;
use crate::model::Snapshot;
use crate::stats::{self, BEYOND_ANY_FLEET, mean, median};
use crate::window::devices::gpu;
use std::collections::BTreeMap;
use std::ops::Range;

const MIN_BUCKETS: usize = 4;
/// GPUs of one role complete the same work to within this.
const SAME_WORK: f32 = 0.025;

#[derive(Clone, Copy)]
struct Level {
    subject: usize,
    busy: f32,
    count: usize,
    /// The logarithm of its work, or NaN.
    work: f32,
}

/// Splits `levels` wherever `key` jumps by over `gap`, lowest first.
fn clusters(levels: &mut [Level], key: fn(&Level) -> f32, gap: f32) -> Vec<&[Level]> {
    levels.sort_by(|a, b| key(a).total_cmp(&key(b)));
    levels.chunk_by(|a, b| key(b) - key(a) <= gap).collect()
}

fn usual(levels: &[Level]) -> f32 {
    median(levels.iter().map(|level| level.busy))
}

/// How far a healthy GPU may lie above its role, by how far the members of `roles` do.
fn limit(snapshot: &Snapshot, roles: &[&[Level]]) -> f32 {
    let roles = || roles.iter().filter(|role| role.len() > 1);
    let apart = |role: &&[Level]| {
        let usual = usual(role);
        role.iter().map(move |level| level.busy - usual).collect::<Vec<_>>()
    };
    stats::healthy_limit(
        &roles().flat_map(apart).collect::<Vec<_>>(),
        roles().count(),
        snapshot.min_excess(),
    )
}

/// The size of the smallest set of hosts that send alike: a pipeline's ends send less.
fn fewest_alike(snapshot: &Snapshot, buckets: &Range<i64>) -> Option<usize> {
    let sent = |host| mean(buckets.clone().map(|bucket| symptoms::traffic(host, bucket))).ln();
    let mut sent: Vec<f32> =
        snapshot.members().map(|(_, host)| sent(host)).filter(|x| x.is_finite()).collect();
    sent.sort_by(f32::total_cmp);
    sent.chunk_by(|a, b| b - a <= 0.04).map(<[f32]>::len).min()
}

/// `waits` is how often in a step the GPUs wait.
pub fn outliers(
    snapshot: &Snapshot,
    subjects: &[Subject],
    buckets: &Range<i64>,
    has_symptom: &dyn Fn(&Subject) -> bool,
    noise: Noise,
    waits: Option<f32>,
) -> Vec<Busy> {
    let few_hosts = snapshot.live.len() < 3;
    let mut places: BTreeMap<_, Vec<Level>> = BTreeMap::new();
    for (number, subject) in subjects.iter().enumerate() {
        let seen = || buckets.clone().zip(&subject.excess).filter(|(_, excess)| !excess.is_nan());
        let count = seen().count();
        let level = Level {
            subject: number,
            busy: noise.level(&subject.excess),
            count,
            work: mean(seen().map(|(bucket, _)| work(subject.gpu, bucket))).ln(),
        };
        if count >= MIN_BUCKETS {
            places
                .entry((&subject.gpu.model, if few_hosts { 0 } else { subject.gpu.index }))
                .or_default()
                .push(level);
        }
    }
    let error = median(
        places
            .values()
            .flatten()
            .map(|level| noise.error(&[], level.count).max(noise.bias(level.count) / 3.0)),
    );
    let needed = snapshot.deviations_needed(subjects.len());
    let mut found = Vec::new();
    let mut consider = |level: &Level, usual: f32, limit: f32| {
        let subject = &subjects[level.subject];
        let rise = level.busy - usual;
        if rise < 0.5 * snapshot.min_excess() {
            return;
        }
        let idles = mean(subject.gpu.series.column(buckets, gpu::UTILIZATION)) < 0.95;
        // The first GPU's process often logs or loads for the rest.
        let is_first = subject.gpu.index == 0 && snapshot.live.first() == Some(&subject.member);
        let limit = if idles && is_first { limit.max(0.13) } else { limit };
        let (limit, needed) = if has_symptom(subject) {
            (snapshot.min_excess(), 0.7 * needed)
        } else {
            (limit, needed)
        };
        let ease = if snapshot.suspected(subject.member).is_some() { 0.7 } else { 1.0 };
        let error = ease * noise.error(&subject.excess, level.count);
        // A host that the first minute makes look slow may have started otherwise than its peers.
        let lasted = has_symptom(subject) || level.count >= MIN_UNBACKED_BUCKETS;

        if rise - noise.bias(level.count) >= ease * limit && rise >= 0.7 * needed * error {
            let certain = lasted && rise >= needed * error;
            found.push(Busy {
                subject: level.subject,
                onset: 0,
                rise,
                usual,
                certain,
                changed: false,
            });
        }
    };

    // A GPU that takes longer over the same work is slow, whatever the job's shape.
    let mut by_work = places.clone();
    let same_work = SAME_WORK.max(3.0 * error);
    let roles: Vec<&[Level]> =
        by_work.values_mut().flat_map(|place| clusters(place, |l| l.work, same_work)).collect();
    let work_limit = limit(snapshot, &roles).min(BEYOND_ANY_FLEET);
    for role in roles.iter().filter(|role| role.len() > 1 && !few_hosts || role.len() > 3) {
        let (usual, per_work) =
            (usual(role), median(role.iter().map(|level| level.busy - level.work)));
        for level in role
            .iter()
            .filter(|level| level.busy - level.work - per_work > 0.65 * (level.busy - usual))
        {
            consider(level, usual, if role.len() > 2 { work_limit } else { BEYOND_ANY_FLEET });
        }
    }

    // Otherwise it must stand alone above everyone, in a job where every role has replicas.
    let by_traffic = fewest_alike(snapshot, buckets).map(|fewest| fewest >= 3);
    let waits_once = waits.is_some_and(|n| n < super::waveform::RING_WAITS);
    let gap = snapshot.min_excess().max(4.0 * error);
    let stacks: Vec<Vec<&[Level]>> =
        places.values_mut().map(|place| clusters(place, |l| l.busy, gap)).collect();
    let lone_limit = limit(snapshot, &stacks.concat());
    for stack in &stacks {
        let all_have_symptoms =
            |role: &&&[Level]| role.iter().all(|level| has_symptom(&subjects[level.subject]));
        let tops = stack.iter().rev().take_while(all_have_symptoms).count().max(1);
        let (rest, tops) = stack.split_at(stack.len() - tops);
        let Some(next) = rest.last() else { continue };
        let by_shape = rest.iter().all(|role| role.len() >= 3) && (rest.len() > 1 || waits_once);
        let unknown_work = tops[0][0].work.is_nan()
            && waits.is_none()
            && by_traffic == Some(true)
            && next.len() >= 3;
        let replicated = !few_hosts && by_traffic != Some(false) && (by_shape || unknown_work);
        // Two that stand out alike may be the replicas of a heavy stage.
        let alone = tops[0].len() == 1 && next.len() >= 3;
        // A faulty GPU that is no busier than sound ones is not slow, whoever is less busy.
        let only_faulty = tops.iter().all(|role| all_have_symptoms(&role));
        for level in tops.iter().copied().flatten() {
            if only_faulty || (replicated && alone) {
                consider(level, usual(next), lone_limit);
            }
        }
    }
    found
}
