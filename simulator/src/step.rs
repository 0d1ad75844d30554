//! One training step: how fast each rank and link is in it, and what all shapes do around it.

use crate::model::Model;
use crate::noise::Noise;
use crate::timeline::{State, Timeline};
use crate::transfer::{Communicator, Members, Purpose};
use crate::{FaultKind, LookAlike, Spec};
use laggard_telemetry::sample::Op;

/// The share of a step in the optimiser.
pub const OPTIMISER: f64 = 0.04;
/// Standard deviations from step to step: of the whole job, of a batch of equal sequences, and of
/// one GPU.
const JOB_JITTER: f64 = 0.0045;
const BATCH_JITTER: f64 = 0.002;
const GPU_JITTER: f64 = 0.008;
/// A growing batch stops at this many times its first size.
const MOST_GROWTH: f64 = 2.0;

/// What is done with a batch.
#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Training,
    /// Forward passes only.
    Evaluation,
}

pub struct Step<'a> {
    pub model: &'a Model,
    pub spec: &'a Spec,
    pub timeline: &'a mut Timeline,
    pub noise: Noise,
    number: u64,
    /// The passes over which gradients are accumulated in this step.
    pub passes: usize,
    /// How many times longer than usual each rank's kernels take.
    slowness: Vec<f64>,
    /// The size of each rank's batch, against the usual.
    batch: Vec<f64>,
    /// How many times longer each host's transfers take: to other hosts, and among its own GPUs.
    pub network_slowness: Vec<f64>,
    pub nvlink_slowness: Vec<f64>,
}

/// Whether step `number` is the last of `every`.
fn is_due(number: u64, every: u64) -> bool {
    (number + 1).is_multiple_of(every)
}

impl<'a> Step<'a> {
    /// Step `number`, with the faults as they are at `time_s`. Ranks wait here for their input.
    pub fn new(model: &'a Model, timeline: &'a mut Timeline, number: u64, time_s: f64) -> Self {
        let spec = &model.spec;
        let hosts = 0..spec.hosts.len();
        let mut step = Step {
            model,
            spec,
            timeline,
            noise: Noise::new(spec.seed, 1000 + number),
            number,
            passes: spec.shape.accumulation(),
            slowness: Vec::with_capacity(spec.ranks()),
            batch: Vec::with_capacity(spec.ranks()),
            nvlink_slowness: vec![1.0; hosts.len()],
            network_slowness: hosts.map(|host| spec.switch_factor(host, time_s)).collect(),
        };
        step.draw_work(time_s);
        step.apply_faults(time_s);
        step
    }

    fn draw_work(&mut self, time_s: f64) {
        let noise = &mut self.noise;
        let mut common = noise.around_one(JOB_JITTER);
        let (mut lengths, mut unevenness, mut growth) = (BATCH_JITTER, None, self.model.batch);
        for look_alike in &self.spec.look_alikes {
            match *look_alike {
                LookAlike::StepNoise(spread) => {
                    common *= noise.around_one(spread) * (1.0 + 0.02 * (time_s / 500.0).sin())
                }
                LookAlike::AllSlow { onset_s, size } if time_s >= onset_s => common *= 1.0 + size,
                LookAlike::SequenceLengths(spread) => lengths = spread,
                LookAlike::UnevenBatches(share) => unevenness = Some(share),
                LookAlike::GrowingBatch { every_s, by } => {
                    growth *= (1.0 + by * (time_s / every_s).floor()).min(MOST_GROWTH)
                }
                LookAlike::GarbageCollection { chance, pause_s } => {
                    for rank in (0..self.spec.ranks()).filter(|_| noise.happens(chance)) {
                        self.timeline.spend(rank, State::Idle, pause_s);
                    }
                }
                LookAlike::Checkpoints { every, stall_s } if is_due(self.number, every) => {
                    self.timeline.spend(0, State::Idle, stall_s)
                }
                _ => {}
            }
        }
        if self.passes > 1 {
            self.passes = (self.passes as f64 * growth).round().max(1.0) as usize;
            growth = 1.0;
        }
        let ranks_per_batch = self.spec.shape.ranks_per_batch(self.spec.gpus_per_host);
        for replica in self.model.silicon.chunks(ranks_per_batch) {
            let batch = match unevenness {
                Some(share) => noise.between(1.0 - share, 1.0 + share),
                None => noise.around_one(lengths),
            };
            for silicon in replica {
                self.batch.push(growth * batch);
                self.slowness.push(common * silicon * noise.around_one(GPU_JITTER));
            }
        }
    }

