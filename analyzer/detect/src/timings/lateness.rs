//! Tests whether one rank is late more often than its peers, since when, and whether it still is.
//!
//! The test counts steps, so it assumes nothing about the shape of the noise: pauses and uneven
//! batches raise the peers' count as much as the rank's.

use crate::stats::{self, median, rate_evidence};

/// A rank is late when its excess is over one of these multiples of the least that matters.
pub const LEVELS: [f32; 4] = [1.0, 2.0, 4.0, 8.0];
const MIN_COLUMNS: usize = 5;
/// Lateness rarer than this is a habit of the job, such as saving or logging.
const MIN_LATE_SHARE: f32 = 0.1;
/// The log-likelihood ratio at which a run of good steps shows that the fault has gone.
const RECOVERY_EVIDENCE: f32 = 9.0;

/// How often a cohort's ordinary members are late, as running totals from the newest column back.
pub struct Background {
    limits: [f32; 4],
    hits: [Vec<f32>; 4],
    /// For each level, the seats that were counted.
    counted: [Vec<usize>; 4],
    trials: [Vec<f32>; 4],
    /// The usual change in a rank's excess from step to step.
    pub noise: f32,
    /// Members are measured against their own median, which makes a few of them less than independent.
    independence: f32,
}

/// A stretch of columns in which a rank was late.
#[derive(Clone, Copy, Debug)]
pub struct Episode {
    pub onset: usize,
    /// Where it went back to normal, or the number of columns.
    pub end: usize,
    /// The log-likelihood ratio against its being like its peers. Infinite if beyond all noise.
    pub evidence: f32,
    pub late: usize,
    pub seen: usize,
    /// Whether it is late at a fixed interval, as only the job's own code makes it.
    pub periodic: bool,
}

impl Background {
    /// `sample` has the excess in each column of some of the cohort's seats.
    pub fn new(sample: &[(usize, Vec<f32>)], min_excess: f32) -> Self {
        let limits = LEVELS.map(|level| level * min_excess);
        let columns = sample.first().map_or(0, |(_, excess)| excess.len());
        let mut background = Background {
            limits,
            hits: Default::default(),
            counted: Default::default(),
            trials: Default::default(),
            noise: stats::mean(
                stats::spread_over(sample, 7).map(|(_, excess)| stats::noise(excess)),
            ),
            independence: 1.0 - 1.0 / sample.len().max(2) as f32,
        };
        let mut all_trials = vec![0.0; columns];
        for (_, excess) in sample {
            tally(&mut all_trials, excess, |x| f32::from(!x.is_nan()));
        }
        let mut counts = vec![usize::MAX; sample.len()];
        for (level, limit) in limits.into_iter().enumerate() {
            // A seat that is never late at one level is never late at the next.
            for (count, (_, excess)) in counts.iter_mut().zip(sample).filter(|(n, _)| **n > 0) {
                *count = count_late(excess, limit);
            }
            // Other stragglers are no part of the background.
            let most = 3.0 * median(counts.iter().map(|&count| count as f32)) + 3.0;
            let (mut hits, mut trials) = (vec![0.0; columns], all_trials.clone());
            for ((seat, excess), &count) in sample.iter().zip(&counts) {
                if count as f32 > most {
                    tally(&mut trials, excess, |x| -f32::from(!x.is_nan()));
                    continue;
                }
                background.counted[level].push(*seat);
                if count > 0 {
                    tally(&mut hits, excess, |x| f32::from(x > limit));
                }
            }
            for totals in [&mut hits, &mut trials] {
                totals.iter_mut().rev().fold(0.0, |later, total| {
                    *total += later;
                    *total
                });
            }
            (background.hits[level], background.trials[level]) = (hits, trials);
        }
        background
    }

    /// The strongest episode at each level that has at least `least_evidence`.
    pub fn episodes(&self, seat: usize, excess: &[f32], least_evidence: f32) -> Vec<Episode> {
        let mut episodes: Vec<Episode> = Vec::new();
        for (level, &limit) in self.limits.iter().enumerate() {
            if count_late(excess, limit) < MIN_COLUMNS {
                break;
            }
            let episode = self.episode(seat, excess, level, least_evidence);
            let Some(mut episode) = episode.filter(|episode| episode.evidence >= least_evidence)
            else {
                continue;
            };
            // A rank that is no longer a little late is not very late either, however rarely it was.
            let ends = episodes.iter().map(|milder| milder.end).filter(|&end| end > episode.onset);
            episode.end = ends.fold(episode.end, usize::min);
            episodes.push(episode);
        }
        episodes
    }

