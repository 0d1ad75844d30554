//! Gathers a rank's steps into rows, and numbers them in each of its groups.

use super::step::{StepCall, StepMeter, StepTimes};
use super::stream::Stream;
use crate::report::{Places, Track};
use crate::sample::Op;
use crate::wire::MAX_STREAMS;

/// Rows last about this long or more, which bounds a report however fast the steps come.
const MIN_ROW_S: f32 = 0.2;
/// The steps in a row change only once its length has left this range.
const KEPT_ROW_S: std::ops::Range<f32> = 0.15..0.5;
/// Rows with places lie about this far apart or more, which keeps them under 40 bytes a second.
const MIN_PLACES_APART_S: f32 = 0.8;
const MAX_STEPS_IN_ROW: u64 = 1 << 14;
/// The most rows in one report. Steps beyond that wait for the next.
const MAX_ROWS: usize = 128;
/// The groups that give rows. The analyzer picks the one that holds the rank's peers.
const MAX_TRACKS: usize = 5;
/// The weight of one step in the running mean of their lengths.
const STEP_WEIGHT: f32 = 1.0 / 16.0;

/// Where one stream stood at the ends of steps.
#[derive(Clone, Default)]
pub struct Lane {
    /// Its last call before the end of the latest step, and before that of the latest row.
    seq: Option<u64>,
    row_seq: Option<u64>,
    last_span: u64,
    /// How far `seq` rises in a step: the latest rise that came twice running.
    seqs_per_step: u64,
    /// The steps in which it had a call, less those in which it had none.
    presence: u8,
    pub step_bytes: f32,
    /// Unbroken rows since the last report, and when they ended.
    run: Option<(Track, f64)>,
}

/// [`Lane::presence`] stops here, so a stream that falls out of use is noticed in as many steps.
const MAX_PRESENCE: u8 = 4;

impl Lane {
    /// Whether it has a call in every step, give or take a lost one.
    pub fn is_regular(&self, steps: u64) -> bool {
        u64::from(self.presence) >= steps.min((MAX_PRESENCE - 1).into())
    }
}

#[derive(Default)]
pub struct Rows {
    /// Whether rows are numbered by the source's steps, and not by calls. Then no logging or
    /// evaluation can pass for a step, and the stages of a pipeline line up with no collective.
    pub counts_steps: bool,
    meter: StepMeter,
    /// By the index of the rank's streams.
    pub lanes: Vec<Lane>,
    /// The end of the latest step.
    end_s: Option<f64>,
    pub steps: u64,
    step_s: f32,
    steps_in_row: u64,
    row: StepTimes,
    rows: usize,
    /// Runs that were broken off since the last report.
    finished: Vec<(Track, f64)>,
}

impl Rows {
    pub fn is_full(&self) -> bool {
        self.rows >= MAX_ROWS
    }

    /// Takes the calls up to the end of a step, which is that of `last`. Unless they are `whole`,
    /// from the end of the step before, they only show where the next begins.
    pub fn end_step(
        &mut self,
        streams: &[Stream],
        calls: &mut [StepCall],
        last: StepCall,
        whole: bool,
    ) {
        let from_s = self.end_s.replace(last.end_s).filter(|&from_s| whole && from_s < last.end_s);
        let step = last.ends_step.filter(|_| self.counts_steps);
        self.follow(streams.len(), calls, step, from_s.is_some());
        if !whole {
            // What was taken for a step until now may not have been one.
            self.step_s = 0.0;
            self.lanes.iter_mut().for_each(|lane| lane.seqs_per_step = 0);
        }
        let Some(times) = from_s.and_then(|from_s| self.meter.measure(calls, from_s, last.end_s))
        else {
            return self.start_row();
        };
        self.row.add(&times);
        self.pace(times.wall_s);
        let seqs_per_step = self.lanes[usize::from(last.stream)].seqs_per_step.max(1);
        let number = last.ends_step.unwrap_or(last.seq / seqs_per_step);
        if number % self.steps_in_row == self.steps_in_row - 1 {
            let apart = (MIN_PLACES_APART_S / (self.step_s * self.steps_in_row as f32)) as u64;
            let with_places =
                (number / self.steps_in_row).is_multiple_of(apart.clamp(1, 8).next_power_of_two());
            for stream in self.tracked(streams, last.stream.into()) {
                self.add_row(&streams[stream], stream, last.end_s, with_places);
            }
            self.rows += 1;
            self.start_row();
        }
    }

    fn follow(&mut self, streams: usize, calls: &[StepCall], step: Option<u64>, whole: bool) {
        self.lanes.resize_with(streams, Lane::default);
        let mut seen = [(None, 0.0); MAX_STREAMS];
        for call in calls {
            let (seq, bytes) = &mut seen[usize::from(call.stream)];
            *bytes += call.bytes;
            // A small call beside a stream's large ones comes in some steps only.
            if call.count > 0 {
                *seq = step.or(Some(call.seq).max(*seq));
            }
        }
        self.steps += 1;
        for (lane, (seq, bytes)) in self.lanes.iter_mut().zip(seen) {
            let Some(seq) = seq else {
                lane.presence = lane.presence.saturating_sub(1);
                continue;
            };
            lane.presence = (lane.presence + 1).min(MAX_PRESENCE);
            let span = lane.seq.replace(seq).filter(|_| whole).map(|last| seq.saturating_sub(last));
            if let Some(span) = span
                && (std::mem::replace(&mut lane.last_span, span) == span || lane.seqs_per_step == 0)
            {
                (lane.seqs_per_step, lane.step_bytes) = (span, bytes);
            }
        }
    }

