//! What a simulated job is.

use crate::{Fault, LookAlike, Shape};

/// What the GPUs can report of their activity.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sensors {
    /// SM and tensor activity, as on Hopper.
    Activity,
    /// Power at an instant, as on A100.
    Power,
    /// Only power averaged over a second, as in `nvidia-smi` logs.
    AveragedPower,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Spec {
    pub id: String,
    pub attempt: u32,
    /// The time at which the job starts. All other times in a spec count from it.
    pub start_s: f64,
    pub hosts: Vec<String>,
    pub gpus_per_host: usize,
    pub hosts_per_switch: usize,
    pub shape: Shape,
    /// About how long a healthy step takes.
    pub step_s: f64,
    /// The share of that step for which the transfers of gradients and parameters would last if
    /// compute hid none of them. From about 0.5, an FSDP job is bound by its network.
    pub transfer_share: f64,
    pub sensors: Sensors,
    /// Whether collective timings are emitted.
    pub timings: bool,
    pub look_alikes: Vec<LookAlike>,
    pub faults: Vec<Fault>,
    pub seed: u64,
}

impl Spec {
    /// A healthy data-parallel job with one-second steps on hosts `PREFIX-0` and up, of 8 GPUs each.
    pub fn new(id: &str, prefix: &str, hosts: usize) -> Spec {
        Spec {
            id: id.into(),
            attempt: 0,
            start_s: 0.0,
            hosts: (0..hosts).map(|host| format!("{prefix}-{host}")).collect(),
            gpus_per_host: 8,
            hosts_per_switch: 16,
            shape: Shape::Data,
            step_s: 1.0,
            transfer_share: 0.2,
            sensors: Sensors::Activity,
            timings: true,
            look_alikes: Vec::new(),
            faults: Vec::new(),
            seed: 0,
        }
    }

    pub fn ranks(&self) -> usize {
        self.hosts.len() * self.gpus_per_host
    }

    /// Ranks with the same role are given the same work, by design.
    pub fn role(&self, rank: usize) -> usize {
        match self.shape {
            Shape::Expert { width } | Shape::AllToAll { width } => rank % width,
            shape => shape.stages().map_or(0, |stages| rank / self.gpus_per_host % stages),
        }
    }

    /// Every name that [`Self::shape_name`] gives.
    pub const SHAPE_NAMES: [&str; 13] = [
        "data",
        "overlap",
        "tensor",
        "pipeline",
        "expert",
        "ddp",
        "fsdp",
        "hybrid",
        "interleaved",
        "no-replica",
        "ring-attention",
        "all-to-all",
        "rollouts",
    ];

    /// The family of its shape. A pipeline in which no stage has a replica is one of its own.
    pub fn shape_name(&self) -> &'static str {
        match self.shape {
            shape if shape.stages() == Some(self.hosts.len()) => "no-replica",
            Shape::Data => "data",
            Shape::Overlap => "overlap",
            Shape::Tensor { .. } => "tensor",
            Shape::Pipeline { .. } => "pipeline",
            Shape::Expert { .. } => "expert",
            Shape::Ddp { .. } => "ddp",
            Shape::Fsdp(_) => "fsdp",
            Shape::Hybrid { .. } => "hybrid",
            Shape::Interleaved { .. } => "interleaved",
            Shape::RingAttention { .. } => "ring-attention",
            Shape::AllToAll { .. } => "all-to-all",
            Shape::Rollouts { .. } => "rollouts",
        }
    }

    /// Whether its replicas get markedly different amounts of work in a step.
    pub fn has_uneven_batches(&self) -> bool {
        let uneven = |like: &LookAlike| {
            matches!(like, LookAlike::SequenceLengths(_) | LookAlike::UnevenBatches(_))
        };
        matches!(self.shape, Shape::Rollouts { .. }) || self.look_alikes.iter().any(uneven)
    }

    /// When an elastic restart comes, and how many hosts it leaves.
    pub fn elastic_restart(&self) -> Option<(f64, usize)> {
        self.look_alike(|like| match like {
            LookAlike::ElasticRestart { at_s, hosts, .. } => {
                Some((at_s, hosts.max(1).min(self.hosts.len())))
            }
            _ => None,
        })
    }

    /// The first look-alike from which `read` gets something.
    pub(crate) fn look_alike<T>(&self, read: impl Fn(LookAlike) -> Option<T>) -> Option<T> {
        self.look_alikes.iter().copied().find_map(read)
    }

    /// How many times longer transfers take where a fault adds `size` to the step.
    pub(crate) fn transfer_factor(&self, size: f64) -> f64 {
        1.0 + size / self.transfer_share
    }

    /// How many times longer the busy switch makes the transfers of `host`.
    pub(crate) fn switch_factor(&self, host: usize, time_s: f64) -> f64 {
        let busy = |look_alike| match look_alike {
            LookAlike::BusySwitch { onset_s, size }
                if time_s >= onset_s && host < self.hosts_per_switch =>
            {
                Some(size)
            }
            _ => None,
        };
        self.look_alike(busy).map_or(1.0, |size| self.transfer_factor(size))
    }
}