    fn episode(
        &self,
        seat: usize,
        excess: &[f32],
        level: usize,
        least_evidence: f32,
    ) -> Option<Episode> {
        let limit = self.limits[level];
        let own_part = f32::from(self.counted[level].binary_search(&seat).is_ok());
        let (mut late, mut seen, mut next_look) = (0.0, 0.0, MIN_COLUMNS as f32);
        let (mut best, mut rates) = (0.0, (0.0, 0.0));
        let mut column = excess.len();
        while column > 0 {
            // A look starts on a late column, and all up to the next are counted at once.
            let passed = ((next_look - seen) as usize).min(column.saturating_sub(3)).max(1);
            let Some(next) = excess[..=column - passed].iter().rposition(|&x| x > limit) else {
                break;
            };
            let (more_late, more_seen) = count(&excess[next..column], limit);
            column = next;
            (late, seen) = (late + more_late as f32, seen + more_seen as f32);
            if (seen >= next_look || column < 4) && late >= MIN_COLUMNS as f32 {
                next_look = seen * 1.15;
                let others = (
                    self.hits[level][column] - own_part * late,
                    self.trials[level][column] - own_part * seen,
                );
                // The evidence is at most the square of the standard score, which needs no logarithms.
                let usual = (others.0 + 0.5) / (others.1 + 1.0);
                let enough = least_evidence.max(best) * seen * usual * (1.0 - usual);
                if (late - seen * usual).max(0.0).powi(2) > 0.7 * enough {
                    let evidence = rate_evidence((late, seen), others) * self.independence;
                    if evidence > best {
                        (best, rates) = (evidence, (late / seen, usual));
                    }
                }
            }
        }
        if best == 0.0 {
            return None;
        }

        let (onset, _) = strongest_run(excess, limit, rates.0, rates.1);
        let last_late = excess.iter().rposition(|&x| x > limit)?;
        let (late, seen) = count(&excess[onset.min(last_late)..=last_late], limit);
        let (recovery, recovered) =
            strongest_run(&excess[onset..], limit, rates.1, late as f32 / seen as f32);
        let end = if recovered >= RECOVERY_EVIDENCE { onset + recovery } else { excess.len() };
        let during = excess.get(onset..end)?;
        let (late, seen) = count(during, limit);
        if late < MIN_COLUMNS || (late as f32) < MIN_LATE_SHARE * seen as f32 {
            return None;
        }
        let (all_late, all_seen) = count(excess, limit);
        let others_late = self.hits[level][0] - own_part * all_late as f32;
        let others_seen = self.trials[level][0] - own_part * all_seen as f32;
        let far = during.iter().all(|&x| x.is_nan() || x > (8.0 * self.noise).max(self.limits[1]));
        let beyond_noise = far && others_late <= 0.01 * others_seen;
        let evidence = if beyond_noise { f32::INFINITY } else { best };
        Some(Episode { onset, end, evidence, late, seen, periodic: is_periodic(during, limit) })
    }
}

fn tally(totals: &mut [f32], excess: &[f32], weight: impl Fn(f32) -> f32) {
    totals.iter_mut().zip(excess).for_each(|(total, &x)| *total += weight(x));
}

fn count_late(excess: &[f32], limit: f32) -> usize {
    excess.iter().map(|&x| u32::from(x > limit)).sum::<u32>() as usize
}

fn count(excess: &[f32], limit: f32) -> (usize, usize) {
    (count_late(excess, limit), excess.iter().map(|x| u32::from(!x.is_nan())).sum::<u32>() as usize)
}

/// The column from which on `rate` best explains the late steps rather than `other_rate`, and the
/// log-likelihood ratio for that.
fn strongest_run(excess: &[f32], limit: f32, rate: f32, other_rate: f32) -> (usize, f32) {
    let (rate, other_rate) = (rate.clamp(0.01, 0.97), other_rate.clamp(0.01, 0.97));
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

/// Whether one interval, or a multiple of it, lies between most late steps.
fn is_periodic(excess: &[f32], limit: f32) -> bool {
    let late: Vec<usize> = (0..excess.len()).filter(|&column| excess[column] > limit).collect();
    let intervals = || late.windows(2).map(|pair| pair[1] - pair[0]);
    stats::mode(intervals()).is_some_and(|usual| {
        usual > 2 && intervals().filter(|gap| gap % usual == 0).count() * 4 >= late.len() * 3
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The strongest episode of seat 0 among seven peers that are never late.
    fn episode(late: impl Fn(usize) -> bool) -> Option<Episode> {
        let line = |seat| (0..200).map(|i| if seat == 0 && late(i) { 0.2 } else { 0.0 }).collect();
        let sample: Vec<(usize, Vec<f32>)> = (0..8).map(|seat| (seat, line(seat))).collect();
        Background::new(&sample, 0.04).episodes(0, &sample[0].1, 18.0).into_iter().next()
    }

    #[test]
    fn finds_where_a_fault_began_and_ended() {
        let found = episode(|i| (60..150).contains(&i)).unwrap();
        assert_eq!((found.onset, found.end, found.late), (60, 150, 90));
        assert_eq!(episode(|i| i >= 192).map(|found| (found.onset, found.end)), Some((192, 200)));
    }

    #[test]
    fn a_few_late_steps_are_no_episode() {
        assert!(episode(|i| i >= 197).is_none());
        assert!(episode(|i| i % 25 == 0).is_none());
    }

    #[test]
    fn lateness_at_a_fixed_interval_is_marked() {
        assert!(episode(|i| i % 5 == 0).unwrap().periodic);
        assert!(!episode(|i| (i * i / 7) % 4 == 0).unwrap().periodic);
    }
}
