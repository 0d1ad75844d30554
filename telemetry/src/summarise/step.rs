//! Splits one step of one rank into its own time and its calls', place by place.

use crate::report::Places;
use crate::sample::Op;

/// At most this share of a step's own time is made up from earlier steps, where calls were lost.
const MAX_MENDED_SHARE: f32 = 0.5;
/// A gap of under this share of a step is a launch, and no compute.
const QUEUED_SHARE: f32 = 0.001;

/// A finished call that waits for its step to end.
#[derive(Clone, Copy)]
pub struct StepCall {
    pub start_s: f64,
    pub end_s: f64,
    pub seq: u64,
    /// Its stream's `count` with it, or zero for a call that has no beat.
    pub count: u64,
    pub bytes: f32,
    /// The calls that went unseen just before it.
    pub lost: u16,
    /// An index into the rank's streams.
    pub stream: u8,
    pub op: Op,
    pub is_large: bool,
    /// The step that its source says it ends, if it is the last of one.
    pub ends_step: Option<u64>,
}

/// Seconds in one step, or summed over several.
#[derive(Clone, Copy, Default)]
pub struct StepTimes {
    pub wall_s: f32,
    pub own_s: f32,
    pub exchange_s: f32,
    pub calls: u32,
    pub gaps_s: [f32; Places::COUNT],
    pub arrivals_s: [f32; Places::COUNT],
    /// See [`crate::report::Track::layout`]. `None` for a step with unusual calls, as in evaluation.
    pub layout: Option<u32>,
}

impl StepTimes {
    pub fn add(&mut self, next: &StepTimes) {
        let is_first = self.calls == 0;
        self.layout = next.layout.filter(|_| is_first || self.layout == next.layout);
        self.wall_s += next.wall_s;
        self.own_s += next.own_s;
        self.exchange_s += next.exchange_s;
        self.calls = self.calls.saturating_add(next.calls);
        for place in 0..Places::COUNT {
            self.gaps_s[place] += next.gaps_s[place];
            self.arrivals_s[place] += next.arrivals_s[place];
        }
    }

    pub fn places(&self) -> Places {
        let share = |seconds: f32| (seconds / self.wall_s * f32::from(u16::MAX) + 0.5) as u16;
        Places { gaps: self.gaps_s.map(share), arrivals: self.arrivals_s.map(share) }
    }
}

/// The way to one large call.
#[derive(Clone, Copy)]
struct Slot {
    /// `None` where a lost call may lie in it.
    gap_s: Option<f32>,
    arrival_s: f32,
    op: Op,
}

/// Measures a rank's steps, one after another.
#[derive(Default)]
pub struct StepMeter {
    slots: Vec<Slot>,
    /// The latest sure gap in each slot of the usual step.
    usual_gaps_s: Vec<Option<f32>>,
    last_slots: usize,
}

impl StepMeter {
    /// `calls` ended from `from_s` to `to_s`. `None` if too much of the step was lost.
    pub fn measure(&mut self, calls: &mut [StepCall], from_s: f64, to_s: f64) -> Option<StepTimes> {
        calls.sort_by(|a, b| a.start_s.total_cmp(&b.start_s));
        let mut times = StepTimes { wall_s: (to_s - from_s) as f32, ..StepTimes::default() };
        let all_small = !calls.iter().any(|call| call.is_large);
        let (mut busy_until_s, mut gap_s, mut lost_any) = (from_s, 0.0, false);
        // For each stream, the slot after its latest call.
        let mut after_last = [0; crate::wire::MAX_STREAMS];
        self.slots.clear();
        for call in calls.iter() {
            gap_s += (call.start_s - busy_until_s).max(0.0) as f32;
            if call.op.is_point_to_point() || call.op == Op::AllToAll {
                times.exchange_s += (call.end_s - call.start_s.max(busy_until_s)).max(0.0) as f32;
            }
            busy_until_s = busy_until_s.max(call.end_s);
            times.calls += 1;
            if call.is_large || all_small {
                let arrival_s = (call.start_s - from_s).max(0.0) as f32;
                let slot = Slot { gap_s: Some(std::mem::take(&mut gap_s)), arrival_s, op: call.op };
                self.slots.extend(std::iter::repeat_n(slot, usize::from(call.lost) + 1));
                let after = &mut after_last[usize::from(call.stream)];
                if call.lost > 0 {
                    self.slots[*after..].iter_mut().for_each(|slot| slot.gap_s = None);
                    (times.calls, lost_any) = (times.calls + u32::from(call.lost), true);
                }
                *after = self.slots.len();
            }
        }

        let is_usual = self.learn();
        let sure_s: f32 = self.slots.iter().filter_map(|slot| slot.gap_s).sum();
        if lost_any {
            self.mend(is_usual)?;
        }
        // Reductions that were queued behind the step's last call belong to the step before.
        let is_queued = |slot: &&Slot| {
            matches!(slot.op, Op::AllReduce | Op::ReduceScatter)
                && slot.gap_s <= Some(QUEUED_SHARE * times.wall_s)
        };
        let slots = &self.slots;
        let queued = slots.iter().take(slots.len().saturating_sub(1)).take_while(is_queued).count();
        for (at, slot) in slots.iter().enumerate() {
            let place = place_of(at.saturating_sub(queued), slots.len() - queued);
            times.gaps_s[place] += slot.gap_s?;
            times.arrivals_s[place..].fill(slot.arrival_s);
        }
        times.own_s = (times.gaps_s.iter().sum::<f32>() + gap_s).min(times.wall_s);
        times.exchange_s = times.exchange_s.min(times.wall_s - times.own_s);
        times.layout = is_usual.then(|| layout(&slots[queued..]));
        (sure_s + gap_s >= (1.0 - MAX_MENDED_SHARE) * times.own_s).then_some(times)
    }

    /// Whether this step has the usual number of slots: the latest that came twice running.
    fn learn(&mut self) -> bool {
        let count = self.slots.len();
        if std::mem::replace(&mut self.last_slots, count) == count || self.usual_gaps_s.is_empty() {
            if self.usual_gaps_s.len() != count {
                self.usual_gaps_s = vec![None; count];
            }
        } else if self.usual_gaps_s.len() != count {
            return false;
        }
        for (usual_s, slot) in self.usual_gaps_s.iter_mut().zip(&self.slots) {
            *usual_s = slot.gap_s.or(*usual_s);
        }
        true
    }

    /// A lost call's time would pass for the rank's own, so gaps that may hold one are taken from
    /// the latest step in which they were sure.
    fn mend(&mut self, is_usual: bool) -> Option<()> {
        for (slot, usual_s) in self.slots.iter_mut().zip(&self.usual_gaps_s) {
            slot.gap_s = slot.gap_s.or(*usual_s);
        }
        is_usual.then_some(())
    }
}

fn place_of(slot: usize, slots: usize) -> usize {
    match slot.checked_sub(Places::SINGLE) {
        None => slot,
        Some(later) => {
            Places::SINGLE + later * (Places::COUNT - Places::SINGLE) / (slots - Places::SINGLE)
        }
    }
}

/// The number of slots, and the kinds of the first two calls. Never zero.
fn layout(slots: &[Slot]) -> u32 {
    // A send and a receive that are launched together start in either order.
    let kind = |slot: &Slot| if slot.op == Op::Recv { Op::Send } else { slot.op } as u32;
    slots.iter().take(2).fold(slots.len() as u32, |layout, slot| layout << 4 | kind(slot)) << 1 | 1
}
