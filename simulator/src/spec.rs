//! What a simulated job is.

use crate::Fault;

/// How the work is split between ranks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    /// Every rank computes, then all reduce their gradients.
    Data,
    /// The same, with the reduction running behind the backward pass.
    Overlap,
    /// Groups of `width` ranks share each layer, and the groups are data parallel.
    Tensor { width: usize },
    /// Each host is a tensor-parallel stage of a one-forward-one-backward pipeline. The number of
    /// hosts must be a multiple of `stages`.
    Pipeline { stages: usize },
    /// Groups of `width` ranks hold one expert each and exchange tokens all to all.
    Expert { width: usize },
}

/// Something that slows or skews a job while no host is at fault.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LookAlike {
    /// GPUs differ in speed, with this standard deviation.
    OldFleet(f64),
    /// Whole steps differ in length with this standard deviation, and drift by 2%.
    StepNoise(f64),
    /// The last stage's forward and backward passes take this many times longer.
    HeavyLastStage(f64, f64),
    /// Each replica's work differs from step to step, with this standard deviation.
    SequenceLengths(f64),
    /// A rank pauses for `pause_s`, with this chance in each step.
    GarbageCollection { chance: f64, pause_s: f64 },
    /// Rank 0 stalls for `stall_s` every so many steps.
    Checkpoints { every: u64, stall_s: f64 },
    /// The busiest expert has this share more tokens than the mean.
    HotExperts(f64),
    /// One host runs hot, and another's port and GPU count a trickle of errors, at no cost.
    HarmlessWear,
    /// From `onset_s`, congestion at the first switch lengthens the step by about `size`.
    BusySwitch { onset_s: f64, size: f64 },
    /// From `onset_s`, every rank computes longer by `size`.
    AllSlow { onset_s: f64, size: f64 },
}

impl LookAlike {
    pub fn name(self) -> &'static str {
        match self {
            LookAlike::OldFleet(_) => "old fleet",
            LookAlike::StepNoise(_) => "step noise",
            LookAlike::HeavyLastStage(..) => "heavy last stage",
            LookAlike::SequenceLengths(_) => "sequence lengths",
            LookAlike::GarbageCollection { .. } => "garbage collection",
            LookAlike::Checkpoints { .. } => "checkpoints",
            LookAlike::HotExperts(_) => "hot experts",
            LookAlike::HarmlessWear => "harmless wear",
            LookAlike::BusySwitch { .. } => "busy switch",
            LookAlike::AllSlow { .. } => "all slow",
        }
    }
}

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
    /// The share of that step for which the gradients' transfer lasts.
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
            Shape::Pipeline { stages } => rank / self.gpus_per_host % stages,
            Shape::Expert { width } => rank % width,
            _ => 0,
        }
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
