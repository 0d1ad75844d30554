//! How a job's work is split between its ranks.

/// How the work is split between ranks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    /// Every rank computes, then all reduce their gradients.
    Data,
    /// The same, with the reduction running behind the backward pass in 4 to 8 buckets.
    Overlap,
    /// Groups of `width` ranks share each layer, and the groups are data parallel.
    Tensor { width: usize },
    /// Each host is a tensor-parallel stage of a one-forward-one-backward pipeline. The number of
    /// hosts must be a multiple of `stages`.
    Pipeline { stages: usize },
    /// Groups of `width` ranks hold one expert each and exchange tokens all to all.
    Expert { width: usize },
    /// PyTorch's DDP. Of a step's `accumulation` passes only the last reduces gradients, bucket by
    /// bucket behind its backward pass.
    Ddp { buckets: usize, equal_buckets: bool, accumulation: usize },
    /// Fully sharded data parallel: each layer is gathered from all ranks while the one before it
    /// computes, and its gradients are reduced and scattered while the next one does.
    Fsdp(Sharding),
    /// FSDP within groups of `shard_hosts` hosts, which all-reduce their shards' gradients. The
    /// number of hosts must be a multiple of `shard_hosts`.
    Hybrid { shard_hosts: usize, sharding: Sharding },
    /// Megatron's interleaved pipeline. Each host is a tensor-parallel stage that holds `chunks`
    /// parts of the model. A send runs behind the next pass, and lasts until it is received. The
    /// numbers of hosts and of `microbatches` must be multiples of `stages`. With as many hosts as
    /// stages, no rank has a replica.
    Interleaved { stages: usize, chunks: usize, microbatches: usize },
    /// Context parallel: `width` ranks share each sequence, and pass keys and values round a ring
    /// while they attend to those that they hold. The ranks must be a multiple of `width`.
    RingAttention { width: usize, layers: usize },
    /// As [`Shape::Expert`], with each exchange seen as NCCL reports it: a send and a receive for
    /// each peer. The ranks must be a multiple of `width`.
    AllToAll { width: usize },
    /// Reinforcement learning: each rank generates alone until its longest rollout ends, and then
    /// all train under FSDP. The logarithm of that time has `tail` as its standard deviation.
    Rollouts { tail: f64 },
}

/// The settings of a sharded job.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sharding {
    /// The units that are gathered one at a time.
    pub layers: usize,
    /// Forward and backward passes in a step.
    pub accumulation: usize,
    /// Whether a scalar all-reduce finds the gradients' norm before the optimiser runs.
    pub clips_gradients: bool,
}

impl Sharding {
    /// One pass a step through `layers`, with no clipping.
    pub const fn new(layers: usize) -> Sharding {
        Sharding { layers, accumulation: 1, clips_gradients: false }
    }
}

impl Shape {
    /// Whether it is FSDP or hybrid sharding.
    pub fn is_sharded(self) -> bool {
        matches!(self, Shape::Fsdp(_) | Shape::Hybrid { .. })
    }

    /// The stages of a pipeline.
    pub(crate) fn stages(self) -> Option<usize> {
        match self {
            Shape::Pipeline { stages } | Shape::Interleaved { stages, .. } => Some(stages),
            _ => None,
        }
    }

    /// The passes over which gradients are accumulated.
    pub(crate) fn accumulation(self) -> usize {
        match self {
            Shape::Ddp { accumulation, .. } => accumulation.max(1),
            Shape::Fsdp(sharding) | Shape::Hybrid { sharding, .. } => sharding.accumulation.max(1),
            _ => 1,
        }
    }

    /// How many neighbouring ranks work on the same batch.
    pub(crate) fn ranks_per_batch(self, gpus_per_host: usize) -> usize {
        match self {
            Shape::Tensor { width } | Shape::RingAttention { width, .. } => width,
            _ => self.stages().map_or(1, |stages| stages * gpus_per_host),
        }
    }

    /// How far apart the ranks lie that reduce gradients together.
    pub(crate) fn replica_stride(self, gpus_per_host: usize) -> usize {
        match self {
            Shape::Tensor { width } | Shape::Expert { width } | Shape::AllToAll { width } => width,
            Shape::Hybrid { shard_hosts, .. } => shard_hosts * gpus_per_host,
            _ => self.stages().map_or(1, |stages| stages * gpus_per_host),
        }
    }

    /// Whether the model is split between the GPUs of a host, so that NVLink has calls of its own.
    pub(crate) fn splits_within_hosts(self, gpus_per_host: usize) -> bool {
        match self {
            Shape::Tensor { .. } | Shape::Expert { .. } => true,
            Shape::Pipeline { .. } | Shape::Interleaved { .. } => true,
            Shape::Hybrid { shard_hosts, .. } => shard_hosts == 1,
            Shape::RingAttention { width, .. } | Shape::AllToAll { width } => {
                width <= gpus_per_host
            }
            _ => false,
        }
    }
}
