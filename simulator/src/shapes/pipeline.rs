//! Pipelines, on Megatron's schedules. Each host is one stage, which its GPUs share.
//!
//! A stage makes forward passes until it has a set number in flight, and from then on one backward
//! pass for each. Its n-th pass in a direction takes the result of its neighbour's n-th. In an
//! interleaved pipeline the last stage hands each micro-batch back to the first, for the next chunk.

use super::{BACKWARD, FORWARD};
use crate::LookAlike;
use crate::step::{Mode, Step};
use crate::timeline::Flow;
use crate::transfer::{Communicator, LATENCY_S, Link, Members, Purpose};
use laggard_telemetry::sample::Op;
use std::collections::VecDeque;

/// The share of a step that buffered sends take.
const BUFFERED_SENDS: f64 = 0.01;

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Forward,
    Backward,
}

#[derive(Clone, Copy, PartialEq)]
enum Sends {
    /// The sender waits while the bytes move, whether or not the receiver is ready.
    Buffered,
    /// The sender computes on, and the bytes move once the receiver is ready too.
    Overlapped,
}

#[derive(Clone, Copy)]
struct Schedule {
    stages: usize,
    chunks: usize,
    microbatches: usize,
    sends: Sends,
    mode: Mode,
}

/// Each array has the forward and the backward direction.
#[derive(Clone, Default)]
struct Stage {
    passes_made: [usize; 2],
    /// When each result that waits for this stage was handed over.
    inputs_s: [VecDeque<f64>; 2],
    /// When its latest receive ended, which freed the sender's stream.
    received_s: [f64; 2],
}

pub fn one_forward_one_backward(step: &mut Step, mode: Mode, stages: usize) {
    let microbatches = (2 * stages).clamp(4, 8);
    Schedule { stages, chunks: 1, microbatches, sends: Sends::Buffered, mode }.play(step);
}

pub fn interleaved(step: &mut Step, mode: Mode, stages: usize, chunks: usize, microbatches: usize) {
    let (chunks, microbatches) = (chunks.max(1), microbatches.max(1).next_multiple_of(stages));
    Schedule { stages, chunks, microbatches, sends: Sends::Overlapped, mode }.play(step);
}

impl Schedule {
    fn play(self, step: &mut Step) {
        for replica in 0..step.spec.hosts.len() / self.stages {
            let mut stages = vec![Stage::default(); self.stages];
            let mut advanced = true;
            while std::mem::take(&mut advanced) {
                for stage in 0..self.stages {
                    advanced |= self.try_pass(step, replica * self.stages, &mut stages, stage);
                }
            }
        }
        if self.mode == Mode::Training {
            step.reduce_and_gather(self.stages * step.spec.gpus_per_host);
        }
    }

    /// The direction of a stage's next pass, if it has one left.
    fn next(self, stage: usize, [forward, backward]: [usize; 2]) -> Option<Direction> {
        let (total, after) = (self.microbatches * self.chunks, self.stages - 1 - stage);
        let warm_up =
            if self.chunks == 1 { after } else { 2 * after + (self.chunks - 1) * self.stages };
        match self.mode {
            Mode::Evaluation => (forward < total).then_some(Direction::Forward),
            _ if forward < total && forward - backward <= warm_up => Some(Direction::Forward),
            _ => (backward < total).then_some(Direction::Backward),
        }
    }

    /// The stages that a stage's pass `number` in a direction takes from and hands to.
    fn neighbours(self, stage: usize, direction: Direction, number: usize) -> [Option<usize>; 2] {
        let (last, lap) = (self.stages - 1, number / self.stages % self.chunks);
        let (before, after) = ((stage + last) % self.stages, (stage + 1) % self.stages);
        let (entry, exit, from, to) = match direction {
            Direction::Forward => (0, last, before, after),
            Direction::Backward => (last, 0, after, before),
        };
        let (is_start, is_end) =
            (stage == entry && lap == 0, stage == exit && lap + 1 == self.chunks);
        [(!is_start).then_some(from), (!is_end).then_some(to)]
    }

    /// The passes in each direction that a step has room for, with the bubble.
    fn slots(self) -> f64 {
        (self.microbatches * self.chunks + self.stages - 1) as f64
    }

    /// Makes a stage's next pass if its input is there. The replica starts at `first_host`.
    fn try_pass(
        self,
        step: &mut Step,
        first_host: usize,
        stages: &mut [Stage],
        stage: usize,
    ) -> bool {
        let Some(direction) = self.next(stage, stages[stage].passes_made) else { return false };
        let (way, host) = (direction as usize, first_host + stage);
        let [from, to] = self.neighbours(stage, direction, stages[stage].passes_made[way]);
        if let Some(from) = from {
            let Some(sent_s) = stages[stage].inputs_s[way].pop_front() else { return false };
            let hop = Hop { schedule: self, direction, from: first_host + from, to: host };
            stages[stage].received_s[way] =
                hop.receive(step, sent_s, stages[stage].received_s[way]);
        }
        self.compute(step, host, direction);
        if let Some(to) = to {
            let hop = Hop { schedule: self, direction, from: host, to: first_host + to };
            stages[to].inputs_s[way].push_back(hop.hand_over(step));
        }
        stages[stage].passes_made[way] += 1;
        true
    }

