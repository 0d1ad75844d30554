//! Chooses the stream whose cycle is the training step: the one that reduces the gradients.

use super::cycle::{Cycle, LONG_PAUSE_RATIO, Mark};
use super::stream::Stream;
use crate::sample::Op;
use std::cmp::Reverse;

/// A step's gradients are at least this share of any one reduction, such as a layer's activations.
/// Logged metrics are far less. A margin.
const GRADIENT_SHARE: f64 = 0.01;
/// The same by time, where sizes are unknown. A scalar takes tens of microseconds.
const GRADIENT_TIME_SHARE: f64 = 0.02;
/// Cycles within this ratio of each other are the same step, measured over different times.
const SAME_CYCLE: f64 = 0.7;
/// A pipeline's tensor-parallel calls are not taken for steps until its slowest step would have
/// come round three times.
const PIPELINE_PATIENCE_S: f64 = 300.0;

/// The index of the stream that ends steps, once that is clear. `in_use` are the indices of the
/// streams that go on, and `micro_batch_s` the time between a pipeline stage's sends. `latest`
/// ended the last step.
pub fn choose(
    streams: &mut [Stream],
    in_use: &[usize],
    micro_batch_s: Option<f64>,
    latest: Option<usize>,
) -> Option<usize> {
    let has_collectives = in_use.iter().any(|&at| !streams[at].op.is_point_to_point());
    for &at in in_use {
        let stream = &mut streams[at];
        if !stream.op.is_point_to_point() || !has_collectives {
            let is_rival = is_reduction(stream) && stream.cycle().is_none();
            stream.review(latest.is_none_or(|latest| latest == at) || is_rival);
        }
    }
    let streams: Vec<(usize, &Stream)> = in_use.iter().map(|&at| (at, &streams[at])).collect();
    let first_s = streams.iter().filter_map(|(_, s)| Some(s.ends_s?[0])).reduce(f64::min)?;
    let with = |test: &dyn Fn(&Stream) -> bool| -> Vec<(usize, &Stream)> {
        let passes = |(_, stream): &(usize, &Stream)| has_steps(stream, first_s) && test(stream);
        streams.iter().copied().filter(passes).collect()
    };
    let reductions: Vec<&Stream> =
        streams.iter().map(|s| s.1).filter(|s| is_reduction(s)).collect();
    let carries_gradients =
        |stream: &Stream| is_reduction(stream) && is_weighty(stream, &reductions);

    if let Some(micro_batch_s) = micro_batch_s.filter(|_| has_collectives) {
        let spans_micro_batches = |stream: &Stream| {
            !stream.op.is_point_to_point()
                && stream.cycle().is_some_and(|cycle| cycle.is_burst)
                && stream.cycle_s() >= Some(SAME_CYCLE * micro_batch_s)
        };
        // Without replicas, only the gradient norm marks the step. Logging is rarer than that.
        let small = with(&|stream| spans_micro_batches(stream) && !stream.has_large_calls());
        let chosen = longest(&with(&|s| spans_micro_batches(s) && carries_gradients(s)))
            .map(|reduction| last_of_step(reduction, &streams))
            .or_else(|| shortest(&small));
        let last_s = streams.iter().filter_map(|(_, s)| s.last_end_s()).fold(first_s, f64::max);
        if chosen.is_some() || last_s - first_s < PIPELINE_PATIENCE_S {
            return chosen;
        }
    }
    if !reductions.is_empty() {
        return Some(last_of_step(longest(&with(&carries_gradients))?, &streams));
    }
    let is_collective = |stream: &Stream| !stream.op.is_point_to_point();
    let small = with(&|stream| is_collective(stream) && !stream.has_large_calls());
    let large =
        with(&|stream| is_collective(stream) == has_collectives && stream.has_large_calls());
    longest(&large).map(|(at, _)| at).or_else(|| shortest(&small))
}

fn is_reduction(stream: &Stream) -> bool {
    matches!(stream.op, Op::AllReduce | Op::ReduceScatter | Op::Reduce) && stream.has_large_calls()
}

