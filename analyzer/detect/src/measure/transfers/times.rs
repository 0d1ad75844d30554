//! How much of a step one rank's transfers take, and how much of that is down to slow links.

use super::{Link, Links, link_id};
use crate::window::rank::RankWindow;
use laggard_telemetry::sample::Op;

/// A link's best rate lies about this far above its mean: two deviations of a quiet fabric. A judgement.
const BEST_RATE: f32 = 1.04;

/// How long one rank's transfers take, in shares of a step, without the waits for other ranks.
#[derive(Clone, Copy, Debug, Default)]
pub struct TransferTimes {
    pub member: usize,
    /// The rank's time outside any call.
    pub own: f32,
    /// The calls that no compute can hide, and the rest.
    pub tail: Times,
    pub rest: Times,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Times {
    pub now: f32,
    /// How much of that sound links would save.
    pub extra: f32,
}

impl Times {
    fn add(&mut self, now: f32, ratio: f32) {
        self.now += now;
        self.extra += now * (1.0 - 1.0 / ratio);
    }
}

impl TransferTimes {
    pub fn extra(&self) -> f32 {
        self.tail.extra + self.rest.extra
    }
}

/// How many of a step's calls of some kind have no compute to run behind: the last bucket of the
/// gradients, or the first gather and the last scatter.
fn tail_calls(op: Op) -> f32 {
    match op {
        Op::AllGather | Op::ReduceScatter => 2.0,
        _ => 1.0,
    }
}

impl Links<'_> {
    /// The transfers of the host's rank that loses most. `ratio` says how many times longer than it
    /// should a link takes.
    pub fn times(&self, member: usize, ratio: impl Fn(&Link) -> f32) -> Option<TransferTimes> {
        let of_rank = |rank: &RankWindow| {
            let mut times = TransferTimes { member, own: rank.own_share()?, ..Default::default() };
            let (mut sends, mut receives) = (Times::default(), Times::default());
            for transfer in rank.transfers.iter().map(|it| &it.latest) {
                let Some(link) = self.links.get(&link_id(rank, transfer)) else { continue };
                let share = |bytes: f32| BEST_RATE * bytes / link.bytes_per_s / self.step_s;
                let (all, ratio) = (share(transfer.step_bytes), ratio(link));
                match transfer.op() {
                    Op::Send => sends.add(all, ratio),
                    Op::Recv => receives.add(all, ratio),
                    op => {
                        let tail = all.min(tail_calls(op) * share(transfer.call_bytes));
                        times.tail.add(tail, ratio);
                        times.rest.add(all - tail, ratio);
                    }
                }
            }
            // Sends and receives run side by side.
            times.rest.now += sends.now.max(receives.now);
            times.rest.extra += sends.extra.max(receives.extra);
            (times.extra() > 0.0).then_some(times)
        };
        let ranks = self.snapshot.job.members[member].ranks.iter();
        ranks.filter_map(of_rank).max_by(|a, b| a.extra().total_cmp(&b.extra()))
    }
}
