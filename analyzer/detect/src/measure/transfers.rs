//! Finds slow links from the times of calls, and the hosts that they have in common.
//!
//! A slow link makes nobody late: even the member that arrives last has a long call. So groups and
//! pairs that move equal bytes are compared, with each other and with their own pasts.

use crate::model::Snapshot;
use crate::stats::{self, quantile};
use crate::window::rank::RankWindow;
use crate::window::series::BUCKET_S;
use crate::window::transfers::TransferWindow;
use foldhash::{HashMap, HashSet};
use laggard_telemetry::report::Transfer;
use laggard_telemetry::sample::Op;
use std::ops::Range;

/// A link is slow if its calls take this many times longer than they should. Greyhound uses 1.1
/// to 1.2 on links that it times with the job paused.
const SLOW_RATIO: f32 = 1.4;
/// Under this it is sound, and clears its members. Between the two it says nothing.
const SOUND_RATIO: f32 = 1.15;
/// A link with this share of the worst one's ratio is as slow, but for noise. A margin.
const AS_SLOW: f32 = 0.85;
/// A link's rate is its best over this many steps, and at least this many buckets.
const RECENT_STEPS: f64 = 4.0;
const RECENT_BUCKETS: i64 = 3;
/// Half of a kind's links may be slow, so what they should do is this quantile of their rates.
const SOUND_QUANTILE: f32 = 0.75;
/// Links that lose under this share of a step are too short to time well, or to matter.
const MIN_LOST_SHARE: f32 = 0.002;

/// The members of a slow group lose alike, so a few hosts show how much.
const SAMPLED_HOSTS: usize = 7;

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
    /// The transfers of the rank that loses most.
    pub times: TransferTimes,
}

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

impl Links<'_> {
    /// The transfers of the host's rank that loses most. `ratio` says how many times longer than it
    /// should a link takes.
    pub fn times(&self, member: usize, ratio: impl Fn(&Link) -> f32) -> Option<TransferTimes> {
        let of_rank = |rank: &RankWindow| {
            let mut times = TransferTimes { member, own: rank.own_share()?, ..Default::default() };
            let (mut sends, mut receives) = (Times::default(), Times::default());
            for transfer in rank.transfers.iter().map(|it| &it.latest) {
                let Some(link) = self.links.get(&link_id(rank, transfer)) else { continue };
                let share = |bytes: f32| bytes / link.bytes_per_s / self.step_s;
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

    fn is_slow(&self, link: &Link) -> bool {
        link.usual_bytes_per_s >= SLOW_RATIO * link.bytes_per_s.max(link.received_bytes_per_s)
            && link.lost_s() >= MIN_LOST_SHARE * self.step_s
    }

    pub fn slow(&self) -> Option<SlowLinks> {
        let (snapshot, links) = (self.snapshot, &self.links);
        let slow: Vec<&Link> = links.values().filter(|link| self.is_slow(link)).collect();
        let worst = slow.iter().max_by(|a, b| a.lost_s().total_cmp(&b.lost_s()))?;

        // NVLink says nothing of a host's ports, nor they of it.
        let path = |link: &Link, end: &End| (end.member, end.rank, link.is_within_host());
        let sound = links.values().filter(|link| link.ratio() < SOUND_RATIO);
        let cleared: HashSet<_> =
            sound.flat_map(|link| link.ranks().map(move |end| path(link, end))).collect();
        let mut slow_links_of: HashMap<usize, usize> = HashMap::default();
        let mut hosts = Vec::new();
        for link in &slow {
            link.hosts.iter().for_each(|&host| *slow_links_of.entry(host).or_default() += 1);
            let uncleared = link.ranks().filter(|end| !cleared.contains(&path(link, end)));
            hosts.extend(uncleared.map(|end| end.member));
        }
        hosts.sort_unstable();
        hosts.dedup();
        let in_all: Vec<usize> =
            hosts.iter().copied().filter(|host| slow_links_of[host] == slow.len()).collect();
        // One slow group has a faulty path between two sound hosts as a cause just as likely.
        let is_identified = |host: &usize| {
            slow_links_of.iter().all(|(other, &links)| other == host || links < slow.len())
        };
        // Near the threshold, two faulty hosts can each have links just over it and just under.
        let is_as_slow = |link: &&Link| link.ratio() >= (AS_SLOW * worst.ratio()).max(SOUND_RATIO);
        let explains_all = |host| {
            links.values().filter(is_as_slow).all(|link| link.hosts.binary_search(host).is_ok())
        };
        let is_placed = matches!(&in_all[..], [host] if is_identified(host) && explains_all(host));

        let was_sound = |&bucket: &i64| {
            worst.best(bucket..bucket + 1).is_some_and(|best| {
                best >= SLOW_RATIO.min(worst.ratio().sqrt().max(SOUND_RATIO)) * worst.bytes_per_s
            })
        };
        let ratio = |link: &Link| if self.is_slow(link) { link.ratio() } else { 1.0 };
        let behind = if is_placed { &in_all } else { &worst.hosts };
        let times =
            stats::spread_over(behind, SAMPLED_HOSTS).filter_map(|&host| self.times(host, ratio));
        Some(SlowLinks {
            times: times.max_by(|a, b| a.extra().total_cmp(&b.extra()))?,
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
        })
    }
}

/// The links of which every member has been heard lately. The one that is not may be the last to
/// arrive, and then all the others' calls are long.
fn links<'a>(snapshot: &Snapshot<'a>, recent: &Range<i64>) -> HashMap<LinkId, Link<'a>> {
    let mut ends: HashMap<_, Vec<End>> = HashMap::default();
    for (member, _, rank) in snapshot.ranks() {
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
