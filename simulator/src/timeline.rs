//! What each rank does and each host sends, as steps are played out.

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

/// A communicator's kind and number.
pub type Group = (u8, usize);

#[derive(Default)]
pub struct RankTimeline {
    pub now_s: f64,
    /// The end of each stretch that the sensors have yet to pass, and what the GPU did in it.
    pub stretches: VecDeque<(f64, State)>,
    calls: VecDeque<Made>,
    streams: Vec<Stream>,
}

struct Stream {
    group: u64,
    op: Op,
    peer: Option<u32>,
    bytes: u64,
    next_seq: u64,
}

/// A call, kept small: a large job has millions in hand.
struct Made {
    stream: u32,
    duration_s: f32,
    start_s: f64,
}

impl RankTimeline {
    /// The next call that has finished by `time_s`, on a clock that is `clock_s` ahead.
    pub fn finished_call(&mut self, time_s: f64, clock_s: f64) -> Option<Call> {
        let made =
            self.calls.pop_front_if(|made| made.start_s + f64::from(made.duration_s) <= time_s)?;
        let stream = &mut self.streams[made.stream as usize];
        stream.next_seq += 1;
        Some(Call {
            group: stream.group,
            op: stream.op,
            seq: stream.next_seq - 1,
            bytes: Some(stream.bytes),
            peer: stream.peer,
            group_rank: None,
            group_size: None,
            timing: Timing::Finished {
                start_s: made.start_s + clock_s,
                duration_s: made.duration_s.into(),
            },
        })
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
    pub flows: Vec<Vec<Flow>>,
    /// Without these, only the time is kept.
    pub keeps_activity: bool,
    pub keeps_calls: bool,
}

impl Timeline {
    pub fn new(hosts: usize, ranks: usize, keeps_activity: bool, keeps_calls: bool) -> Self {
        let ranks = (0..ranks).map(|_| RankTimeline::default()).collect();
        Timeline { ranks, flows: vec![Vec::new(); hosts], keeps_activity, keeps_calls }
    }

    /// Keeps a rank in `state` until `end_s`, if that is later than where it is.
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

    pub fn spend(&mut self, rank: usize, state: State, seconds: f64) {
        self.until(rank, state, self.ranks[rank].now_s + seconds);
    }

    pub fn call(
        &mut self,
        rank: usize,
        stream: (Group, Op, Option<u32>),
        bytes: f64,
        (start_s, end_s): (f64, f64),
    ) {
        if !self.keeps_calls {
            return;
        }
        let rank = &mut self.ranks[rank];
        let ((kind, number), op, peer) = stream;
        let group = (u64::from(kind) << 32 | number as u64).wrapping_mul(0xff51_afd7_ed55_8ccd);
        let is_it = |known: &Stream| (known.group, known.op, known.peer) == (group, op, peer);
        let stream = rank.streams.iter().position(is_it).unwrap_or_else(|| {
            rank.streams.push(Stream { group, op, peer, bytes: bytes as u64, next_seq: 0 });
            rank.streams.len() - 1
        });
        let duration_s = (end_s - start_s) as f32;
        rank.calls.push_back(Made { stream: stream as u32, start_s, duration_s });
    }

    pub fn flow(&mut self, host: usize, flow: Flow) {
        match self.flows[host].last_mut() {
            Some(last) if (last.start_s, last.end_s) == (flow.start_s, flow.end_s) => {
                last.bytes += flow.bytes
            }
            _ if self.keeps_activity => self.flows[host].push(flow),
            _ => {}
        }
    }
}
