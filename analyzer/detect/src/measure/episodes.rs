//! Tests whether one rank is late more often than its peers, since when, and whether it still is.
//!
//! The test counts whole steps, so it assumes nothing about the shape of the noise: pauses and
//! uneven batches raise the peers' count as much as the rank's.

use crate::stats::{self, MAD_TO_SD, mean, median, present, quantile, rate_evidence};
use multiversion::multiversion;
use std::ops::Range;

/// Steps are counted at each of these multiples of the least lateness that matters, so that a
/// fault which is small and steady and one which is large and rare both show.
const LEVELS: [f32; 4] = [1.0, 2.0, 4.0, 8.0];
/// The fewest late steps that are an episode.
pub const MIN_STEPS: usize = 5;
/// Lateness rarer than this is a habit of the job, such as saving or logging.
const MIN_LATE_SHARE: f32 = 0.1;
/// The log-likelihood ratio at which a run of good steps shows that the fault has gone: three good
/// steps after a steady fault.
const RECOVERY_EVIDENCE: f32 = 9.0;
/// No rate of late steps is taken as surer than these, so one odd step neither starts nor ends a run.
const SURE_RATES: Range<f32> = 0.01..0.97;
/// A rank that is late this many times more often than the median, plus as many steps, is a
/// straggler of its own and no part of the background.
const STRAGGLER_RATIO: f32 = 3.0;
/// If it is well again, it must have been late in this many steps: more than accumulate one gradient.
const LONG_SPELL: usize = 17;
/// Each possible onset that is tried lies this much further back than the last.
const ONSET_GROWTH: f32 = 1.15;
/// A rank is beyond all noise if every step is this many standard deviations late, and no more
/// than this share of its peers' steps are late at all.
const BEYOND_NOISE: f32 = 8.0;
const BEYOND_NOISE_PEERS: f32 = 0.01;
/// Half a late step, Jeffreys's prior, keeps a rate of none from being certain.
const PRIOR_LATE: f32 = 0.5;
/// The ranks from which the noise is taken.
const NOISE_SAMPLE: usize = 7;
/// The share of the intervals between late steps that must be multiples of one, to be periodic.
const PERIODIC_SHARE: f32 = 0.75;
/// Correlation in time is allowed for where this quantile of at least this many ranks shows more
/// than chance gives a short series.
const UNCORRELATED_QUANTILE: f32 = 0.75;
const MIN_CORRELATED_RANKS: usize = 4;
const MIN_CORRELATION: f32 = 0.5;

/// How often a group's ordinary members are late, as running totals from the newest column back.
pub struct Background {
    levels: [Level; LEVELS.len()],
    /// The standard deviation of a rank's excess from step to step.
    pub noise: f32,
    /// What one column is worth, as a share of an independent observation.
    pub independence: f32,
}

struct Level {
    /// A step is late if its excess is over this.
    limit: f32,
    late: Vec<f32>,
    seen: Vec<f32>,
    /// The ranks that were counted, by their places in the group.
    counted: Vec<usize>,
    /// How many of their late steps followed another.
    repeats: usize,
}

/// A stretch of columns in which a rank was late.
#[derive(Clone, Debug)]
pub struct Episode {
    /// From its onset to where it went back to normal, or to the end of the table.
    pub columns: Range<usize>,
    /// The log-likelihood ratio against its being like its peers. Infinite if beyond all noise.
    pub evidence: f32,
    /// Its steps with an excess over `limit`, and all that were seen.
    pub limit: f32,
    pub late: usize,
    pub seen: usize,
    /// Whether it is late at a fixed interval, as only the job's own code makes it.
    pub periodic: bool,
}

