//! Finds after how many calls a stream repeats itself, and which of them begins a step.
//!
//! Gradients are reduced in one burst a step. Its first call stands out by its size, by the many
//! other calls before it or by the pause before it. A collective ends on all members at once, so
//! all see the same intervals between ends, and reach the same answer.

/// One call, as the search sees it.
#[derive(Clone, Copy, Default)]
pub struct Beat {
    /// From the end of the stream's last call to the end of this one.
    pub interval_s: f32,
    /// The part of that before this call started.
    pub gap_s: f32,
    /// Zero where unknown, as for a lost call.
    pub bytes: u32,
    /// The rank's large calls in other streams during the interval.
    pub others: u16,
}

/// What tells the first call of a step from the rest.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mark {
    /// Nothing: each call is a step.
    EveryCall,
    /// Its size, and that of the call before it.
    Sizes([u32; 2]),
    /// The all-gathers of a forward pass, or its tensor-parallel calls, come before it.
    OtherCalls,
    /// A forward pass comes before it.
    Pause,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cycle {
    pub calls: usize,
    pub mark: Mark,
    /// The index of some beat that begins a step.
    pub first: usize,
    /// Whether the calls come within half of the step, rather than all through a backward pass.
    pub is_burst: bool,
}

/// Two equal distances between three marks are the least that shows a repetition.
const MIN_MARKS: usize = 3;
/// Only the latest distances count, so that a new batch size is followed within a few steps.
const LATEST_DISTANCES: usize = 8;
/// The share of those that must be equal. A stray mark spoils two of eight.
const REGULAR_SHARE: f32 = 0.7;
/// Marks lie this far above all other calls. With two overlapped buckets the ratio is 2.
const MARK_RATIO: f32 = 1.4;
/// A mark that is known already need only stay this far above the step's other calls.
const KEPT_RATIO: f32 = 1.15;
/// Concurrent streams move the number of calls between two others by one or two.
const MIN_OTHER_CALLS: f32 = 3.0;
/// A forward pass is a third of the compute, and transfers may take as long again.
const FORWARD_SHARE: f32 = 0.15;
/// Calls with less of their time than this between them are queued buckets, and never steps.
const QUEUED_GAP_SHARE: f32 = 0.1;
/// Behind a queue of buckets, however little time it leaves, the forward pass takes this much.
const FORWARD_SHARE_IF_QUEUED: f32 = 0.03;
/// The longest steps that are followed take 100 s, and more when they are slowed. What comes round
/// more slowly among calls that could be steps is a checkpoint or an evaluation.
const MAX_STEP_S: f32 = 160.0;
/// Sizes that repeat faster than this may be those of one layer's buckets.
const MAX_LAYER_S: f32 = 0.25;
/// A pause this many times the usual interval may be a forward pass that has yet to come round.
pub const LONG_PAUSE_RATIO: f32 = 3.0;
/// The most sizes, and levels of pause, that are tried as marks.
const MAX_TRIES: usize = 6;

/// `None` while the calls so far may be only part of a step.
pub fn find(beats: &[Beat]) -> Option<Cycle> {
    if beats.len() < MIN_MARKS - 1 {
        return None;
    }
    let call_s = mean(beats, |beat| beat.interval_s);
    let by_sizes = by_sizes(beats);
    if by_sizes.is_some_and(|cycle| cycle.calls as f32 * call_s >= MAX_LAYER_S) {
        return by_sizes;
    }
    let more_than = by_sizes.map_or(1, |cycle| cycle.calls);
    let every_call = Cycle { calls: 1, mark: Mark::EveryCall, first: 0, is_burst: true };
    by_other_calls(beats, more_than)
        .or_else(|| by_pauses(beats, more_than))
        .or(by_sizes)
        .or_else(|| could_be_steps(beats).then_some(every_call))
}

impl Cycle {
    /// Whether the last of `beats`, which should begin a step, does.
    pub fn begins_at(&self, beats: &[Beat]) -> bool {
        let Some((first, before)) = beats.split_last() else { return true };
        let rest = &before[before.len().saturating_sub(self.calls - 1)..];
        let is_same = |beat: &Beat, bytes: u32| beat.bytes == bytes || beat.bytes == 0;
        match self.mark {
            Mark::EveryCall => true,
            Mark::Sizes([last, own]) => {
                is_same(first, own) && before.last().is_none_or(|beat| is_same(beat, last))
            }
            Mark::OtherCalls => {
                f32::from(first.others) > KEPT_RATIO * mean(rest, |beat| beat.others.into())
            }
            Mark::Pause => first.interval_s > KEPT_RATIO * mean(rest, |beat| beat.interval_s),
        }
    }
}

