//! Measures how much busier a GPU has become than it was, against the rest of its job.

use super::own_share::SAMPLED_GPUS;
use super::table::Row;
use super::{Reference, Rise, Search};
use crate::stats::{MAD_TO_SD, mean, median};

/// The fewest blocks on each side of a change: three, so that their median means something.
pub const LEAST_BLOCKS: usize = 3;

/// The split of `values` at which their mean rises most significantly, with that rise in units of
/// the noise of one value.
fn likeliest_split(values: &[f32]) -> Option<(usize, f32)> {
    let (total, count) = (values.iter().sum::<f32>(), values.len() as f32);
    let (mut head, mut best, usual) = (0.0, (0, 0.0), total / count);
    for split in 1..=values.len().saturating_sub(LEAST_BLOCKS) {
        head += values[split - 1];
        let before = split as f32;
        // The square of the difference of the two means over its error, with that difference's sign.
        let shortfall = usual * before - head;
        let score = shortfall * shortfall.abs() * count / (before * (count - before));
        if split >= LEAST_BLOCKS && score > best.1 {
            best = (split, score);
        }
    }
    (best.1 > 0.0).then(|| (best.0, best.1.sqrt()))
}

impl Search<'_> {
    /// The likeliest lasting rise in a GPU's excess.
    pub(super) fn change(&self, row: &Row) -> Option<Rise> {
        let noise = self.noise;
        let mut values = row.excess.clone();
        values.retain(|excess| !excess.is_nan());
        let (split, _) =
            likeliest_split(&values).filter(|best| best.1 >= self.leans * noise.error(1))?;
        // A fault that grows is split halfway up, and then the time before that has a rise of its own.
        let earlier =
            likeliest_split(&values[..split]).filter(|best| best.1 >= self.leans * noise.error(1));
        let split = earlier.map_or(split, |(earlier, _)| earlier);
        let (past, since) = values.split_at(split);
        let onset =
            (0..row.excess.len()).filter(|&block| !row.excess[block].is_nan()).nth(split)?;
        let usual = noise.level(past)?;
        let by_noise = noise.factor(past) * noise.error(past.len()).hypot(noise.error(since.len()));
        let rise = Rise {
            reference: Reference::Past { blocks: past.len() },
            usual,
            size: noise.level(since)? - usual,
            error: by_noise.max(self.others_spread(row.member, onset)),
            bias: noise.bias(past.len()).hypot(noise.bias(since.len())),
            onset,
            blocks: since.len(),
        };
        self.stands_out(row, &rise, self.snapshot.min_excess()).then_some(rise)
    }

    /// How much GPUs on other hosts differ in what they did at `onset`. When a whole job changes,
    /// its roles change by different amounts, and its noise may grow.
    fn others_spread(&self, member: usize, onset: usize) -> f32 {
        let rise = |other: &Row| {
            let (past, since) = other.excess.split_at(onset);
            mean(since.iter().copied()) - mean(past.iter().copied())
        };
        MAD_TO_SD
            * median(self.table.elsewhere(member, SAMPLED_GPUS).map(|other| rise(other).abs()))
    }

    /// A suspect's GPU, against what was usual for it before the fault, which the window may have
    /// passed. It stays a rise down to half of the size that made it one.
    pub(super) fn remembered(&self, row: &Row) -> Option<Rise> {
        let snapshot = self.snapshot;
        let usual = *snapshot.suspected(row.member)?.gpus.get(&row.gpu.index)?;
        let suspect = &snapshot.memory.suspicions.get(snapshot.name(row.member))?.suspect;
        let onset = self.table.blocks.at(snapshot.job.first_data_s + suspect.onset_after_s);
        let since = &row.excess[onset..];
        let (size, blocks) = (mean(since.iter().copied()) - usual, since.len());
        let (error, bias) = (self.noise.error(blocks), self.noise.bias(blocks));
        let lasts =
            size >= snapshot.min_excess() / 2.0 && self.noise.still_shows(since, usual, size);
        lasts.then_some(Rise {
            reference: Reference::Remembered,
            usual,
            size,
            error,
            bias,
            onset,
            blocks,
        })
    }
}