impl Background {
    /// `sample` has the excess in each column of some of the group's ranks.
    pub fn new(sample: &[(usize, Vec<f32>)], min_excess: f32) -> Self {
        let few = || stats::spread_over(sample, NOISE_SAMPLE).map(|(_, excess)| excess.as_slice());
        let noise =
            mean(few().map(|excess| stats::noise(&present(excess.iter().copied())))).max(0.0);
        // Levels far inside the noise would tell nobody apart.
        let least = min_excess.max(noise / 2.0);
        let mut seen = vec![0.0; sample.first().map_or(0, |(_, excess)| excess.len())];
        sample.iter().for_each(|(_, excess)| tally(&mut seen, excess, |x| f32::from(!x.is_nan())));
        let mut counts = vec![usize::MAX; sample.len()];
        let levels = LEVELS.map(|level| Level::new(sample, level * least, &seen, &mut counts));
        // Members are measured against their own median, which a few of them move.
        let among_few = 1.0 - 1.0 / sample.len().max(2) as f32;
        let is_noisy = levels[0].late.first().is_some_and(|&late| late > 0.0);
        let in_time = if is_noisy { independence_in_time(few()) } else { 1.0 };
        Background { levels, noise, independence: among_few * in_time }
    }

    /// The strongest episode of the rank at `peer` at each level that has `least_evidence`.
    pub fn episodes(&self, peer: usize, excess: &[f32], least_evidence: f32) -> Vec<Episode> {
        let mut episodes: Vec<Episode> = Vec::new();
        for level in
            self.levels.iter().take_while(|level| count_late(excess, level.limit) >= MIN_STEPS)
        {
            let Some(mut episode) = self.episode(level, peer, excess) else { continue };
            // A rank that is no longer a little late is not very late either, however rarely it was.
            let ends = episodes.iter().map(|milder| milder.columns.end);
            episode.columns.end = ends
                .filter(|&end| end > episode.columns.start)
                .fold(episode.columns.end, usize::min);
            // Noise adds late steps at the milder levels, which blur a rhythm that they share.
            let shares_rhythm =
                |milder: &&mut Episode| episode.periodic && 2 * episode.late > milder.late;
            episodes.iter_mut().filter(shares_rhythm).for_each(|milder| milder.periodic = true);
            if episode.evidence >= least_evidence {
                episodes.push(episode);
            }
        }
        episodes
    }

    fn episode(&self, level: &Level, peer: usize, excess: &[f32]) -> Option<Episode> {
        let limit = level.limit;
        let (evidence, rate, usual_rate) = level.strongest_since(peer, excess)?;
        let (onset, _) = strongest_run(excess, limit, rate, usual_rate);
        let last_late = excess.iter().rposition(|&x| x > limit)?;
        let (late, seen) = count(&excess[onset.min(last_late)..=last_late], limit);
        let (recovery, recovered) =
            strongest_run(&excess[onset..], limit, usual_rate, late as f32 / seen as f32);
        let columns =
            onset..if recovered >= RECOVERY_EVIDENCE { onset + recovery } else { excess.len() };
        let during = excess.get(columns.clone())?;
        let (late, seen) = count(during, limit);
        if late < MIN_STEPS || (late as f32) < MIN_LATE_SHARE * seen as f32 {
            return None;
        }
        let (others_late, others_seen) = level.others(peer, 0, count(excess, limit));
        let far = (BEYOND_NOISE * self.noise).max(self.levels[1].limit);
        let is_beyond_noise = during.iter().all(|&x| x.is_nan() || x > far)
            && others_late <= BEYOND_NOISE_PEERS * others_seen;
        let evidence = if is_beyond_noise {
            f32::INFINITY
        } else {
            evidence * self.independence.min(level.independence(peer, excess))
        };
        Some(Episode { columns, evidence, limit, late, seen, periodic: is_periodic(during, limit) })
    }
}

impl Level {
    /// `counts` has each rank's late steps at the level below, and is brought up to this one.
    fn new(
        sample: &[(usize, Vec<f32>)],
        limit: f32,
        all_seen: &[f32],
        counts: &mut [usize],
    ) -> Level {
        for (count, (_, excess)) in counts.iter_mut().zip(sample).filter(|(count, _)| **count > 0) {
            *count = count_late(excess, limit);
        }
        let most = STRAGGLER_RATIO * (median(counts.iter().map(|&count| count as f32)) + 1.0);
        let mut level = Level {
            limit,
            late: vec![0.0; all_seen.len()],
            seen: all_seen.into(),
            counted: Vec::new(),
            repeats: 0,
        };
        for ((peer, excess), &count) in sample.iter().zip(&*counts) {
            let is_late_now =
                count_late(&excess[excess.len().saturating_sub(MIN_STEPS)..], limit) > 0;
            if count as f32 > most && (is_late_now || count >= LONG_SPELL) {
                tally(&mut level.seen, excess, |x| -f32::from(!x.is_nan()));
                continue;
            }
            level.counted.push(*peer);
            if count > 0 {
                tally(&mut level.late, excess, |x| f32::from(x > limit));
                level.repeats += count_repeats(excess, limit);
            }
        }
        for totals in [&mut level.late, &mut level.seen] {
            totals.iter_mut().rev().fold(0.0, |later, total| {
                *total += later;
                *total
            });
        }
        level
    }