fn mean(beats: &[Beat], value: impl Fn(&Beat) -> f32) -> f32 {
    beats.iter().map(value).sum::<f32>() / beats.len().max(1) as f32
}

fn median(values: impl Iterator<Item = f32>) -> f32 {
    let mut values: Vec<f32> = values.collect();
    let middle = values.len().saturating_sub(1) / 2;
    if values.is_empty() { 0.0 } else { *values.select_nth_unstable_by(middle, f32::total_cmp).1 }
}

fn marks(beats: &[Beat], is_mark: impl Fn(&Beat) -> bool) -> Vec<usize> {
    (0..beats.len()).filter(|&at| is_mark(&beats[at])).collect()
}

/// The usual distance between `marks` if they still come at it, and the latest that did.
fn spacing(marks: &[usize], beats: usize) -> Option<(usize, usize)> {
    let latest = &marks[marks.len().saturating_sub(LATEST_DISTANCES + 1)..];
    let distances = || latest.windows(2).map(|pair| (pair[1] - pair[0], pair[1]));
    let count = |distance: usize| distances().filter(|other| other.0 == distance).count();
    let (calls, first) = distances().max_by_key(|&(distance, _)| count(distance))?;
    let is_regular = count(calls) as f32 >= REGULAR_SHARE * (latest.len() - 1) as f32;
    let goes_on = beats - latest.last()? <= 2 * calls;
    (latest.len() >= MIN_MARKS && is_regular && goes_on).then_some((calls, first))
}

fn cycle(beats: &[Beat], (calls, first): (usize, usize), mark: Mark) -> Cycle {
    let step = &beats[first + 1 - calls..=first];
    let is_burst = 2.0 * beats[first].interval_s >= step.iter().map(|beat| beat.interval_s).sum();
    Cycle { calls, mark, first, is_burst }
}

/// The rarest size that comes round regularly gives the length, and the longest gap the beginning.
fn by_sizes(beats: &[Beat]) -> Option<Cycle> {
    let mut sizes: Vec<u32> = beats.iter().map(|beat| beat.bytes).filter(|&n| n > 0).collect();
    sizes.sort_unstable();
    let mut counts: Vec<_> = sizes.chunk_by(|a, b| a == b).map(|run| (run.len(), run[0])).collect();
    counts.retain(|&(count, _)| count >= MIN_MARKS);
    counts.sort_unstable();
    let mut regular = counts.iter().take(MAX_TRIES).filter_map(|&(_, bytes)| {
        spacing(&marks(beats, |beat| beat.bytes == bytes), beats.len()).filter(|found| found.0 > 1)
    });
    let rarest = regular.next()?;
    // A size may be rare only because it is often lost.
    let fills_losses = |&(calls, _): &(usize, usize)| {
        rarest.0.is_multiple_of(calls) && rarest.1 > calls && beats[rarest.1 - calls].bytes == 0
    };
    let (calls, last) = regular.find(fills_losses).unwrap_or(rarest);
    let gap_s = |at: usize| {
        let earlier = (0..=at).rev().step_by(calls).take(LATEST_DISTANCES);
        median(earlier.map(|at| beats[at].gap_s))
    };
    let mut by_gap: Vec<_> = (last + 1 - calls..=last).map(|at| (gap_s(at), at)).collect();
    by_gap.sort_unstable_by(|a, b| b.0.total_cmp(&a.0));
    // Where no gap stands out, all members can still agree on the rare size.
    let first = if by_gap[0].0 >= MARK_RATIO * by_gap[1].0 { by_gap[0].1 } else { last };
    let first = if first + 1 < calls { first + calls } else { first };
    let mark = Mark::Sizes([beats.get(first - 1)?.bytes, beats.get(first)?.bytes]);
    Some(cycle(beats, (calls, first), mark))
}

/// The values, lowest first, that lie `ratio` or more above all lesser ones in the upper half.
fn levels(beats: &[Beat], value: impl Fn(&Beat) -> f32, ratio: f32) -> Vec<f32> {
    let mut values: Vec<f32> = beats.iter().map(value).collect();
    values.sort_unstable_by(f32::total_cmp);
    // One mark more than half is possible where a step has two calls.
    let upper = &values[(values.len() / 2).saturating_sub(2)..];
    let breaks = upper.windows(2).filter(|pair| pair[1] > ratio * pair[0]);
    breaks.map(|pair| pair[1]).take(MAX_TRIES).collect()
}

