//! One rate beside those of its peers, and beside its own earlier ones.

use crate::log::{Earlier, Rate};
use statrs::distribution::{ContinuousCDF, Normal};

/// The shortfall that is slow. It is the straggler that the detector's `healthy` rules out. In
/// older fleets, sound GPUs of one model span about 8% ("Not All GPUs Are Created Equal").
const SLOW: f64 = 0.1;
/// The shortfall that must be left of it at the kind end of its confidence interval. SuperBench's
/// example rules allow as much.
const CERTAIN: f64 = 0.05;
/// How often the ordinary spread of a group may put one of them far enough out to be slow.
const FALSE_OUTLIERS: f64 = 0.01;
/// A single earlier run says nothing of how runs differ.
const MIN_EARLIER_RUNS: usize = 2;
/// From a normal distribution's median to its upper quartile, in standard deviations.
const QUARTILE: f64 = 0.6745;

/// What one reading shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Standing {
    Level,
    Slow,
    /// Noise, or a shortfall near the threshold.
    Unclear,
    /// Slower than it was, and so are the hosts beside it.
    SlowWithPeers,
    NotCompared,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Comparison {
    pub standing: Standing,
    pub rate: Rate,
    pub peers_per_s: Option<f64>,
    pub earlier_per_s: Option<f64>,
    pub shortfall: Option<f64>,
}

/// The rates of like devices in one test, slowest first.
pub(crate) struct Group {
    rates: Vec<Rate>,
    /// Whether they are on several hosts.
    spans_hosts: bool,
    /// How many standard deviations out an outlier is, given their number.
    outlier_z: f64,
}

/// A group without the device that is being judged.
struct Peers {
    /// The lower median, so that one fast peer of two accuses nobody.
    median: Rate,
    upper_quartile_per_s: f64,
}

impl Group {
    /// Takes each rate with the number of its host.
    pub fn new(members: &[(usize, Rate)]) -> Group {
        let mut rates: Vec<_> = members.iter().map(|member| member.1).collect();
        rates.sort_by(|a, b| a.per_s.total_cmp(&b.per_s));
        let outlier_z =
            Normal::standard().inverse_cdf(1.0 - FALSE_OUTLIERS / rates.len().max(1) as f64);
        Group { rates, spans_hosts: members.iter().any(|it| it.0 != members[0].0), outlier_z }
    }

    fn without(&self, member: Rate) -> Option<Peers> {
        let last = self.rates.len().checked_sub(2)?;
        let own = self.rates.partition_point(|rate| rate.per_s < member.per_s);
        let nth = |index: usize| self.rates[index + usize::from(index >= own)];
        let Rate { per_s, margin } = nth(last / 2);
        Some(Peers {
            median: Rate { per_s, margin: margin / (last as f64 + 1.0).sqrt() },
            upper_quartile_per_s: nth((3 * last).div_ceil(4)).per_s,
        })
    }

    /// Compares a rate of the device whose own rate in this group is `member`.
    pub fn compare(&self, member: Rate, rate: Rate, earlier: Option<&Earlier>) -> Comparison {
        let peers = self.without(member).filter(|peers| peers.median.per_s > 0.0);
        let of_peers = peers.as_ref().map(|peers| self.beside_peers(rate, peers));
        let of_earlier = earlier.map(|earlier| beside_earlier(rate, earlier));
        let (standing, shortfall) = match (of_peers, of_earlier) {
            (Some((Standing::Slow, _)), _) => of_peers.unzip(),
            // A new driver or power limit slows every host, and is no fault of this one.
            (Some((_, behind)), Some((Standing::Slow, lost)))
                if self.spans_hosts && behind < CERTAIN =>
            {
                (Some(Standing::SlowWithPeers), Some(lost))
            }
            (_, Some((Standing::Slow, _))) => of_earlier.unzip(),
            // A host's own devices may all have slowed together.
            (_, Some((Standing::Unclear, _))) if !self.spans_hosts => of_earlier.unzip(),
            _ => of_peers.or(of_earlier).unzip(),
        };
        Comparison {
            standing: standing.unwrap_or(Standing::NotCompared),
            rate,
            peers_per_s: peers.map(|peers| peers.median.per_s),
            earlier_per_s: earlier.map(|earlier| earlier.rate.per_s),
            shortfall,
        }
    }

    fn beside_peers(&self, rate: Rate, peers: &Peers) -> (Standing, f64) {
        let Peers { median, upper_quartile_per_s } = *peers;
        // The faster half shows the ordinary spread, however many are slow.
        let spread = (upper_quartile_per_s / median.per_s - 1.0) / QUARTILE;
        let gap = Gap::between(rate, median);
        // If most are slow, to be like them is not to pass.
        let best = Rate { per_s: upper_quartile_per_s, ..median };
        let standing = if gap.is_slow() && gap.shortfall > self.outlier_z * spread {
            Standing::Slow
        } else if Gap::between(rate, best).is_level() {
            Standing::Level
        } else {
            Standing::Unclear
        };
        (standing, gap.shortfall)
    }
}

fn beside_earlier(rate: Rate, earlier: &Earlier) -> (Standing, f64) {
    let gap = Gap::between(rate, earlier.rate);
    let standing = if gap.is_slow() && earlier.runs >= MIN_EARLIER_RUNS {
        Standing::Slow
    } else if gap.is_level() {
        Standing::Level
    } else {
        Standing::Unclear
    };
    (standing, gap.shortfall)
}

/// The share by which a rate is below another, with its margin.
struct Gap {
    shortfall: f64,
    margin: f64,
}

impl Gap {
    fn between(rate: Rate, reference: Rate) -> Gap {
        let ratio = rate.per_s / reference.per_s;
        // A margin of 1 stands for any noise at all.
        let is_blind = rate.margin.max(reference.margin) >= 1.0;
        let margin =
            if is_blind { f64::INFINITY } else { ratio * rate.margin.hypot(reference.margin) };
        Gap { shortfall: 1.0 - ratio, margin }
    }

    fn is_slow(&self) -> bool {
        self.shortfall >= SLOW && self.shortfall - self.margin >= CERTAIN
    }

    fn is_level(&self) -> bool {
        self.shortfall + self.margin < SLOW
    }
}

/// What all the rounds of one test show of one device.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Verdict {
    /// Its best round, with the standing of them all.
    pub best: Comparison,
    /// Whether another round could settle it.
    pub is_open: bool,
}
