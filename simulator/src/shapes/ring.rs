//! Ring attention: each rank attends to one block of keys and values while the next one arrives.

use super::{FORWARD, directions};
use crate::step::{Mode, Step};
use crate::timeline::Flow;
use crate::transfer::{Communicator, Link, Members, Purpose};
use laggard_telemetry::sample::Op;

/// The share of a layer's work in attention, for sequences long enough to be split.
const ATTENTION: f64 = 0.7;
/// Keys and values are this many times what tensor parallelism would exchange.
const BLOCK_SIZE: f64 = 3.0;

pub fn play(step: &mut Step, mode: Mode, width: usize, layers: usize) {
    let rings = step.groups_within(width, Purpose::Context);
    let layer = step.compute_share(step.spec.transfer_share) / layers as f64;
    let hops = width.saturating_sub(1);
    let hop = BLOCK_SIZE * step.model.exchange_share / (layers * hops).max(1) as f64;
    let forward_bytes = step.bytes_for(step.link_among(rings[0].members), FORWARD * hop);
    let mut done_s = vec![0.0; step.spec.ranks()];
    for direction in directions(mode) {
        // The backward pass also sends the blocks' gradients.
        let bytes = forward_bytes * direction / FORWARD;
        let block = direction * layer * ATTENTION / width as f64;
        for _ in 0..layers {
            for _ in 0..hops {
                rings.iter().for_each(|ring| pass_on(step, ring, bytes, &mut done_s));
                step.compute(step.all(), block);
                for (rank, &done_s) in done_s.iter().enumerate() {
                    step.wait(Members::neighbours(rank, 1), done_s);
                }
            }
            step.compute(step.all(), block + direction * layer * (1.0 - ATTENTION));
        }
    }
    if mode == Mode::Training {
        step.reduce_and_gather(1);
    }
}

/// Each rank launches a send to the next and a receive from the one before. `done_s` gets the time
/// at which both have ended on each rank.
fn pass_on(step: &mut Step, ring: &Communicator, bytes: f64, done_s: &mut [f64]) {
    let Members { first, count, .. } = ring.members;
    for from in first..first + count {
        let to = if from + 1 < first + count { from + 1 } else { first };
        let (send_s, recv_s) = (step.now_s(from), step.now_s(to));
        let start_s = send_s.max(recv_s);
        let jitter = step.jitter();
        let end_s = start_s + step.pair_time_s(from, to, bytes * jitter);
        step.timeline.call(from, step.series(ring, Op::Send, Some(to)), bytes, (send_s, end_s));
        step.timeline.call(to, step.series(ring, Op::Recv, Some(from)), bytes, (recv_s, end_s));
        if step.link_between(from, to) == Link::Network {
            step.timeline.flow(from / step.spec.gpus_per_host, Flow { start_s, end_s, bytes });
        }
        for rank in [from, to] {
            done_s[rank] = done_s[rank].max(end_s);
        }
    }
}
