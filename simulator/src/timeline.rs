//! What each rank does and each host sends, as steps are played out.
//!
//! Steps are played only as far ahead as the agents read, so each queue here holds at most the
//! time between two reports and one step more.

use laggard_telemetry::sample::{Call, Op, Timing};
use std::collections::VecDeque;

#[derive(Clone, Copy, PartialEq)]
pub enum State {
    Computing,
    /// In a collective's kernel, which spins.
    Waiting,
    /// With no kernel to run.
    Idle,
}

/// A host's clock, against the job's time.
#[derive(Clone, Copy)]
pub struct Clock {
    /// What it reads when the job starts.
    pub start_s: f64,
    pub rate: f64,
}

impl Clock {
    pub fn read(self, time_s: f64) -> f64 {
        self.start_s + self.rate * time_s
    }
}

/// The calls of a rank that are numbered together.
#[derive(Clone, Copy, PartialEq)]
pub struct Series {
    pub group: u64,
    pub op: Op,
    pub peer: Option<u32>,
    pub group_size: Option<u32>,
}

#[derive(Default)]
pub struct RankTimeline {
    /// How far its compute stream has come.
    pub now_s: f64,
    /// The end of each stretch that the sensors have yet to pass, and what the GPU did in it.
    pub stretches: VecDeque<(f64, State)>,
    /// In the order of their ends, in which a real source tells of them.
    calls: VecDeque<Made>,
    /// Each series with its next sequence number.
    series: Vec<(Series, u32)>,
    latest_series: usize,
}

/// A call, kept small: a large job has millions in hand.
struct Made {
    end_s: f64,
    duration_s: f32,
    series: u32,
    seq: u32,
    bytes: f32,
}

impl RankTimeline {
    /// The next call that has finished by `time_s`.
    #[inline]
    pub fn finished_call(&mut self, time_s: f64, clock: Clock) -> Option<Call> {
        let made = self.calls.pop_front_if(|made| made.end_s <= time_s)?;
        let (Series { group, op, peer, group_size }, _) = self.series[made.series as usize];
        let duration_s = f64::from(made.duration_s);
        Some(Call {
            group,
            op,
            seq: made.seq.into(),
            bytes: Some(made.bytes as u64),
            peer,
            group_rank: None,
            group_size,
            timing: Timing::Finished {
                start_s: clock.read(made.end_s - duration_s),
                duration_s: clock.rate * duration_s,
            },
        })
    }

    /// Gives a call the next number of its series.
    #[inline]
    fn number(&mut self, series: Series, bytes: f64, (start_s, end_s): (f64, f64)) -> Made {
        let index = self.find(series);
        let seq = self.series[index].1;
        self.series[index].1 = seq.wrapping_add(1);
        let (duration_s, bytes) = ((end_s - start_s) as f32, bytes as f32);
        Made { end_s, duration_s, series: index as u32, seq, bytes }
    }

    /// The index of a series. Steps repeat, so the search starts from the latest.
    #[inline]
    fn find(&mut self, series: Series) -> usize {
        let mut likeliest_first =
            (self.latest_series..self.series.len()).chain(0..self.latest_series);
        self.latest_series =
            likeliest_first.find(|&index| self.series[index].0 == series).unwrap_or_else(|| {
                self.series.push((series, 0));
                self.series.len() - 1
            });
        self.latest_series
    }
}

/// Bytes that a host sends evenly from one time to another.
#[derive(Clone, Copy)]
pub struct Flow {
    pub start_s: f64,
    pub end_s: f64,
    pub bytes: f64,
}

pub struct Timeline {
    pub ranks: Vec<RankTimeline>,
    /// Each host's, in the order of their starts.
    pub flows: Vec<VecDeque<Flow>>,
    /// Without these, only the time is kept.
    pub keeps_activity: bool,
    pub keeps_calls: bool,
}

/// Adds `item` to a queue that is sorted by `key`. Nearly always it belongs at the back.
#[inline]
fn insert_sorted<T>(queue: &mut VecDeque<T>, item: T, key: impl Fn(&T) -> f64) {
    if queue.back().is_none_or(|last| key(last) <= key(&item)) {
        queue.push_back(item);
    } else {
        queue.insert(queue.partition_point(|other| key(other) <= key(&item)), item);
    }
}

impl Timeline {
    pub fn new(hosts: usize, ranks: usize, keeps_activity: bool, keeps_calls: bool) -> Self {
        let ranks = (0..ranks).map(|_| RankTimeline::default()).collect();
        Timeline { ranks, flows: vec![VecDeque::new(); hosts], keeps_activity, keeps_calls }
    }

    /// Where the rank is that has come least far.
    pub fn earliest_s(&self) -> f64 {
        self.ranks.iter().map(|rank| rank.now_s).fold(f64::INFINITY, f64::min)
    }

    /// Where the rank is that has come furthest.
    pub fn latest_s(&self) -> f64 {
        self.ranks.iter().map(|rank| rank.now_s).fold(0.0, f64::max)
    }

    /// Keeps a rank in `state` until `end_s`, if that is later than where it is.
    #[inline]
    pub fn until(&mut self, rank: usize, state: State, end_s: f64) {
        let rank = &mut self.ranks[rank];
        if end_s > rank.now_s {
            rank.now_s = end_s;
            match rank.stretches.back_mut() {
                Some(last) if last.1 == state => last.0 = end_s,
                _ if self.keeps_activity => rank.stretches.push_back((end_s, state)),
                _ => {}
            }
        }
    }

    #[inline]
    pub fn spend(&mut self, rank: usize, state: State, seconds: f64) {
        self.until(rank, state, self.ranks[rank].now_s + seconds);
    }

    /// Notes the next call of a series.
    #[inline]
    pub fn call(&mut self, rank: usize, series: Series, bytes: f64, (start_s, end_s): (f64, f64)) {
        if !self.keeps_calls {
            return;
        }
        let rank = &mut self.ranks[rank];
        let made = rank.number(series, bytes, (start_s, end_s));
        insert_sorted(&mut rank.calls, made, |made| made.end_s);
    }

    /// Notes many calls that all start at `start_s`, each with its series, bytes and end.
    pub fn calls_together(
        &mut self,
        rank: usize,
        start_s: f64,
        calls: impl Iterator<Item = (Series, f64, f64)>,
    ) {
        if !self.keeps_calls {
            return;
        }
        let rank = &mut self.ranks[rank];
        let number = |(series, bytes, end_s)| rank.number(series, bytes, (start_s, end_s));
        let mut made: Vec<Made> = calls.map(number).collect();
        made.sort_unstable_by(|a, b| a.end_s.total_cmp(&b.end_s));
        made.into_iter().for_each(|made| insert_sorted(&mut rank.calls, made, |made| made.end_s));
    }

    #[inline]
    pub fn flow(&mut self, host: usize, flow: Flow) {
        match self.flows[host].back_mut() {
            Some(last) if (last.start_s, last.end_s) == (flow.start_s, flow.end_s) => {
                last.bytes += flow.bytes
            }
            _ if self.keeps_activity => {
                insert_sorted(&mut self.flows[host], flow, |flow| flow.start_s)
            }
            _ => {}
        }
    }

    /// The first `survivors` ranks start afresh at `time_s`, and the rest idle from now on.
    pub fn restart(&mut self, survivors: usize, time_s: f64) {
        for rank in 0..self.ranks.len() {
            self.until(rank, State::Idle, if rank < survivors { time_s } else { f64::INFINITY });
            self.ranks[rank].series.iter_mut().for_each(|(_, next_seq)| *next_seq = 0);
        }
    }
}
