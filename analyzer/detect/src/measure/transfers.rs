//! Finds slow links from the times of calls, and the hosts that they have in common.
//!
//! A slow link makes nobody late: even the member that arrives last has a long call. So groups and
//! pairs that move equal bytes are compared, with each other and with their own pasts.

use crate::model::Snapshot;
use crate::stats::quantile;
use crate::window::series::BUCKET_S;
use crate::window::transfers::TransferWindow;
use foldhash::{HashMap, HashSet};
use laggard_telemetry::sample::Op;
use std::ops::Range;

/// A link is slow if its calls take this many times longer than they should. Greyhound uses 1.1
/// to 1.2 on links that it times with the job paused.
const SLOW_RATIO: f32 = 1.4;
/// Under this it is sound, and clears its members. Between the two it says nothing.
const SOUND_RATIO: f32 = 1.15;
/// A link's rate is its best over this many steps, and at least this many buckets.
const RECENT_STEPS: f64 = 4.0;
const RECENT_BUCKETS: i64 = 3;
/// Half of a kind's links may be slow, so what they should do is this quantile of their rates.
const SOUND_QUANTILE: f32 = 0.75;
/// Links that lose under this share of a step are too short to time well, or to matter.
const MIN_LOST_SHARE: f32 = 0.002;

/// One rank's end of a link.
#[derive(Clone, Copy)]
struct End<'a> {
    member: usize,
    rank: u32,
    transfers: &'a TransferWindow,
}

/// A group, or a pair of ranks that send and receive.
struct Link<'a> {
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

    fn is_within_host(&self) -> bool {
        self.hosts.len() == 1
    }
}

/// A job's slow links, taken together.
#[derive(Clone, Debug)]
pub struct SlowLinks {
    pub links: usize,
    /// How many times longer than they should the slowest one's calls take.
    pub ratio: f32,
    /// The hosts that could be behind them, in order.
    pub hosts: Vec<usize>,
    /// All hosts in them that no sound link clears, in order.
    pub uncleared: Vec<usize>,
    /// Whether `hosts` is one host that is in every slow link, with ranks that are in no sound one.
    pub is_placed: bool,
    /// When they slowed, if the window shows that.
    pub onset_s: Option<f64>,
    /// The seconds that the worst-hit rank loses in a step: in collectives, and in sends and receives.
    pub lost_s: [f32; 2],
}

pub fn measure(snapshot: &Snapshot, step_s: f64) -> Option<SlowLinks> {
    let recent =
        snapshot.last(RECENT_BUCKETS.max((RECENT_STEPS * step_s / BUCKET_S).ceil() as i64 + 1));
    let mut links = links(snapshot, &recent);
    let mut rates: HashMap<_, Vec<f32>> = HashMap::default();
    links.iter().for_each(|link| rates.entry(link.kind()).or_default().push(link.bytes_per_s));
    let usual = |rates: Vec<f32>| {
        (rates.len() > 1).then(|| -quantile(rates.iter().map(|rate| -rate), 1.0 - SOUND_QUANTILE))
    };
    let usual: HashMap<_, _> =
        rates.into_iter().map(|(kind, rates)| (kind, usual(rates))).collect();
    for link in &mut links {
        // The best of a whole window lies above the best of a few steps, even on a sound link.
        let past = link.best(snapshot.buckets.start..recent.start).map(|best| best / SOUND_RATIO);
        link.usual_bytes_per_s =
            usual[&link.kind()].into_iter().chain(past).fold(f32::NAN, f32::max);
    }
    let is_slow = |link: &&Link| {
        link.usual_bytes_per_s >= SLOW_RATIO * link.bytes_per_s.max(link.received_bytes_per_s)
            && link.lost_s() >= MIN_LOST_SHARE * step_s as f32
    };
    let slow: Vec<&Link> = links.iter().filter(is_slow).collect();
    let worst = slow.iter().max_by(|a, b| a.lost_s().total_cmp(&b.lost_s()))?;

    // NVLink says nothing of a host's ports, nor they of it.
    let path = |link: &Link, end: &End| (end.member, end.rank, link.is_within_host());
    let sound = links.iter().filter(|link| link.ratio() < SOUND_RATIO);
    let cleared: HashSet<_> =
        sound.flat_map(|link| link.ranks().map(move |end| path(link, end))).collect();
    let mut lost_s: HashMap<_, [f32; 2]> = HashMap::default();
    let mut slow_links_of: HashMap<usize, usize> = HashMap::default();
    let mut hosts = Vec::new();
    for link in &slow {
        link.hosts.iter().for_each(|&host| *slow_links_of.entry(host).or_default() += 1);
        for end in link.ranks() {
            let is_pair = end.transfers.latest.peer.is_some();
            lost_s.entry((end.member, end.rank)).or_default()[usize::from(is_pair)] +=
                link.lost_s();
            hosts.extend(Some(end.member).filter(|_| !cleared.contains(&path(link, end))));
        }
    }
    hosts.sort_unstable();
    hosts.dedup();
    let in_all: Vec<usize> =
        hosts.iter().copied().filter(|host| slow_links_of[host] == slow.len()).collect();
    // One slow group has a faulty path between two sound hosts as a cause just as likely.
    let is_identified = |host: &usize| {
        slow_links_of.iter().all(|(other, &links)| other == host || links < slow.len())
    };
    let is_placed = matches!(&in_all[..], [host] if is_identified(host));

    let was_sound = |&bucket: &i64| {
        worst.best(bucket..bucket + 1).is_some_and(|best| {
            best >= SLOW_RATIO.min(worst.ratio().sqrt().max(SOUND_RATIO)) * worst.bytes_per_s
        })
    };
    Some(SlowLinks {
        links: slow.len(),
        ratio: slow.iter().map(|link| link.ratio()).fold(0.0, f32::max),
        hosts: if in_all.is_empty() { hosts.clone() } else { in_all },
        uncleared: hosts,
        is_placed,
        onset_s: snapshot
            .buckets
            .clone()
            .rfind(was_sound)
            .map(|bucket| (bucket + 1) as f64 * BUCKET_S),
        lost_s: lost_s.into_values().max_by(|a, b| (a[0] + a[1]).total_cmp(&(b[0] + b[1])))?,
    })
}

/// The links of which every member has been heard lately. The one that is not may be the last to
/// arrive, and then all the others' calls are long.
fn links<'a>(snapshot: &Snapshot<'a>, recent: &Range<i64>) -> Vec<Link<'a>> {
    let mut ends: HashMap<_, Vec<End>> = HashMap::default();
    for (member, _, rank) in snapshot.ranks() {
        for transfers in rank.transfers.iter().filter(|it| it.buckets().end > recent.start) {
            let transfer = &transfers.latest;
            let own = transfer.group_rank.unwrap_or(rank.number());
            let pair = transfer.peer.map(|peer| (own.min(peer), own.max(peer)));
            ends.entry((transfer.group, pair)).or_default().push(End {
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
    let link = |all: Vec<End<'a>>| {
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
        Some(link)
    };
    let is_young = recent.end - recent.start < RECENT_BUCKETS;
    ends.into_values().filter(|_| !is_young).filter_map(link).collect()
}
