//! What a GPU costs that computes or idles while its peers wait.

use super::before::step_before;
use super::growth::WorkGrowth;
use super::{Basis, Candidate, links, slowdown_of};
use crate::measure::gpu_time::own_share::busy_share;
use crate::measure::gpu_time::{Activity, Busy, Reference};
use crate::measure::idle::{self, sat_idle};
use crate::measure::ports::TrainingPorts;
use crate::memory::Before;
use crate::model::Snapshot;
use crate::stats::{self, Estimate, mean};

/// A job that has slowed by over this multiple of a GPU's delay has some other trouble too, and the
/// GPU is priced as if it had no past. A margin for the error in the activity of a waiting GPU.
const MOST_OF_DELAY: f32 = 1.2;
/// A stage can idle for as long as the first forward pass takes to reach it, which is a third of
/// the bubble. This is that with a margin.
const IDLE_BUBBLE: f32 = 0.4;

/// A GPU has always idled if it did so for this share of the time more than its peers before its
/// rise. A margin: utilisation is given in whole percent.
const IDLED_BEFORE: f32 = 0.02;

#[derive(Clone, Copy, Debug)]
pub struct BusyGpu {
    pub index: u32,
    pub found: Busy,
    pub peers: usize,
    /// The share of the time by which it is busier than it should be.
    pub delay: f32,
    /// Whether it spends that time with no kernel to run.
    pub idles: bool,
    /// The standard error of its cost, where that comes from the job's pace.
    pub cost_error: Option<f32>,
    /// How much of its cost may lie in time for which its role would have waited anyway.
    pub may_be_hidden: f32,
    /// Whether it has idled from the start, and may be rank 0's.
    pub idles_as_rank_0: bool,
}

impl BusyGpu {
    pub fn excess(&self) -> (f32, usize) {
        (self.found.rise.size.exp_m1(), self.peers)
    }
}

/// One busy GPU, since its onset.
struct Delayed {
    found: Busy,
    member: usize,
    onset_s: f64,
    own: f32,
    /// Its share of time outside waits, on a scale that holds between roles.
    busy: f32,
    delay: f32,
    idles: bool,
    idles_as_rank_0: bool,
    step_before: Option<Estimate>,
}

impl Delayed {
    fn new(snapshot: &Snapshot, activity: &Activity, found: Busy) -> Delayed {
        let (row, blocks, rise) =
            (&activity.table.rows[found.row], activity.table.blocks, found.rise);
        let (own, onset_s) =
            (mean(row.own[rise.onset..].iter().copied()), blocks.start_s(rise.onset));
        // A fault that comes and goes has slowed some of the earlier steps too.
        let was_well = |end_s: f64| {
            let excess = blocks.at(end_s).checked_sub(1).and_then(|block| row.excess.get(block));
            !excess.is_some_and(|excess| {
                excess - rise.usual > (rise.size / 2.0).max(activity.odd_block)
            })
        };
        // A fault that begins late in a block first shows in the next.
        let clear_s = onset_s - blocks.length_s();
        let before = step_before(snapshot, &activity.pace, (row.member, clear_s), was_well);
        let delay = own.min(1.0) * -(-rise.size).exp_m1();
        let idles = sat_idle(snapshot, row.member, &[row.gpu.index], onset_s, delay);
        let idled_before = || {
            let before = snapshot.buckets.start..blocks.since(rise.onset).start;
            rise.reference == Reference::Peers
                || idle::excess(snapshot, row.member, &[row.gpu.index], &before)
                    .is_some_and(|idle| idle >= IDLED_BEFORE)
        };
        Delayed {
            found,
            member: row.member,
            onset_s,
            own,
            busy: busy_share(row.gpu, &blocks.since(rise.onset)),
            delay,
            idles,
            idles_as_rank_0: may_be_rank_0(snapshot, row.member, row.gpu.index)
                // Its own share may be too high for other reasons too, such as its role.
                && sat_idle(snapshot, row.member, &[row.gpu.index], onset_s, delay / 2.0)
                && idled_before(),
            step_before: before.map(|before| before.step),
        }
    }
}