/// The share of all `value` that the usual mark has beyond the usual other call, in a step of `calls`.
fn marked_share(beats: &[Beat], value: impl Fn(&Beat) -> f32, level: f32, calls: usize) -> f32 {
    let usual = |marked: bool| median(beats.iter().map(&value).filter(|&x| (x >= level) == marked));
    let (mark, other) = (usual(true), usual(false));
    (mark - other) / (mark + other * (calls - 1) as f32)
}

fn by_other_calls(beats: &[Beat], more_than: usize) -> Option<Cycle> {
    let others = |beat: &Beat| f32::from(beat.others);
    let levels = levels(beats, others, MARK_RATIO);
    levels.into_iter().filter(|&level| level >= MIN_OTHER_CALLS).find_map(|level| {
        let found = spacing(&marks(beats, |beat| others(beat) >= level), beats.len())?;
        (found.0 > more_than && marked_share(beats, others, level, found.0) >= 2.0 * FORWARD_SHARE)
            .then(|| cycle(beats, found, Mark::OtherCalls))
    })
}

fn by_pauses(beats: &[Beat], more_than: usize) -> Option<Cycle> {
    let interval_s = |beat: &Beat| beat.interval_s;
    levels(beats, interval_s, MARK_RATIO).into_iter().find_map(|level_s| {
        let found = spacing(&marks(beats, |beat| beat.interval_s >= level_s), beats.len())?;
        let share = marked_share(beats, interval_s, level_s, found.0);
        let is_forward_pass = if are_queued(beats) {
            share >= FORWARD_SHARE_IF_QUEUED
        } else {
            share >= FORWARD_SHARE && found.0 as f32 * mean(beats, interval_s) <= MAX_STEP_S
        };
        (found.0 > more_than && is_forward_pass && works_in_pauses(beats, level_s))
            .then(|| cycle(beats, found, Mark::Pause))
    })
}

/// Every rank works in a forward pass. In a checkpoint all but one wait inside the next call.
fn works_in_pauses(beats: &[Beat], level_s: f32) -> bool {
    let gap_s = |marked: bool| {
        median(beats.iter().filter(|beat| (beat.interval_s >= level_s) == marked).map(|b| b.gap_s))
    };
    gap_s(true) > MARK_RATIO * gap_s(false)
}

fn are_queued(beats: &[Beat]) -> bool {
    let usual = |value: fn(&Beat) -> f32| median(beats.iter().map(value));
    usual(|beat| beat.gap_s) < QUEUED_GAP_SHARE * usual(|beat| beat.interval_s)
}

/// Whether each of some alike calls can be a step, rather than a bucket of a long backward pass.
fn could_be_steps(beats: &[Beat]) -> bool {
    let interval_s = |beat: &Beat| beat.interval_s;
    let total_s = mean(beats, interval_s) * beats.len() as f32;
    let may_be_forward_pass = |&level_s: &f32| {
        let pauses = || beats.iter().map(interval_s).filter(move |&pause_s| pause_s >= level_s);
        pauses().count() < MIN_MARKS
            && total_s <= MIN_MARKS as f32 * MAX_STEP_S
            && pauses().sum::<f32>() >= FORWARD_SHARE * total_s
            && works_in_pauses(beats, level_s)
    };
    !are_queued(beats)
        && !run_behind_compute(beats)
        && !levels(beats, interval_s, LONG_PAUSE_RATIO).iter().any(may_be_forward_pass)
}

