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
    /// Slower than it was, and not slow beside other hosts.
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
    /// What must be small for it to pass.
    pub bar: Option<Gap>,
}

impl Comparison {
    /// Whatever its margin.
    pub fn looks_slow(&self) -> bool {
        self.shortfall.is_some_and(|shortfall| shortfall >= SLOW)
    }
}

/// A rate beside one reference.
#[derive(Clone, Copy)]
struct Beside {
    standing: Standing,
    shortfall: f64,
    bar: Gap,
}

impl Beside {
    fn new(is_slow: bool, shortfall: f64, bar: Gap) -> Beside {
        let standing = match (is_slow, bar.is_level()) {
            (true, _) => Standing::Slow,
            (false, true) => Standing::Level,
            (false, false) => Standing::Unclear,
        };
        Beside { standing, shortfall, bar }
    }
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
    /// A slow device is measured against this, so that one fast peer of two accuses nobody.
    lower_median: Rate,
    median_per_s: f64,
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
            lower_median: Rate { per_s, margin: margin / (last as f64 + 1.0).sqrt() },
            median_per_s: per_s.midpoint(nth(last.div_ceil(2)).per_s),
            upper_quartile_per_s: nth((3 * last).div_ceil(4)).per_s,
        })
    }

    /// Compares a rate of the device whose own rate in this group is `member`.
    pub fn compare(&self, member: Rate, rate: Rate, earlier: Option<&Earlier>) -> Comparison {
        let peers = self.without(member).filter(|peers| peers.lower_median.per_s > 0.0);
        let of_peers = peers.as_ref().map(|peers| self.beside_peers(rate, peers));
        let of_earlier = earlier.map(|earlier| beside_earlier(rate, earlier));
        let decisive = match (of_peers, of_earlier) {
            (Some(peers), Some(earlier)) => Some(match (peers.standing, earlier.standing) {
                (Standing::Slow, _) => peers,
                // A new driver or power limit slows every host, and is no fault of this one.
                (_, Standing::Slow) if self.spans_hosts => {
                    Beside { standing: Standing::SlowWithPeers, ..earlier }
                }
                (_, Standing::Slow) => earlier,
                // A host's own devices may all have slowed together.
                (_, Standing::Unclear) if !self.spans_hosts => earlier,
                _ => peers,
            }),
            _ => of_peers.or(of_earlier),
        };
        Comparison {
            standing: decisive.map_or(Standing::NotCompared, |it| it.standing),
            rate,
            peers_per_s: peers.map(|peers| peers.lower_median.per_s),
            earlier_per_s: earlier.map(|earlier| earlier.rate.per_s),
            shortfall: decisive.map(|it| it.shortfall),
            bar: decisive.map(|it| it.bar),
        }
    }

    fn beside_peers(&self, rate: Rate, peers: &Peers) -> Beside {
        let Peers { lower_median, median_per_s, upper_quartile_per_s } = *peers;
        // The faster half shows the ordinary spread, however many are slow.
        let spread = (upper_quartile_per_s / lower_median.per_s - 1.0) / QUARTILE;
        let gap = Gap::between(rate, lower_median);
        let mut bar = Gap::between(rate, Rate { per_s: median_per_s, ..lower_median });
        // If most are slow, to be like them is not to pass.
        bar.shortfall = bar.shortfall.max(1.0 - rate.per_s / upper_quartile_per_s - bar.margin);
        let is_outlier = gap.is_certain() && gap.shortfall > self.outlier_z * spread;
        // One that is plainly behind does not pass, even if that is too little to accuse it.
        bar.shortfall = bar.shortfall.max(if is_outlier { SLOW } else { f64::MIN });
        Beside::new(is_outlier && gap.is_slow(), gap.shortfall, bar)
    }
}

fn beside_earlier(rate: Rate, earlier: &Earlier) -> Beside {
    let gap = Gap::between(rate, earlier.rate);
    Beside::new(gap.is_slow() && earlier.runs >= MIN_EARLIER_RUNS, gap.shortfall, gap)
}

/// The share by which a rate is below another, with its margin.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Gap {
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

    fn is_certain(&self) -> bool {
        self.shortfall - self.margin >= CERTAIN
    }

    fn is_slow(&self) -> bool {
        self.shortfall >= SLOW && self.is_certain()
    }

    /// The mean of several rounds, whose errors are independent.
    pub fn pooled(gaps: &[Gap]) -> Gap {
        let count = gaps.len() as f64;
        Gap {
            shortfall: gaps.iter().map(|gap| gap.shortfall).sum::<f64>() / count,
            margin: gaps.iter().map(|gap| gap.margin).fold(0.0, f64::hypot) / count,
        }
    }

    pub fn is_level(&self) -> bool {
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