/// Alike calls that began long after the rank's others are its first backward pass.
fn has_steps(stream: &Stream, first_s: f64) -> bool {
    let (Some(cycle), Some([from_s, to_s])) = (stream.cycle(), stream.ends_s) else { return false };
    let lead_s = from_s - first_s;
    cycle.mark != Mark::EveryCall
        || Some(lead_s / f64::from(LONG_PAUSE_RATIO)) <= stream.call_s()
        || lead_s * f64::from(LONG_PAUSE_RATIO) <= to_s - from_s
}

/// What a stream moves in one cycle, in bytes or else in seconds.
fn weight(stream: &Stream) -> f64 {
    let each = stream.largest_bytes.map_or(stream.shortest_s.into(), |bytes| bytes as f64);
    each * stream.cycle().map_or(1, |cycle| cycle.calls) as f64
}

fn is_weighty(stream: &Stream, reductions: &[&Stream]) -> bool {
    let least = |other: &&Stream| match (stream.largest_bytes, other.largest_bytes) {
        (Some(_), Some(bytes)) => GRADIENT_SHARE * bytes as f64,
        (None, None) => GRADIENT_TIME_SHARE * f64::from(other.shortest_s),
        _ => 0.0,
    };
    reductions.iter().map(least).all(|least| weight(stream) >= least)
}

/// Of the streams with the longest cycle, the one that is likeliest to come last in a step: the
/// shortest burst, or under hybrid sharding the all-reduce that follows each reduce-scatter.
fn longest<'a>(streams: &[(usize, &'a Stream)]) -> Option<(usize, &'a Stream)> {
    let step_s = streams.iter().filter_map(|(_, stream)| stream.cycle_s()).reduce(f64::max)?;
    let merit = |stream: &Stream| {
        let burst = stream.cycle().filter(|cycle| cycle.is_burst).map(|cycle| Reverse(cycle.calls));
        let bytes = stream.largest_bytes.map(|_| weight(stream) as u64);
        (burst, burst.is_none() && stream.op == Op::AllReduce, bytes, stream.op)
    };
    let steps = streams.iter().filter(|(_, stream)| stream.cycle_s() >= Some(SAME_CYCLE * step_s));
    steps.max_by_key(|(_, stream)| merit(stream)).copied()
}

fn shortest(streams: &[(usize, &Stream)]) -> Option<usize> {
    let step_s = streams.iter().filter_map(|(_, stream)| stream.cycle_s()).reduce(f64::min)?;
    let is_step = |stream: &Stream| stream.cycle_s() <= Some(step_s / SAME_CYCLE);
    streams.iter().find(|(_, stream)| is_step(stream)).map(|(at, _)| *at)
}

/// What follows a step's last reduce-scatter: a sharded optimiser gathers the new weights in one
/// burst, and hybrid sharding all-reduces each scattered gradient between the replicas.
fn last_of_step((at, reduction): (usize, &Stream), streams: &[(usize, &Stream)]) -> usize {
    let calls = reduction.cycle().map_or(1, |cycle| cycle.calls);
    let follows = |op: Op, fits: &dyn Fn(&Stream, Cycle) -> bool| {
        let is_it = |stream: &Stream| {
            let ratio = stream.cycle_s().zip(reduction.cycle_s()).map_or(0.0, |(a, b)| a / b);
            (stream.op == op
                && stream.has_large_calls()
                && (SAME_CYCLE..1.0 / SAME_CYCLE).contains(&ratio))
                && stream.cycle().is_some_and(|cycle| fits(stream, cycle))
        };
        streams.iter().find(|(_, stream)| is_it(stream)).map(|(at, _)| *at)
    };
    let gathers_weights = |stream: &Stream, cycle: Cycle| {
        stream.group == reduction.group && cycle.is_burst && cycle.calls <= calls
    };
    let joins_replicas = |stream: &Stream, cycle: Cycle| {
        reduction.op == Op::ReduceScatter
            && stream.group != reduction.group
            && cycle.calls > 1
            && calls.is_multiple_of(cycle.calls)
    };
    follows(Op::AllGather, &gathers_weights)
        .or_else(|| follows(Op::AllReduce, &joins_replicas))
        .unwrap_or(at)
}