    /// Follows the length of a step, which a stall hardly moves, and sets the steps in a row.
    fn pace(&mut self, wall_s: f32) {
        self.step_s = match self.step_s {
            0.0 => wall_s,
            step_s if 2.0 * wall_s < step_s => wall_s,
            step_s => step_s + (wall_s.min(2.0 * step_s) - step_s) * STEP_WEIGHT,
        };
        if !KEPT_ROW_S.contains(&(self.step_s * self.steps_in_row as f32)) {
            let steps = ((MIN_ROW_S / self.step_s).ceil() as u64).clamp(1, MAX_STEPS_IN_ROW);
            self.steps_in_row = steps.next_power_of_two();
        }
    }

    fn start_row(&mut self) {
        self.row = StepTimes::default();
        self.lanes.iter_mut().for_each(|lane| lane.row_seq = lane.seq);
    }

    /// One stream for each group. Members must choose alike, so it goes by size and kind.
    fn tracked(&self, streams: &[Stream], marker: usize) -> Vec<usize> {
        let has_rows = |&at: &usize| {
            self.lanes[at].is_regular(self.steps)
                && (!streams[at].op.is_point_to_point() || at == marker || self.counts_steps)
        };
        let mut chosen: Vec<usize> = (0..streams.len()).filter(has_rows).collect();
        chosen.sort_by_key(|&at| {
            let Stream { group, op, .. } = streams[at];
            (group, self.counts_steps && op.is_point_to_point(), !streams[at].has_large_calls(), op)
        });
        chosen.dedup_by_key(|at| streams[*at].group);
        // Groups of replicas meet least often.
        chosen.sort_by_key(|&at| (streams[at].op == Op::AllToAll, self.lanes[at].seqs_per_step));
        chosen.truncate(MAX_TRACKS);
        chosen
    }

    fn add_row(&mut self, stream: &Stream, index: usize, end_s: f64, with_places: bool) {
        let (lane, row) = (&mut self.lanes[index], &self.row);
        let Some((from_seq, seq)) = lane.row_seq.zip(lane.seq).filter(|(from, to)| from < to)
        else {
            return;
        };
        let layout = row.layout.filter(|_| with_places);
        let is_broken = |(track, _): &mut (Track, f64)| {
            let spans = track.spans.iter().map(|&span| u64::from(span));
            spans.fold(track.from_seq, u64::wrapping_add) != from_seq
                || layout.is_some_and(|layout| ![Places::NO_LAYOUT, layout].contains(&track.layout))
        };
        self.finished.extend(lane.run.take_if(is_broken));
        let (track, run_end_s) = lane.run.get_or_insert_with(|| {
            // Neighbours in a pipeline would not agree on sends or receives.
            let is_any = self.counts_steps && stream.op.is_point_to_point();
            let op = if is_any { Op::Other } else { stream.op }.into();
            let (group, group_size) = (stream.group, stream.group_size);
            (
                Track {
                    group,
                    op,
                    group_size,
                    from_seq,
                    layout: Places::NO_LAYOUT,
                    ..Track::default()
                },
                end_s,
            )
        });
        *run_end_s = end_s;
        let whole = |seqs: u64| u32::try_from(seqs).unwrap_or(u32::MAX);
        track.seqs_per_step = whole(lane.seqs_per_step);
        track.stride = whole(lane.seqs_per_step.saturating_mul(self.steps_in_row));
        if let Some(layout) = layout {
            track.layout = layout;
            track.place_rows.push(track.spans.len() as u32);
            track.places.extend(row.places().to_bytes());
        }
        let us = |seconds: f32| (f64::from(seconds) * 1e6) as u64;
        track.spans.push(whole(seq - from_seq));
        track.own_us.push(us(row.own_s));
        track.exchange_us.push(us(row.exchange_s));
        track.collective_us.push(us(row.wall_s - row.own_s - row.exchange_s));
        track.calls.push(row.calls);
    }

    /// The rows finished since the last cut.
    pub fn cut(&mut self, now_s: f64) -> Vec<Track> {
        self.rows = 0;
        self.finished.extend(self.lanes.iter_mut().filter_map(|lane| lane.run.take()));
        let aged = |(track, end_s): (Track, f64)| Track {
            age_s: (now_s - end_s).clamp(0.0, 1e9) as f32,
            ..track
        };
        let too_many = self.finished.len().saturating_sub(MAX_STREAMS);
        self.finished.drain(..).skip(too_many).map(aged).collect()
    }
}