    /// The late and the seen steps of the other ranks from `column` on, given the rank's own.
    fn others(&self, peer: usize, column: usize, (late, seen): (usize, usize)) -> (f32, f32) {
        let own = f32::from(self.counted.binary_search(&peer).is_ok());
        (self.late[column] - own * late as f32, self.seen[column] - own * seen as f32)
    }

    /// What a late step is worth, where the other ranks' late steps come in runs. They do where
    /// columns are passes over one batch, or a sampler sorts by length.
    fn independence(&self, peer: usize, excess: &[f32]) -> f32 {
        let (late, seen) = self.others(peer, 0, count(excess, self.limit));
        let is_counted = self.counted.binary_search(&peer).is_ok();
        let repeats = self.repeats - if is_counted { count_repeats(excess, self.limit) } else { 0 };
        // One late step more than were seen keeps a single pair from looking like a run.
        let (rate, again) = (late / seen, repeats as f32 / (late + 1.0));
        let correlation = ((again - rate) / (1.0 - rate)).max(0.0);
        (1.0 - correlation) / (1.0 + correlation)
    }

    /// Over possible onsets: the best evidence, with the rank's rate of late steps and the others'.
    fn strongest_since(&self, peer: usize, excess: &[f32]) -> Option<(f32, f32, f32)> {
        let (mut late, mut seen, mut from) = (0, 0, excess.len());
        let mut best: Option<(f32, f32, f32)> = None;
        let mut length = MIN_STEPS as f32;
        while from > 0 {
            let onset = excess.len().saturating_sub(length as usize);
            let (more_late, more_seen) = count(&excess[onset..from], self.limit);
            (late, seen, from) = (late + more_late, seen + more_seen, onset);
            length = length * ONSET_GROWTH + 1.0;
            if more_late > 0 && late >= MIN_STEPS {
                let others = self.others(peer, onset, (late, seen));
                let evidence = rate_evidence((late as f32, seen as f32), others);
                if evidence > best.map_or(0.0, |best| best.0) {
                    best = Some((
                        evidence,
                        late as f32 / seen as f32,
                        (others.0 + PRIOR_LATE) / (others.1 + 1.0),
                    ));
                }
            }
        }
        best
    }
}

/// Where a rank's load carries over from one column to the next, as when columns are parts of one
/// step, columns are fewer observations than they seem. For a correlation ρ between neighbours,
/// each is worth (1 - ρ) / (1 + ρ).
fn independence_in_time<'a>(ranks: impl Iterator<Item = &'a [f32]>) -> f32 {
    let one_less_correlation = |excess: &[f32]| {
        let usual = median(excess.iter().copied());
        let spread = MAD_TO_SD * median(excess.iter().map(|x| (x - usual).abs()));
        (stats::noise(&present(excess.iter().copied())) / spread).powi(2)
    };
    // A fault's onset looks like correlation, so the ranks that show least of it speak.
    let ranks: Vec<f32> = ranks.map(one_less_correlation).filter(|x| x.is_finite()).collect();
    let uncorrelated = quantile(ranks.iter().copied(), UNCORRELATED_QUANTILE);
    if ranks.len() >= MIN_CORRELATED_RANKS && uncorrelated < 1.0 - MIN_CORRELATION {
        uncorrelated / (2.0 - uncorrelated)
    } else {
        1.0
    }
}

fn tally(totals: &mut [f32], excess: &[f32], weight: impl Fn(f32) -> f32) {
    totals.iter_mut().zip(excess).for_each(|(total, &x)| *total += weight(x));
}

