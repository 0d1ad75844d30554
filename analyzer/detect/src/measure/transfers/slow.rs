//! Which links are slow, and which host they have in common.

use super::{End, Link, Links, SOUND_RATIO, TransferTimes};
use crate::stats;
use crate::window::series::BUCKET_S;
use foldhash::{HashMap, HashSet};

/// A link is slow if its calls take this many times longer than they should. Greyhound uses 1.1
/// to 1.2 on links that it times with the job paused.
const SLOW_RATIO: f32 = 1.4;
/// A link with this share of the worst one's ratio is as slow, but for noise. A margin.
const AS_SLOW: f32 = 0.85;
/// Links that lose under this share of a step are too short to time well, or to matter.
const MIN_LOST_SHARE: f32 = 0.002;

/// The members of a slow group lose alike, so a few hosts show how much.
const SAMPLED_HOSTS: usize = 7;

/// A job's slow links, taken together.
#[derive(Clone, Debug)]
pub struct SlowLinks {
    pub links: usize,
    /// How many times longer than they should the slowest one's calls take.
    pub ratio: f32,
    /// The hosts that could be behind them, in order.
    pub hosts: Vec<usize>,
    /// All hosts that are in most of them, or that no sound link clears.
    pub involved: Vec<usize>,
    /// Whether `hosts` is one host that is in every slow link, with ranks that are in no sound one.
    pub is_placed: bool,
    /// When they slowed, if the window shows that.
    pub onset_s: Option<f64>,
    /// The transfers of the rank that loses most.
    pub times: TransferTimes,
}

impl Links<'_> {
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
        let in_most = slow_links_of
            .iter()
            .filter(|(_, links)| 2 * **links > slow.len())
            .map(|(host, _)| *host);
        Some(SlowLinks {
            times: times.max_by(|a, b| a.extra().total_cmp(&b.extra()))?,
            links: slow.len(),
            ratio: slow.iter().map(|link| link.ratio()).fold(0.0, f32::max),
            hosts: if in_all.is_empty() { hosts.clone() } else { in_all },
            involved: hosts.into_iter().chain(in_most).collect(),
            is_placed,
            onset_s: snapshot
                .buckets
                .clone()
                .rfind(was_sound)
                .map(|bucket| (bucket + 1) as f64 * BUCKET_S),
        })
    }
}