pub fn price(snapshot: &Snapshot, activity: &Activity, growth: &WorkGrowth) -> Vec<Candidate> {
    let delayed: Vec<Delayed> =
        activity.busy.iter().map(|&found| Delayed::new(snapshot, activity, found)).collect();
    // What rank 0 always does for the others is part of the job, as the sound GPUs' work is.
    let (by_design, faulty): (Vec<&Delayed>, Vec<_>) =
        delayed.iter().partition(|gpu| gpu.idles_as_rank_0);
    let worst = faulty
        .iter()
        .chain(by_design.iter().filter(|_| faulty.is_empty()))
        .max_by(|a, b| a.delay.total_cmp(&b.delay));
    let Some(worst) = worst else { return Vec::new() };
    let several_hosts = faulty.iter().any(|gpu| gpu.member != worst.member);
    let (pace, ports) = (&activity.pace, TrainingPorts::of(snapshot));
    let bubble = links::bubble(snapshot, pace, &ports, worst.delay);
    // However fast its GPUs, a step lasts as long as its transfers.
    let [above_transfers, surely_above] = links::above_transfers(snapshot, &ports);

    let rank_0 = by_design.iter().map(|gpu| gpu.own).fold(0.0, f32::max);

    let candidate = |gpu: &Delayed| {
        let (index, rise) = (activity.table.rows[gpu.found.row].gpu.index, gpu.found.rise);
        // If its delay is hidden there, the job has lost nothing, and all of the waiting is bubble.
        let in_bubble =
            if gpu.idles && bubble > 0.0 { IDLE_BUBBLE * (bubble + worst.delay) } else { 0.0 };
        let ahead = (worst.delay - gpu.delay).max(0.0);
        let is_its_own = |(before, since): &(Estimate, Estimate)| {
            since.mean / before.mean - 1.0 <= MOST_OF_DELAY * slowdown_of(gpu.delay + ahead)
        };
        let with_present_work = |(before, since): (Estimate, Estimate)| {
            let factor = growth.factor(pace, (gpu.member, gpu.onset_s), since.mean / before.mean);
            (Estimate { mean: factor * before.mean, ..before }, since)
        };
        let paces = gpu
            .step_before
            .zip(pace.step_since(gpu.onset_s))
            .map(with_present_work)
            .filter(is_its_own);
        let (cost, cost_error, hidden) = match paces {
            // The job goes at the pace of the worst GPU, and this one has its part of that.
            Some((before, since)) => {
                let ratio = since.mean / before.mean;
                let part = (1.0 - 1.0 / ratio) * gpu.delay / (gpu.delay + ahead);
                // If the job's roles differ, this GPU's may have had time to spare.
                let least = 1.0 - 1.0 / ratio - ahead.max(worst.busy - gpu.busy) - in_bubble;
                let hidden = if several_hosts { (part - least).max(0.0) } else { 0.0 };
                (part * ratio, Some(since.above(before).1 / before.mean), hidden)
            }
            None => {
                let slowest_sound = activity.slowest_sound(rise.onset).unwrap_or(f32::INFINITY);
                let lost = waited_for(gpu, slowest_sound, activity.jitter).min(above_transfers);
                let behind_transfers = (lost - surely_above).max(0.0);
                let behind_rank_0 =
                    if gpu.idles_as_rank_0 { 0.0 } else { (rank_0 - slowest_sound).max(0.0) };
                (
                    lost * (1.0 + slowdown_of(lost + ahead)),
                    None,
                    in_bubble + behind_rank_0 + behind_transfers,
                )
            }
        };
        let ranks =
            snapshot.job.members[gpu.member].ranks.iter().filter(|rank| rank.gpu == Some(index));
        let Delayed { found, delay, idles, idles_as_rank_0, .. } = *gpu;
        let (peers, may_be_hidden) = (activity.sound_count, hidden * (1.0 + cost));
        Candidate {
            member: gpu.member,
            ranks: ranks.filter_map(|rank| rank.job_rank()).collect(),
            gpus: vec![index],
            onset_s: gpu.onset_s.max(snapshot.job.first_data_s),
            cost: Some(pace.with_stalls(cost.max(0.0))),
            delay_s: activity.step_s.map(|step_s| delay * step_s as f32),
            before: Before {
                gpus: (rise.reference != Reference::Peers)
                    .then_some((index, rise.usual))
                    .into_iter()
                    .collect(),
                step: gpu.step_before.map(|before| before.mean),
                ..Before::default()
            },
            basis: Basis::BusyGpu(BusyGpu {
                index,
                found,
                peers,
                delay,
                idles,
                cost_error,
                may_be_hidden,
                idles_as_rank_0,
            }),
        }
    };
    delayed.iter().map(candidate).collect()
}

/// The share of the step for which the job waits for a GPU and would not if it were sound. Even
/// then, each step would wait for the `slowest_sound` GPU.
fn waited_for(gpu: &Delayed, slowest_sound: f32, jitter: f32) -> f32 {
    let beyond = |own: f32| stats::expected_positive(own - slowest_sound, jitter * own);
    beyond(gpu.own) - beyond(gpu.own - gpu.delay)
}

/// Without timings, rank 0 is taken to be on a host's first GPU. Slurm and MPI give it to the host
/// with the lowest number. Where hosts are not numbered alike, any may have it.
fn may_be_rank_0(snapshot: &Snapshot, member: usize, index: u32) -> bool {
    let host = &snapshot.job.members[member];
    let on_it = host.ranks.iter().filter(|rank| rank.gpu == Some(index));
    if let Some(rank) = on_it.filter_map(|rank| rank.job_rank()).min() {
        return rank == 0;
    }
    let numbered = |member: usize| {
        let name = snapshot.name(member);
        let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
        Some((stem, name[stem.len()..].parse::<u64>().ok()?))
    };
    let comes_later = numbered(member).is_some_and(|(stem, number)| {
        snapshot
            .live
            .iter()
            .filter_map(|&other| numbered(other))
            .any(|other| other.0 == stem && other.1 < number)
    });
    host.gpus.first().is_some_and(|first| first.index == index) && !comes_later
}
