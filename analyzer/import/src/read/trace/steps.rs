//! Cuts one trace into its steps, and says where the time of each went.

use super::events::{Arguments, Events, Interval, Span};
use crate::waits::Spent;
use foldhash::HashMap;
use laggard_telemetry::sample::Op;

/// One `ProfilerStep`, or a whole trace that has none. Times are seconds on the host's clock.
pub struct Step {
    pub number: Option<u64>,
    /// On the CPU, which runs ahead of the GPU.
    pub from_s: f64,
    pub to_s: f64,
    /// On the CPU or on the GPU, whichever took longer.
    pub length_s: f64,
    /// In the order in which the program made them.
    pub calls: Vec<TracedCall>,
    pub spent: Spent,
}

pub struct TracedCall {
    pub start_s: f64,
    pub duration_s: f64,
    pub op: Op,
    pub lane: Option<u64>,
    pub arguments: Arguments,
}

/// A set of moments, as intervals that are apart and in order.
struct Cover(Vec<Interval>);

impl Cover {
    fn new(mut intervals: Vec<Interval>) -> Cover {
        intervals.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
        intervals.dedup_by(|next, kept| {
            let joins = next.0 <= kept.1;
            kept.1 = if joins { kept.1.max(next.1) } else { kept.1 };
            joins
        });
        Cover(intervals)
    }

    fn and(&self, more: impl Iterator<Item = Interval>) -> Cover {
        Cover::new(self.0.iter().copied().chain(more).collect())
    }

    fn within(&self, (from, to): Interval) -> f64 {
        let rest = &self.0[self.0.partition_point(|interval| interval.1 <= from)..];
        let inside = rest.iter().take_while(|interval| interval.0 < to);
        inside.fold(0.0, |sum, interval| sum + interval.1.min(to) - interval.0.max(from))
    }
}

/// Each holds the one before, so that a moment counts once: a call behind which the rank works is
/// no wait, and a batch that comes while the GPU has work is not late.
struct Layers {
    work: Cover,
    and_calls: Cover,
    and_loader: Cover,
    has_gpu: bool,
    has_loader: bool,
}

impl Layers {
    fn new(events: &mut Events) -> Layers {
        let (has_gpu, has_loader) = (!events.gpu_work.is_empty(), !events.loading.is_empty());
        let calls = Cover::new(events.spans.iter().map(|it| (it.start_us, end_us(it))).collect());
        let is_on_cpu = !has_gpu && events.spans.iter().all(|span| span.lane.is_none());
        let work = Cover::new(match is_on_cpu {
            true => work_behind_calls(events, &calls),
            false => std::mem::take(&mut events.gpu_work),
        });
        let and_calls = work.and(calls.0.iter().copied());
        let and_loader = and_calls.and(events.loading.iter().copied());
        Layers { work, and_calls, and_loader, has_gpu, has_loader }
    }

    fn spent(&self, window: Interval) -> Spent {
        let [work_s, and_calls_s, and_loader_s] =
            [&self.work, &self.and_calls, &self.and_loader].map(|it| it.within(window) / 1e6);
        Spent {
            waiting_s: and_calls_s - work_s,
            loader_s: (self.has_gpu || self.has_loader).then_some(and_loader_s - and_calls_s),
            kernels_s: self.has_gpu.then_some(work_s),
            idle_s: self.has_gpu.then_some((window.1 - window.0) / 1e6 - and_loader_s),
        }
    }
}

/// When a program on the CPU worked while a call was open. Only a call's end unblocks it, so it was
/// at work from the latest such end until it made its next call.
fn work_behind_calls(events: &Events, calls: &Cover) -> Vec<Interval> {
    let mut ends_us: Vec<f64> = events.spans.iter().map(end_us).collect();
    ends_us.sort_unstable_by(f64::total_cmp);
    let before = |&made_us: &f64| {
        let open = calls.0.get(calls.0.partition_point(|open| open.1 <= made_us))?;
        let ended = &ends_us[..ends_us.partition_point(|&end_us| end_us <= made_us)];
        let from_us = ended.last().map_or(open.0, |end_us| end_us.max(open.0));
        (from_us < made_us).then_some((from_us, made_us))
    };
    events.dispatches.iter().filter_map(before).collect()
}

