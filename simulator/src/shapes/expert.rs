//! Expert parallel: tokens go all to all to their experts, and come back the same way.

use crate::step::{Mode, Step};
use crate::timeline::Flow;
use crate::transfer::{Communicator, Link, Members, Purpose};
use laggard_telemetry::sample::Op;

/// The layers of experts that a step passes through. Half are in the forward pass.
const LAYERS: usize = 2;
/// The standard deviation of an expert's tokens from one layer to the next.
const ROUTING_JITTER: f64 = 0.03;

/// How the source of timings reports an exchange.
#[derive(Clone, Copy, PartialEq)]
pub enum Calls {
    Collective,
    ForEachPeer,
}

pub fn play(step: &mut Step, mode: Mode, width: usize, calls: Calls) {
    let groups = step.groups_within(width, Purpose::Expert);
    let (exchanges, gradients) = (step.model.exchange_share, step.spec.transfer_share);
    // A layer's work is half attention and half experts, and it has two exchanges.
    let half = step.compute_share(exchanges + gradients) / (2 * LAYERS) as f64;
    let share = exchanges / (2 * LAYERS) as f64;
    let exchange = |step: &mut Step, tokens: &dyn Fn(usize, usize) -> f64| match calls {
        Calls::Collective => step.collectives(&groups, Op::AllToAll, share),
        Calls::ForEachPeer => groups.iter().for_each(|group| pairs(step, group, share, tokens)),
    };
    for _ in 0..if mode == Mode::Training { LAYERS } else { LAYERS / 2 } {
        step.compute(step.all(), half);
        let routed =
            |rank| step.model.role_loads[rank % width] * step.noise.around_one(ROUTING_JITTER);
        let tokens: Vec<f64> = (0..step.spec.ranks()).map(routed).collect();
        exchange(step, &|_, expert| tokens[expert]);
        for (rank, tokens) in tokens.iter().enumerate() {
            step.compute(Members::neighbours(rank, 1), half * tokens);
        }
        exchange(step, &|expert, _| tokens[expert]);
    }
    if mode == Mode::Training {
        step.across(width, Op::AllReduce, gradients / 2.0);
        let dense = Communicator::new(Purpose::DenseGradients, step.all());
        step.collective(&dense, Op::AllReduce, gradients / 2.0);
    }
}

/// One exchange as a send and a receive for each peer. `tokens` gives the size of what goes from
/// one rank to another, against the mean.
///
/// A rank starts all of its calls at once, and they share its link. Each ends once the rank at the
/// other end has started too and the bytes have moved.
fn pairs(step: &mut Step, group: &Communicator, share: f64, tokens: &dyn Fn(usize, usize) -> f64) {
    let Members { first, count, .. } = group.members;
    let peers = count.saturating_sub(1) as f64;
    let mean_bytes = step.bytes_for(step.link_among(group.members), share) / peers;
    let jitter = step.jitter();
    let starts_s: Vec<f64> = group.members.iter().map(|rank| step.now_s(rank)).collect();
    let last_s = starts_s.iter().copied().fold(0.0, f64::max);
    let mut calls = Vec::with_capacity(2 * count);
    for (rank, &start_s) in (first..).zip(&starts_s) {
        let mut network_bytes = 0.0;
        for (peer, &peer_s) in (first..).zip(&starts_s).filter(|(peer, _)| *peer != rank) {
            for (op, from, to) in [(Op::Send, rank, peer), (Op::Recv, peer, rank)] {
                let bytes = mean_bytes * tokens(from, to);
                let end_s =
                    start_s.max(peer_s) + step.pair_time_s(from, to, bytes * peers * jitter);
                calls.push((step.series(group, op, Some(peer)), bytes, end_s));
                if op == Op::Send && step.link_between(from, to) == Link::Network {
                    network_bytes += bytes;
                }
            }
        }
        let end_s = calls.iter().map(|call| call.2).fold(start_s, f64::max);
        step.timeline.calls_together(rank, start_s, calls.drain(..));
        step.wait(Members::neighbours(rank, 1), end_s);
        if network_bytes > 0.0 {
            let sending_s = network_bytes / step.bytes_per_s(Link::Network);
            let start_s = last_s.min(end_s - sending_s).max(start_s);
            let flow = Flow { start_s, end_s, bytes: network_bytes };
            step.timeline.flow(rank / step.spec.gpus_per_host, flow);
        }
    }
}
