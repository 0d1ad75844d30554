//! What a GPU costs that computes or idles while its peers wait.

use super::{Basis, Candidate, links, slowdown_of};
use crate::measure::gpu_time::own_share::busy_share;
use crate::measure::gpu_time::{Activity, Busy, Reference};
use crate::measure::idle::sat_idle;
use crate::measure::ports::TrainingPorts;
use crate::memory::Before;
use crate::model::Snapshot;
use crate::stats::{self, Estimate, mean};

/// A GPU is charged at most this multiple of its own delay, however much the job has slowed. A
/// margin for the error in the activity of a waiting GPU.
const MOST_OF_DELAY: f32 = 1.2;
/// A stage can idle for as long as the first forward pass takes to reach it, which is a third of
/// the bubble. This is that with a margin.
const IDLE_BUBBLE: f32 = 0.4;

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
    step_before: Option<Estimate>,
}

impl Delayed {
    fn new(snapshot: &Snapshot, activity: &Activity, found: Busy) -> Delayed {
        let (row, blocks, rise) =
            (&activity.table.rows[found.row], activity.table.blocks, found.rise);
        let (own, onset_s) =
            (mean(row.own[rise.onset..].iter().copied()), blocks.start_s(rise.onset));
        let remembered = snapshot
            .step_before(row.member, false)
            .filter(|_| snapshot.suspected(row.member).is_some());
        let remembered = remembered.map(|mean| Estimate { mean, error: 0.0, count: 0 });
        Delayed {
            found,
            member: row.member,
            onset_s,
            own,
            busy: busy_share(row.gpu, &blocks.since(rise.onset)),
            delay: own.min(1.0) * -(-rise.size).exp_m1(),
            step_before: remembered.or_else(|| activity.pace.step_before(onset_s, |_| true)),
        }
    }
}

pub fn price(snapshot: &Snapshot, activity: &Activity) -> Vec<Candidate> {
    let delayed: Vec<Delayed> =
        activity.busy.iter().map(|&found| Delayed::new(snapshot, activity, found)).collect();
    let Some(worst) = delayed.iter().max_by(|a, b| a.delay.total_cmp(&b.delay)) else {
        return Vec::new();
    };
    let (pace, ports) = (&activity.pace, TrainingPorts::of(snapshot));
    let bubble = links::bubble(snapshot, pace, &ports, worst.delay);
    // However fast its GPUs, a step lasts as long as its transfers.
    let above_transfers = 1.0 - links::transfer_share(snapshot, &ports).unwrap_or(0.0).min(1.0);
    let slowest_sound = activity.slowest_sound(0);

    let candidate = |gpu: &Delayed| {
        let (index, rise) = (activity.table.rows[gpu.found.row].gpu.index, gpu.found.rise);
        let idles = sat_idle(snapshot, gpu.member, &[index], gpu.onset_s, gpu.delay);
        let in_bubble = if idles { IDLE_BUBBLE * bubble } else { 0.0 };
        let (cost, cost_error) = match gpu.step_before.zip(pace.step_since(gpu.onset_s)) {
            // The job goes at the pace of the worst GPU, and would be that much faster for this one.
            Some((before, since)) => {
                let ahead = (worst.delay - gpu.delay).max(worst.busy - gpu.busy);
                let shares_it = delayed.iter().any(|other| other.member != gpu.member);
                let ahead = ahead + if shares_it { in_bubble } else { 0.0 };
                let ratio = since.mean / before.mean;
                let cost = (ratio * (1.0 - ahead) - 1.0).min(MOST_OF_DELAY * gpu.delay * ratio);
                (cost, Some(since.above(before).1 / before.mean))
            }
            None => {
                let waited =
                    slowest_sound.map_or(0.0, |sound| waited_for(gpu, sound, activity.jitter));
                let lost = (waited - in_bubble).min(above_transfers);
                (lost * (1.0 + slowdown_of(lost + worst.delay - gpu.delay)), None)
            }
        };
        let ranks =
            snapshot.job.members[gpu.member].ranks.iter().filter(|rank| rank.gpu == Some(index));
        let (found, peers, delay) = (gpu.found, activity.sound_count, gpu.delay);
        Candidate {
            member: gpu.member,
            ranks: ranks.filter_map(|rank| rank.job_rank()).collect(),
            gpus: vec![index],
            onset_s: gpu.onset_s.max(snapshot.job.first_data_s),
            cost: Some(cost.max(0.0)),
            delay_s: activity.step_s.map(|step_s| delay * step_s as f32),
            before: Before {
                gpus: (rise.reference != Reference::Peers)
                    .then_some((index, rise.usual))
                    .into_iter()
                    .collect(),
                step: gpu.step_before.map(|before| before.mean),
                ..Before::default()
            },
            basis: Basis::BusyGpu(BusyGpu { index, found, peers, delay, idles, cost_error }),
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
