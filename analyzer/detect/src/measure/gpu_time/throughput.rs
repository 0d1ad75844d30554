//! A job's pace without timings, from how fast it does its work or sends its bytes.

use super::own_share::{SAMPLED_GPUS, work};
use super::table::Table;
use crate::measure::pace::{Pace, Point};
use crate::measure::ports::TrainingPorts;
use crate::model::Snapshot;
use crate::stats::{self, mean, median};
use std::ops::Range;

/// The fewest points that give a pace. Each is a mean over many samples already.
const BLOCK: usize = 4;
/// A point holds this many steps where it can, or it would show which part of a step it caught.
/// It is at most half a minute long for that, so that a fault soon has a few.
const STEPS_IN_A_POINT: f64 = 3.0;
const LONGEST_POINT_S: f64 = 30.0;

/// Without a known step, a rate that strays by more than this from block to block may only show
/// which part of a long step each block caught. A margin.
const STEADY_RATE: f32 = 0.1;

/// What a pace is read from, the best first. The number is stored with the job's baseline.
#[derive(Clone, Copy, PartialEq)]
enum Source {
    TensorCycles = 1,
    Bytes = 2,
    /// A GPU whose work has not changed does it in the same time, so its own share falls as the
    /// step grows.
    OwnShares = 3,
}

/// What devices' rates have in common in each block. Each counts by its change from its own mean.
fn common(source: Source, devices: Vec<Vec<f32>>, blocks: usize) -> Vec<f32> {
    let levels: Vec<f32> = devices.iter().map(|rates| mean(rates.iter().copied())).collect();
    let usual = median(levels.iter().copied());
    let at = |block: usize| {
        let changes = devices.iter().zip(&levels).map(|(rates, level)| rates[block] / level);
        // A slow GPU departs from the job's pace. A slow host's bytes do not, but they come in bursts.
        if source == Source::Bytes { mean(changes) } else { stats::midmean(changes) }
    };
    (0..blocks).map(|block| usual * at(block)).collect()
}

/// `has_shares` says whether the GPUs' own shares can be trusted.
pub fn pace(
    snapshot: &Snapshot,
    table: &Table,
    ports: &TrainingPorts,
    step_s: Option<f64>,
    has_shares: bool,
) -> Pace {
    let (blocks, gpus) = (table.blocks, || stats::spread_over(&table.rows, SAMPLED_GPUS));
    let by_block = |read: &dyn Fn(i64) -> f32| blocks.means(blocks.since(0).map(read).collect());
    let own = common(Source::OwnShares, gpus().map(|row| row.own.clone()).collect(), blocks.count);
    let rates = |source: Source| {
        let devices = match source {
            Source::TensorCycles => {
                gpus().map(|row| by_block(&|bucket| work(row.gpu, bucket))).collect()
            }
            Source::Bytes => {
                let hosts = stats::spread_over(&snapshot.live, SAMPLED_GPUS);
                let sent =
                    |member: usize, bucket| ports.sent(&snapshot.job.members[member], bucket);
                hosts
                    .map(|&member| by_block(&|bucket| sent(member, bucket).unwrap_or(f32::NAN)))
                    .collect()
            }
            Source::OwnShares => Vec::from_iter(has_shares.then(|| own.clone())),
        };
        let rates = common(source, devices, blocks.count);
        let usual = median(rates.iter().copied());
        let is_steady = stats::burst_noise(&rates) < STEADY_RATE * usual;
        (usual > 0.0 && (step_s.is_some() || is_steady)).then_some((source, rates))
    };
    let sources = [Source::TensorCycles, Source::Bytes, Source::OwnShares];
    let Some((source, rates)) = sources.into_iter().find_map(rates) else { return Pace::default() };

    let point_s = (STEPS_IN_A_POINT * step_s.unwrap_or(0.0)).min(LONGEST_POINT_S);
    let run = ((point_s / blocks.length_s()).ceil() as usize).max(1);
    let has_gpus = own.iter().any(|share| !share.is_nan());
    let mut top = vec![f32::NAN; blocks.count];
    for row in &table.rows {
        top.iter_mut().zip(&row.own).for_each(|(top, &own)| *top = own.max(*top));
    }
    let point = |run: Range<usize>| {
        let over = |values: &[f32]| values[run.clone()].iter().sum::<f32>() / run.len() as f32;
        let (step, own) = (stats::known(1.0 / over(&rates))?, over(&own));
        let is_stall = has_gpus && own.is_nan();

        let time = |share: f32| {
            if has_shares && source != Source::OwnShares { share * step } else { f32::NAN }
        };
        (!is_stall).then_some(Point {
            end_s: blocks.start_s(run.end),
            step,
            own: time(own),
            top: time(over(&top)),
        })
    };
    let starts = (blocks.count % run..blocks.count).step_by(run);
    Pace {
        kind: source as u64,
        points: starts.filter_map(|start| point(start..start + run)).collect(),
        block: BLOCK,
        is_per_work: source != Source::Bytes,
        span_s: run as f64 * blocks.length_s(),
        ..Pace::default()
    }
}