    fn compute(self, step: &mut Step, host: usize, direction: Direction) {
        let (stage, exchanges) = (host % self.stages, step.model.exchange_share);
        let heavy = step.spec.look_alike(|like| match like {
            LookAlike::HeavyLastStage(forward, backward) if stage + 1 == self.stages => {
                Some([forward, backward][direction as usize])
            }
            _ => None,
        });
        let work = step.compute_share(exchanges + step.spec.transfer_share) / self.slots()
            * [FORWARD, BACKWARD][direction as usize];
        let ranks = ranks_of(step, host);
        step.compute(ranks, work * heavy.unwrap_or(1.0) * step.model.role_loads[stage]);
        if ranks.count > 1 {
            let group = Communicator::new(Purpose::Tensor, ranks);
            step.collective(&group, Op::AllReduce, exchanges / self.slots() / 2.0);
        }
    }
}

fn ranks_of(step: &Step, host: usize) -> Members {
    Members::neighbours(host * step.spec.gpus_per_host, step.spec.gpus_per_host)
}

/// A result's way from one host to another. Each GPU sends its part to the same GPU there.
struct Hop {
    schedule: Schedule,
    direction: Direction,
    from: usize,
    to: usize,
}

impl Hop {
    fn bytes(&self, step: &Step) -> f64 {
        let share = match self.schedule.sends {
            Sends::Buffered => BUFFERED_SENDS,
            Sends::Overlapped => step.model.exchange_share / 2.0,
        };
        step.bytes_for(Link::Network, share / self.schedule.slots())
    }

    /// Notes one GPU's send or receive.
    fn note(&self, step: &mut Step, op: Op, gpu: usize, times: (f64, f64)) {
        let (per_host, Schedule { stages, chunks, .. }) = (step.spec.gpus_per_host, self.schedule);
        // Two interleaved stages send both ways in both directions, so each direction has a group.
        let is_apart = stages == 2 && chunks > 1 && self.direction == Direction::Backward;
        let purpose = if is_apart { Purpose::PipelineBackward } else { Purpose::Pipeline };
        let first = (self.from - self.from % stages) * per_host + gpu;
        let group = Communicator::new(purpose, Members { first, stride: per_host, count: stages });
        let (own, other) = if op == Op::Send { (self.from, self.to) } else { (self.to, self.from) };
        let series = step.series(&group, op, Some(other * per_host + gpu));
        step.timeline.call(own * per_host + gpu, series, self.bytes(step), times);
    }

    /// Moves the bytes of sends that started at `sent_s`, from `start_s`. Says when they end.
    fn transfer(&self, step: &mut Step, sent_s: f64, start_s: f64) -> f64 {
        let (per_host, bytes) = (step.spec.gpus_per_host, self.bytes(step));
        let jitter = step.jitter();
        let end_s =
            start_s + step.pair_time_s(self.from * per_host, self.to * per_host, bytes * jitter);
        step.timeline.flow(self.from, Flow { start_s, end_s, bytes: bytes * per_host as f64 });
        if step.timeline.keeps_calls {
            (0..per_host).for_each(|gpu| self.note(step, Op::Send, gpu, (sent_s, end_s)));
        }
        end_s
    }

    /// The sender's part. Says when the receiver can have the result.
    fn hand_over(&self, step: &mut Step) -> f64 {
        let senders = ranks_of(step, self.from);
        let ready_s = step.now_s(senders.first);
        if self.schedule.sends == Sends::Overlapped {
            return ready_s;
        }
        let end_s = self.transfer(step, ready_s, ready_s);
        step.wait(senders, end_s);
        end_s
    }

    /// The receiver's part, for a result that was handed over at `sent_s` on a stream that was busy
    /// until `free_s`. Says when it has arrived.
    fn receive(&self, step: &mut Step, sent_s: f64, free_s: f64) -> f64 {
        let receivers = ranks_of(step, self.to);
        let arrival_s = match self.schedule.sends {
            Sends::Buffered => sent_s,
            Sends::Overlapped => {
                let sent_s = sent_s.max(free_s);
                let start_s = receivers.iter().map(|rank| step.now_s(rank)).fold(sent_s, f64::max);
                self.transfer(step, sent_s, start_s)
            }
        };
        for (gpu, rank) in receivers.iter().enumerate() {
            let start_s = step.now_s(rank);
            let end_s = arrival_s.max(start_s + LATENCY_S / 2.0);
            if step.timeline.keeps_calls {
                self.note(step, Op::Recv, gpu, (start_s, end_s));
            }
            step.wait(Members::neighbours(rank, 1), end_s);
        }
        arrival_s
    }
}