#[multiversion(targets("x86_64+avx2"))]
fn count_late(excess: &[f32], limit: f32) -> usize {
    excess.iter().map(|&x| u32::from(x > limit)).sum::<u32>() as usize
}

fn count_repeats(excess: &[f32], limit: f32) -> usize {
    excess.windows(2).filter(|pair| pair[0] > limit && pair[1] > limit).count()
}

/// The late columns, and all that were seen.
fn count(excess: &[f32], limit: f32) -> (usize, usize) {
    (count_late(excess, limit), excess.iter().map(|x| u32::from(!x.is_nan())).sum::<u32>() as usize)
}

/// The column from which on `rate` best explains the late steps rather than `other_rate`, and the
/// log-likelihood ratio for that.
fn strongest_run(excess: &[f32], limit: f32, rate: f32, other_rate: f32) -> (usize, f32) {
    let [rate, other_rate] =
        [rate, other_rate].map(|rate| rate.clamp(SURE_RATES.start, SURE_RATES.end));
    let (when_late, otherwise) =
        ((rate / other_rate).ln(), ((1.0 - rate) / (1.0 - other_rate)).ln());
    let (mut sum, mut best) = (0.0, (excess.len(), 0.0));
    for (column, &x) in excess.iter().enumerate().rev().filter(|(_, x)| !x.is_nan()) {
        sum += if x > limit { when_late } else { otherwise };
        if sum > best.1 {
            best = (column, sum);
        }
    }
    best
}

/// Whether most late steps keep one interval of over two columns: from each to the next, or, where
/// noise puts others between them, from the first.
fn is_periodic(excess: &[f32], limit: f32) -> bool {
    let late: Vec<usize> = (0..excess.len()).filter(|&column| excess[column] > limit).collect();
    let intervals = || late.windows(2).map(|pair| pair[1] - pair[0]);
    stats::mode(intervals()).filter(|&usual| usual > 2).is_some_and(|usual| {
        let multiples = intervals().filter(|interval| interval % usual == 0).count();
        let phases = || late.iter().map(|column| column % usual);
        let phase = stats::mode(phases());
        let in_phase = phases().filter(|&it| Some(it) == phase).count();
        // Any two steps are in phase at their own interval.
        multiples.max(in_phase - 1) as f32 >= PERIODIC_SHARE * late.len() as f32
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The strongest episode of rank 0 among seven peers that are never late.
    fn episode(late: impl Fn(usize) -> bool) -> Option<Episode> {
        let line = |peer| (0..200).map(|i| if peer == 0 && late(i) { 0.2 } else { 0.0 }).collect();
        let sample: Vec<(usize, Vec<f32>)> = (0..8).map(|peer| (peer, line(peer))).collect();
        Background::new(&sample, 0.04).episodes(0, &sample[0].1, 18.0).into_iter().next()
    }

    #[test]
    fn finds_where_a_fault_began_and_ended() {
        let found = episode(|i| (60..150).contains(&i)).unwrap();
        assert_eq!((found.columns, found.late), (60..150, 90));
        assert_eq!(episode(|i| i >= 192).map(|found| found.columns), Some(192..200));
    }

    #[test]
    fn a_few_late_steps_are_no_episode() {
        assert!(episode(|i| i >= 197).is_none());
        assert!(episode(|i| i % 25 == 0).is_none());
    }

    #[test]
    fn lateness_at_a_fixed_interval_is_marked() {
        assert!(episode(|i| i % 5 == 0).unwrap().periodic);
        assert!(episode(|i| i % 10 == 0 || [13, 57, 101, 166].contains(&i)).unwrap().periodic);
        assert!(!episode(|i| (i * i / 7) % 4 == 0).unwrap().periodic);
    }

    #[test]
    fn columns_that_share_one_load_count_as_one() {
        let load = |peer: usize, step: usize| 0.3 * ((peer * 37 + step * step * 11) as f32).sin();
        let line = |peer| (0..160).map(|i| load(peer, i / 16) + 0.002 * (i as f32).cos()).collect();
        let sample: Vec<(usize, Vec<f32>)> = (0..16).map(|peer| (peer, line(peer))).collect();
        assert!(Background::new(&sample, 0.04).independence < 1.0 / 16.0);
    }
}