    fn apply_faults(&mut self, time_s: f64) {
        let (spec, per_host) = (self.spec, self.spec.gpus_per_host);
        let compute_s = self.model.serial_step_s * (1.0 - spec.transfer_share);
        for fault in &spec.faults {
            let size = fault.size_at(time_s, self.number);
            let gpus = (0..per_host).filter(|&gpu| fault.hits(gpu));
            let ranks = gpus.map(|gpu| fault.host * per_host + gpu);
            match fault.kind {
                kind if kind.slows_compute() => {
                    ranks.for_each(|rank| self.slowness[rank] *= 1.0 + size)
                }
                kind if kind.idles() => {
                    ranks.for_each(|rank| self.timeline.spend(rank, State::Idle, size * compute_s))
                }
                FaultKind::NvlinkErrors if spec.shape.splits_within_hosts(per_host) => {
                    self.nvlink_slowness[fault.host] *= 1.0 + size / self.model.exchange_share
                }
                // A ring between hosts also passes through NVLink within each.
                _ => self.network_slowness[fault.host] *= fault.transfer_factor(spec, size),
            }
        }
    }

    /// The passes, the optimiser, and whatever else is due after this step.
    pub fn play(mut self) {
        crate::shapes::play(&mut self, Mode::Training);
        self.all().for_each(|rank| self.run_kernels(rank, OPTIMISER));
        for look_alike in &self.spec.look_alikes {
            match *look_alike {
                LookAlike::Logging { every, with_gradients, pause_s }
                    if is_due(self.number, every) =>
                {
                    self.reduce_loss(with_gradients);
                    self.timeline.spend(0, State::Idle, pause_s);
                }
                LookAlike::Evaluation { every, batches } if is_due(self.number, every) => {
                    (0..batches).for_each(|_| crate::shapes::play(&mut self, Mode::Evaluation));
                    self.reduce_loss(false);
                }
                _ => {}
            }
        }
    }

    fn reduce_loss(&mut self, with_gradients: bool) {
        let stride = self.spec.shape.replica_stride(self.spec.gpus_per_host);
        if with_gradients && stride < self.spec.ranks() {
            self.across(stride, Op::AllReduce, 0.0);
        } else {
            self.collective(&Communicator::new(Purpose::Logging, self.all()), Op::AllReduce, 0.0);
        }
    }

    pub fn all(&self) -> Members {
        Members::neighbours(0, self.spec.ranks())
    }

    /// The share of a step in forward and backward passes, where `others` go to transfers.
    pub fn compute_share(&self, others: f64) -> f64 {
        (1.0 - OPTIMISER - others).max(OPTIMISER)
    }

    /// Works on the batch for what is `share` of a step on a sound GPU with a batch of usual size.
    #[inline]
    pub fn compute(&mut self, ranks: Members, share: f64) {
        ranks.for_each(|rank| self.run_kernels(rank, share * self.batch[rank]));
    }

    /// The same for work that does not depend on the batch.
    #[inline]
    pub fn run_kernels(&mut self, rank: usize, share: f64) {
        let seconds = share * self.model.serial_step_s * self.slowness[rank];
        self.timeline.spend(rank, State::Computing, seconds);
    }

    /// Holds the compute streams of `ranks` until a call ends at `end_s`.
    #[inline]
    pub fn wait(&mut self, ranks: Members, end_s: f64) {
        ranks.for_each(|rank| self.timeline.until(rank, State::Waiting, end_s));
    }

    /// How far the compute stream of `rank` has come.
    #[inline]
    pub fn now_s(&self, rank: usize) -> f64 {
        self.timeline.ranks[rank].now_s
    }
}
