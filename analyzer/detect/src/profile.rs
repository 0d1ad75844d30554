//! What a job does in a step, so that another run of the same work can be told from other work.

use crate::measure::gpu_time::own_share;
use crate::measure::pace::Pace;
use crate::measure::ports::TrainingPorts;
use crate::model::Snapshot;
use crate::stats::{self, mean};
use crate::view::Profile;
use std::collections::BTreeMap;

/// Counters are averaged over two minutes: a few steps of the slowest jobs.
const BUCKETS: i64 = 12;
/// Stages differ, so the sample is large enough to hold each about as often in any order of hosts.
const SAMPLED_HOSTS: usize = 127;

/// What a profile needs of an evaluation.
#[derive(Clone, Copy)]
pub struct RecentPace {
    step_s: f64,
    /// Zero without timings.
    calls: u64,
    computing: Option<f32>,
}

impl RecentPace {
    /// `None` until the job has kept a pace for a while.
    pub fn of(pace: &Pace, step_s: Option<f64>) -> Option<RecentPace> {
        let level = pace.recent()?;
        Some(RecentPace {
            step_s: step_s?,
            calls: if pace.in_seconds { pace.kind } else { 0 },
            computing: level.top.or(level.own).map(|own| own / level.step),
        })
    }
}

pub fn of_job(snapshot: &Snapshot, pace: RecentPace) -> Profile {
    let RecentPace { step_s, calls, computing } = pace;
    let hosts = stats::spread_over(&snapshot.live, SAMPLED_HOSTS);
    let hosts = hosts.map(|&member| &snapshot.job.members[member]);
    let buckets = snapshot.last(BUCKETS);
    let positive = |value: f32| (value > 0.0 && value.is_finite()).then_some(value);

    let gpus = hosts.clone().flat_map(|host| &host.gpus);
    let cycles_per_s =
        mean(gpus.map(|gpu| mean(buckets.clone().map(|at| own_share::work(gpu, at)))));
    let step_bytes = if calls == 0 {
        let ports = TrainingPorts::of(snapshot);
        let sent = |host| mean(buckets.clone().filter_map(|at| ports.sent(host, at)));
        mean(hosts.map(sent)) * step_s as f32
    } else {
        let ranks = hosts.flat_map(|host| &host.ranks);
        mean(ranks.map(|rank| rank.transfers.iter().map(|it| it.latest.step_bytes).sum()))
    };
    let mut gpu_models = BTreeMap::<&str, usize>::new();
    for gpu in snapshot.job.members.iter().flat_map(|host| &host.gpus) {
        *gpu_models.entry(&gpu.model).or_default() += 1;
    }
    Profile {
        calls,
        gpu_models: gpu_models.into_iter().map(|(model, count)| (model.into(), count)).collect(),
        step_s,
        compute_s: computing.and_then(positive).map(|share| f64::from(share) * step_s),
        step_bytes: positive(step_bytes).map(f64::from),
        step_cycles: positive(cycles_per_s).map(|per_s| f64::from(per_s) * step_s),
    }
}
