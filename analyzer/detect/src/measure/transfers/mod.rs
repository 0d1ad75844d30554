//! The rates of a job's groups and pairs, from the times of their calls.
//!
//! A slow link makes nobody late: even the member that arrives last has a long call. So groups and
//! pairs that move equal bytes are compared, with each other and with their own pasts.

mod slow;
mod times;

pub use slow::SlowLinks;
pub use times::TransferTimes;

use crate::model::Snapshot;
use crate::stats::quantile;
use crate::window::rank::RankWindow;
use crate::window::series::BUCKET_S;
use crate::window::transfers::TransferWindow;
use foldhash::HashMap;
use laggard_telemetry::report::Transfer;
use laggard_telemetry::sample::Op;
use std::ops::Range;

/// A link whose calls take under this many times longer than they should is sound, and clears its members. Between that and slow it says nothing.
const SOUND_RATIO: f32 = 1.15;
/// A link's rate is its best over this many steps, and at least this many buckets.
const RECENT_STEPS: f64 = 4.0;
const RECENT_BUCKETS: i64 = 3;
/// Half of a kind's links may be slow, so what they should do is this quantile of their rates.
const SOUND_QUANTILE: f32 = 0.75;

/// One rank's end of a link.
#[derive(Clone, Copy)]
struct End<'a> {
    member: usize,
    rank: u32,
    transfers: &'a TransferWindow,
}

/// A group, or a pair of ranks that send and receive.
pub struct Link<'a> {
    /// The members of a group, or those of a pair that send.
    ends: Vec<End<'a>>,
    receivers: Vec<End<'a>>,
    /// The best rate of a pair's receives. It may be too high, so it only shows that the pair is not slow.
    received_bytes_per_s: f32,
    /// In order.
    hosts: Vec<usize>,
    bytes_per_s: f32,
    /// What alike links do, or it did itself.
    usual_bytes_per_s: f32,
}

fn best(ends: &[End], buckets: Range<i64>) -> Option<f32> {
    ends.iter().filter_map(|end| end.transfers.best(buckets.clone())).reduce(f32::max)
}

impl Link<'_> {
    fn best(&self, buckets: Range<i64>) -> Option<f32> {
        best(&self.ends, buckets)
    }

    fn ranks(&self) -> impl Iterator<Item = &End<'_>> {
        self.ends.iter().chain(&self.receivers)
    }

    /// Links of one kind should be equally fast.
    fn kind(&self) -> (i32, i32, usize, usize) {
        let transfer = &self.ends[0].transfers.latest;
        (transfer.op, transfer.call_bytes.log2().round() as i32, self.ends.len(), self.hosts.len())
    }

    fn ratio(&self) -> f32 {
        self.usual_bytes_per_s / self.bytes_per_s
    }

    /// How much longer than they should its transfers take in a step.
    fn lost_s(&self) -> f32 {
        self.ends[0].transfers.latest.step_bytes
            * (1.0 / self.bytes_per_s - 1.0 / self.usual_bytes_per_s)
    }

    pub fn is_within_host(&self) -> bool {
        self.hosts.len() == 1
    }
}

type LinkId = (u64, Option<(u32, u32)>);

fn link_id(rank: &RankWindow, transfer: &Transfer) -> LinkId {
    let own = transfer.group_rank.unwrap_or(rank.number());
    (transfer.group, transfer.peer.map(|peer| (own.min(peer), own.max(peer))))
}

/// A job's groups and pairs, with their rates over the latest steps.
pub struct Links<'a> {
    snapshot: &'a Snapshot<'a>,
    step_s: f32,
    links: HashMap<LinkId, Link<'a>>,
}

pub fn measure<'a>(snapshot: &'a Snapshot<'a>, step_s: f64) -> Links<'a> {
    let recent =
        snapshot.last(RECENT_BUCKETS.max((RECENT_STEPS * step_s / BUCKET_S).ceil() as i64 + 1));
    let mut links = links(snapshot, &recent);
    let mut rates: HashMap<_, Vec<f32>> = HashMap::default();
    links.values().for_each(|link| rates.entry(link.kind()).or_default().push(link.bytes_per_s));
    let usual = |rates: Vec<f32>| {
        (rates.len() > 1).then(|| -quantile(rates.iter().map(|rate| -rate), 1.0 - SOUND_QUANTILE))
    };
    let usual: HashMap<_, _> =
        rates.into_iter().map(|(kind, rates)| (kind, usual(rates))).collect();
    for link in links.values_mut() {
        // The best of a whole window lies above the best of a few steps, even on a sound link.
        let past = link.best(snapshot.buckets.start..recent.start).map(|best| best / SOUND_RATIO);
        link.usual_bytes_per_s =
            usual[&link.kind()].into_iter().chain(past).fold(f32::NAN, f32::max);
    }
    Links { snapshot, step_s: step_s as f32, links }
}

/// The links of which every member has been heard lately. The one that is not may be the last to
/// arrive, and then all the others' calls are long.
fn links<'a>(snapshot: &Snapshot<'a>, recent: &Range<i64>) -> HashMap<LinkId, Link<'a>> {
    let mut ends: HashMap<_, Vec<End>> = HashMap::default();
    // The PyTorch hook times only the part of a transfer that is waited for, which gives no rate.
    for (member, _, rank) in snapshot.ranks().filter(|(.., rank)| rank.hook.is_none()) {
        for transfers in rank.transfers.iter().filter(|it| it.buckets().end > recent.start) {
            ends.entry(link_id(rank, &transfers.latest)).or_default().push(End {
                member,
                rank: rank.number(),
                transfers,
            });
        }
    }
    let all_heard = snapshot.live.len() == snapshot.job.members.len()
        && snapshot.members().all(|(_, host)| {
            host.ranks.iter().all(|rank| !rank.transfers.is_empty()) && !host.ranks.is_empty()
        });
    let link = |(id, all): (LinkId, Vec<End<'a>>)| {
        let transfer = &all[0].transfers.latest;
        let size = if transfer.op().is_point_to_point() { Some(2) } else { transfer.group_size };
        let members = all.chunk_by(|a, b| (a.member, a.rank) == (b.member, b.rank)).count();
        let is_whole = size.map_or(all_heard, |size| size as usize == members) && members > 1;
        let has_lasted = all.iter().all(|end| end.transfers.buckets().start <= recent.start + 1);
        let mut hosts: Vec<usize> = all.iter().map(|end| end.member).collect();
        hosts.dedup();
        let (receives, timed): (Vec<End>, _) =
            all.iter().partition(|end| end.transfers.latest.op() == Op::Recv);
        let link = Link {
            bytes_per_s: best(&timed, recent.clone()).filter(|_| is_whole && has_lasted)?,
            received_bytes_per_s: best(&receives, recent.clone()).unwrap_or(0.0),
            usual_bytes_per_s: f32::NAN,
            ends: timed,
            receivers: receives,
            hosts,
        };
        Some((id, link))
    };
    let is_young = recent.end - recent.start < RECENT_BUCKETS;
    ends.into_iter().filter(|_| !is_young).filter_map(link).collect()
}
