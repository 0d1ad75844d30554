//! GPU time that was lost, and won back.

use laggard_detect::named;
use laggard_detect::result::{JobResult, Verdict};

named! {
    /// What GPU time was lost to. Each is the verdict of that name.
    LossCause {
        Straggler = "straggler",
        Widespread = "widespread",
        Network = "network",
        Hung = "hung",
        Workload = "workload",
    }
}

impl LossCause {
    /// `None` for a verdict that names no trouble.
    pub fn of(verdict: Verdict) -> Option<LossCause> {
        LossCause::ALL.iter().copied().find(|cause| cause.name() == verdict.name())
    }
}

/// How many of a job's GPUs its slowdown wastes: the GPU-hours lost in each hour.
pub fn gpus_lost(job: &JobResult) -> f64 {
    let share = match job.verdict {
        Verdict::Hung => 1.0,
        Verdict::Healthy | Verdict::Unknown => 0.0,
        _ => job.slowdown.map_or(0.0, wasted_share),
    };
    share * job.gpu_count as f64
}

fn wasted_share(slowdown: f64) -> f64 {
    1.0 - 1.0 / (1.0 + slowdown.max(0.0))
}

/// GPU-seconds, spread evenly over some time.
#[derive(Clone, Debug, PartialEq)]
pub struct Loss {
    pub start_s: f64,
    pub end_s: f64,
    pub gpu_s: f64,
    /// `None` if they were won back.
    pub cause: Option<LossCause>,
    /// The suspect that they are charged to.
    pub host: Option<String>,
}

/// A move off a slow host, after which the job was measured to be faster.
#[derive(Clone, Copy, Debug)]
pub struct Move {
    /// When the job stopped, and when it ran again.
    pub stopped_s: f64,
    pub resumed_s: f64,
    /// The step time before over that after, less 1.
    pub speedup: f64,
}

impl Move {
    /// When the job has made up for the time in which it stood still. It wins only from then on.
    pub(crate) fn breaks_even_s(self) -> f64 {
        self.resumed_s + (self.resumed_s - self.stopped_s).max(0.0) / self.speedup
    }

    /// The share of its GPUs that the job would still be losing.
    pub(crate) fn share_won(self) -> f64 {
        wasted_share(self.speedup)
    }
}