fn end_us(span: &Span) -> f64 {
    span.start_us + span.duration_us
}

/// When the program made each of the spans' calls. `None` if that was before the trace began.
fn made_us(events: &Events) -> Vec<Option<f64>> {
    let mut launched: HashMap<u64, Option<f64>> =
        events.spans.iter().filter_map(|span| Some((span.correlation?, None))).collect();
    for &(id, time_us) in &events.launches {
        launched.entry(id).and_modify(|known| *known = Some(time_us));
    }
    let known = |span: &Span| {
        let enqueued = || Some(events.enqueued.get(&span.external_id?)?.0);
        span.correlation.and_then(|id| launched[&id]).or_else(enqueued)
    };
    // Up to the first call whose making was seen, the GPU works off what it had been given before.
    let first = events.spans.iter().position(|span| known(span).is_some()).unwrap_or(0);
    let made = |(at, span): (usize, &Span)| known(span).or((at >= first).then_some(span.start_us));
    events.spans.iter().enumerate().map(made).collect()
}

/// The steps in order of time. A call belongs to the step that made it, whenever it ran.
pub fn of(events: &mut Events) -> Vec<Step> {
    // gloo in an NCCL job carries control messages, on the CPU, which runs ahead of the GPU.
    if events.spans.iter().any(|span| span.lane.is_some()) {
        events.spans.retain(|span| span.lane.is_some());
    }
    events.spans.sort_by(|a, b| a.start_us.total_cmp(&b.start_us));
    let layers = Layers::new(events);
    let mut made: Vec<_> = made_us(events).into_iter().zip(&events.spans).collect();
    made.sort_by(|a, b| a.0.unwrap_or(f64::MIN).total_cmp(&b.0.unwrap_or(f64::MIN)));

    let mut marks: Vec<_> = events.steps.iter().map(|&(step, time)| (Some(step), time)).collect();
    marks.sort_by(|a, b| a.1.0.total_cmp(&b.1.0));
    marks.dedup_by_key(|mark| mark.0);
    let seen = &layers.and_loader.0;
    if let ([], Some(first), Some(last)) = (&marks[..], seen.first(), seen.last()) {
        let from_us = made.iter().find_map(|made| made.0).map_or(first.0, |us| us.min(first.0));
        marks.push((None, (from_us, last.1)));
    }
    let first_made_from = |time_us: f64| made.partition_point(|made| made.0 < Some(time_us));
    let last_end_us = |made: &[(_, &Span)]| made.iter().map(|it| end_us(it.1)).reduce(f64::max);
    let seconds = |us: f64| events.base_ns / 1e9 + us / 1e6;

    // A step's time runs up to the end of its last call, which is one moment on all ranks.
    let Some(&(_, (begin_us, _))) = marks.first() else { return Vec::new() };
    let earlier_us = last_end_us(&made[..first_made_from(begin_us)]);
    let mut since_us = earlier_us.map_or(begin_us, |us| us.max(begin_us));
    let step = |(at, &(number, (from_us, to_us))): (usize, &(Option<u64>, Interval))| {
        let until = marks.get(at + 1).map_or(made.len(), |next| first_made_from(next.1.0));
        let own = &made[first_made_from(from_us)..until];
        let window = (since_us, last_end_us(own).map_or(since_us, |us| us.max(since_us)));
        since_us = window.1;
        let call = |&(_, span): &(_, &Span)| {
            let own = Some(span.arguments).filter(|own| own.op.is_some() || own.group.is_some());
            let enqueued = || Some(events.enqueued.get(&span.external_id?)?.1);
            let arguments = own.or_else(enqueued).unwrap_or(span.arguments);
            TracedCall {
                start_s: seconds(span.start_us),
                duration_s: span.duration_us / 1e6,
                op: arguments.op.unwrap_or(match span.op {
                    Op::Send if events.has_all_to_all && !events.has_exchanges => Op::AllToAll,
                    op => op,
                }),
                lane: span.lane,
                arguments,
            }
        };
        Step {
            number,
            from_s: seconds(from_us),
            to_s: seconds(to_us),
            length_s: (to_us - from_us).max(window.1 - window.0) / 1e6,
            calls: own.iter().map(call).collect(),
            spent: layers.spent(window),
        }
    };
    marks.iter().enumerate().map(step).collect()
}
