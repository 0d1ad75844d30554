//! What healthy jobs do that can pass for a fault.

/// Something that slows a job or skews its data while no host is at fault.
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
    /// In each step, each replica's work is anywhere from this share under the mean to as far over.
    UnevenBatches(f64),
    /// Every so many steps the loss is all-reduced as a scalar, and rank 0 then spends `pause_s` on
    /// writing it down. With `with_gradients`, that call is made in the gradients' own groups.
    Logging { every: u64, with_gradients: bool, pause_s: f64 },
    /// Every so many steps the job makes forward passes alone, over `batches` batches.
    Evaluation { every: u64, batches: usize },
    /// The batch grows by the share `by` of its first size every `every_s`, until it has doubled. A
    /// job that accumulates gradients makes more passes, and any other makes longer ones.
    GrowingBatch { every_s: f64, by: f64 },
    /// Each host also has a slower Ethernet port, which is nearly idle. The `busy_host` sends a
    /// tenth as much over it as over a training port.
    ManagementPort { busy_host: Option<usize> },
    /// This share of the calls never reaches the agent: on one host, or on all.
    LostCalls { host: Option<usize>, share: f64 },
    /// A host's clock runs `rate` times as fast as the others.
    ClockRate { host: usize, rate: f64 },
    /// At `at_s` the job stops, and half a minute later it goes on with only its first `hosts`
    /// hosts. Its id and attempt stay, and its calls count from zero again. With `keeps_batch`, the
    /// ranks that are left share the work of those that are gone.
    ElasticRestart { at_s: f64, hosts: usize, keeps_batch: bool },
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
            LookAlike::UnevenBatches(_) => "uneven batches",
            LookAlike::Logging { .. } => "logging",
            LookAlike::Evaluation { .. } => "evaluation",
            LookAlike::GrowingBatch { .. } => "growing batch",
            LookAlike::ManagementPort { .. } => "management port",
            LookAlike::LostCalls { .. } => "lost calls",
            LookAlike::ClockRate { .. } => "clock rate",
            LookAlike::ElasticRestart { .. } => "elastic restart",
        }
    }
}