/// Buckets start at the pace of the backward pass, however long each takes, so the times between
/// their starts are steadier than the gaps. Between steps those times vary at least twice as much.
fn run_behind_compute(beats: &[Beat]) -> bool {
    let spread = |value: &dyn Fn(&[Beat]) -> f32| {
        let usual = median(beats.windows(2).map(value));
        median(beats.windows(2).map(|pair| (value(pair) - usual).abs()))
    };
    let between_starts_s = |pair: &[Beat]| pair[0].interval_s - pair[0].gap_s + pair[1].gap_s;
    let gaps_s = spread(&|pair| pair[1].gap_s);
    beats.len() >= LATEST_DISTANCES
        && gaps_s > LONG_PAUSE_RATIO * spread(&between_starts_s) + f32::EPSILON
        // Where the ends are steady too, the gaps only drift while a slower rank sets the pace.
        && 2.0 * spread(&|pair| pair[1].interval_s) > gaps_s
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Repeats a step of (gap, duration) calls, with a little noise and `extra` before each step.
    fn beats(step: &[(f32, f32)], steps: usize, extra: impl Fn(usize) -> (f32, f32)) -> Vec<Beat> {
        let beat = |(index, &(gap_s, duration_s)): (usize, &(f32, f32))| {
            let (worked_s, waited_s) =
                if index % step.len() == 0 { extra(index / step.len()) } else { (0.0, 0.0) };
            let gap_s = gap_s * (1.0 + 0.05 * (index as f32 * 1.7).sin()) + worked_s;
            Beat { interval_s: gap_s + waited_s + duration_s, gap_s, bytes: 4096, others: 0 }
        };
        step.iter().cycle().take(steps * step.len()).enumerate().map(beat).collect()
    }

    fn calls(beats: &[Beat]) -> Option<usize> {
        let cycle = find(beats)?;
        assert_eq!(cycle.first % cycle.calls, 0, "steps begin with the first beat");
        Some(cycle.calls)
    }

    fn buckets(count: usize, forward_s: f32, gap_s: f32) -> Vec<(f32, f32)> {
        (0..count).map(|bucket| (if bucket == 0 { forward_s } else { gap_s }, 0.01)).collect()
    }

    #[test]
    fn equal_calls_are_split_at_the_forward_pass() {
        let none = |_| (0.0, 0.0);
        assert_eq!(calls(&beats(&[(0.24, 0.07), (0.0003, 0.07)], 20, none)), Some(2));
        assert_eq!(calls(&beats(&buckets(7, 0.39, 0.06), 20, none)), Some(7));
        assert_eq!(calls(&beats(&buckets(1000, 10.0, 0.01), 3, none)), Some(1000));
        assert_eq!(calls(&beats(&buckets(50, 0.04, 0.0), 8, none)), Some(50));
    }

    #[test]
    fn regular_checkpoints_are_not_steps() {
        let waits = |step| (0.0, if step % 10 == 9 { 1.5 } else { 0.0 });
        assert_eq!(calls(&beats(&[(0.3, 0.1)], 100, waits)), Some(1));
        let writes = |step| (if step % 10 == 9 { 1.5 } else { 0.0 }, 0.0);
        assert_eq!(calls(&beats(&[(0.24, 0.07), (0.0003, 0.07)], 100, writes)), Some(2));
        let rarely = |step| (if step % 100 == 99 { 1.5 } else { 0.0 }, 0.0);
        assert_eq!(calls(&beats(&[(0.1, 0.02)], 400, rarely)), Some(1));
    }

    #[test]
    fn buckets_are_not_steps_before_the_forward_pass_has_come_round() {
        let two_steps = beats(&buckets(16, 30.0, 3.0), 2, |_| (0.0, 0.0));
        assert_eq!(find(&two_steps[1..]), None);
        assert_eq!(find(&beats(&[(0.0, 0.5)], 15, |_| (0.0, 0.0))), None);
    }

    #[test]
    fn a_rank_that_warms_up_behind_a_straggler_still_has_steps() {
        let beat =
            |at| Beat { interval_s: 3.0, gap_s: 2.0 + 0.002 * at as f32, bytes: 0, others: 0 };
        assert_eq!(calls(&(0..30).map(beat).collect::<Vec<_>>()), Some(1));
    }

    #[test]
    fn sizes_tell_layers_from_steps() {
        let beat = |at| {
            let bytes = if at % 12 == 0 { 9 } else { 5 };
            Beat { interval_s: 0.35, gap_s: 0.3, bytes, others: 0 }
        };
        assert_eq!(calls(&(0..60).map(beat).collect::<Vec<_>>()), Some(12));
    }

    #[test]
    fn the_gathers_of_a_forward_pass_begin_a_step_however_short_they_are() {
        let beat = |at| {
            let others = if at % 8 == 0 { 9 } else { 1 };
            Beat { interval_s: 0.1, gap_s: 0.01, bytes: 5, others }
        };
        assert_eq!(calls(&(0..40).map(beat).collect::<Vec<_>>()), Some(8));
    }
}
