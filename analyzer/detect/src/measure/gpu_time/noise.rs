//! How far a GPU's excess strays by chance.

use super::own_share::SAMPLED_GPUS;
use super::table::Table;
use crate::stats::{self, MAD_TO_SD, mean, median};

/// No reading is taken to be more exact than this. A margin, just under the 0.3% by which the
/// healthy ranks of ByteDance's public traces differ.
const LEAST_NOISE: f32 = 0.002;
/// Lasting noise is read from the means of up to a minute's blocks, and of at most a quarter of
/// all, so that several such means fit.
const LONGEST_RUN: usize = 6;
const LEAST_RUNS: usize = 4;
/// The fewest blocks from which a GPU's own noise is read. A margin.
const BLOCKS_FOR_OWN_NOISE: usize = 8;
/// Agents report every 5 s, so the ends of two hosts' blocks lie up to that far apart.
const REPORT_S: f32 = 5.0;
/// A block that is cut at a random moment of a step gains or loses up to half of its wait. The
/// standard deviation of two such cuts is about this share of the wait: √(2/12), rounded down.
const CUT_WAITS: f32 = 0.35;
/// Readings at an instant can stay in step with a job, and then each wait seems longer by up to
/// this share of a reading for about a minute. Margins.
const LOCKED_READINGS: f32 = 0.4;
const LOCKED_BLOCKS: f32 = 6.0;
/// With under five readings in a step's own time, a step that is a whole number of readings long
/// shows the same few moments for good, so a whole reading stays in doubt. A margin.
const COARSE_READING: f32 = 0.2;
/// One block moves a level by at most this many standard deviations, as is usual in winsorising.
const CLIP: f32 = 3.0;
/// A rise lasts while the latest blocks show this share of it. They are enough blocks for the rise
/// to be four times their noise, within a limit that lets a host recover in a minute. Margins.
const STILL_SHOWS: f32 = 0.35;
const LATEST_SIGNAL: f32 = 4.0;
const LATEST_BLOCKS: (usize, usize) = (2, 6);

#[derive(Clone, Copy, Default)]
pub struct Noise {
    /// In a single block. Most of it cancels in the next, which has the rest of the same step.
    single: f32,
    /// What does not cancel: the mean of `n` blocks strays by this over the root of `n`.
    lasting: f32,
    /// How much own time varies from step to step.
    pub per_step: f32,
    /// The wait in one step, over the own time in one block.
    wait: f32,
    /// One reading's share of the own time in a step, where readings are of an instant.
    reading: f32,
}

impl Noise {
    /// `instants_s` is the time between readings, if they are of an instant.
    pub fn of(table: &Table, step_s: Option<f64>, instants_s: Option<f32>) -> Noise {
        let sample = || stats::spread_over(&table.rows, SAMPLED_GPUS);
        let single = median(sample().map(|row| stats::noise(&row.excess))).max(LEAST_NOISE);
        let run = (table.blocks.count / LEAST_RUNS).clamp(1, LONGEST_RUN);
        let level = |run: &[f32]| mean(run.iter().copied());
        let pairs = sample().flat_map(|row| row.excess.windows(2 * run).step_by(run.div_ceil(2)));
        let jumps = pairs.map(|both| (level(&both[..run]) - level(&both[run..])).abs());
        let lasting = (MAD_TO_SD * median(jumps) * (run as f32 / 2.0).sqrt()).max(LEAST_NOISE);

        let own = median(sample().map(|row| level(&row.own)));
        let block_s = table.blocks.length_s() as f32;
        let step_s = step_s.map_or(block_s, |step_s| step_s as f32);
        let wait = ((1.0 - own) * step_s).clamp(0.0, REPORT_S) / (own * block_s);
        let uncut = (lasting.powi(2) - (CUT_WAITS * wait).powi(2) / run as f32).max(0.0).sqrt();
        let per_step = uncut * (block_s / step_s).sqrt().max(1.0);
        let reading = instants_s.map_or(0.0, |interval_s| interval_s / (own * step_s));
        Noise { single, lasting, per_step, wait, reading }
    }

    /// The standard error of the mean of so many blocks, for a typical GPU.
    pub fn error(self, blocks: usize) -> f32 {
        self.lasting / (blocks as f32).sqrt()
    }

    /// How many times noisier than most a GPU with this `excess` is. At least 1.
    pub fn factor(self, excess: &[f32]) -> f32 {
        if excess.len() < BLOCKS_FOR_OWN_NOISE {
            1.0
        } else {
            (stats::noise(excess) / self.single).max(1.0)
        }
    }

    /// The most that sampling alone does to the mean of some blocks. Hosts cut them at different
    /// moments, so they can hold one wait more on one host than on another, and each wait can be
    /// one reading longer.
    pub fn bias(self, blocks: usize) -> f32 {
        let locked = (LOCKED_BLOCKS / blocks as f32).min(1.0).sqrt();
        let by_readings = if self.reading > COARSE_READING {
            self.reading
        } else {
            LOCKED_READINGS * self.reading * locked
        };
        self.wait / blocks as f32 + by_readings
    }

    /// How far from its level one block must be to be odd.
    pub fn odd_block(self) -> f32 {
        CLIP * self.single
    }

    /// The mean of `excess`, which one odd block cannot move far.
    pub fn level(self, excess: &[f32]) -> Option<f32> {
        let (middle, clip) = (stats::known(median(excess.iter().copied()))?, self.odd_block());
        Some(mean(excess.iter().map(|x| x.clamp(middle - clip, middle + clip))))
    }

    /// Whether the latest blocks still show a rise of `size` over `usual`.
    pub fn still_shows(self, excess: &[f32], usual: f32, size: f32) -> bool {
        let few =
            ((LATEST_SIGNAL * self.single / size) as usize).clamp(LATEST_BLOCKS.0, LATEST_BLOCKS.1);
        mean(excess.iter().rev().copied().filter(|x| !x.is_nan()).take(few)) - usual
            >= STILL_SHOWS * size
    }
}
