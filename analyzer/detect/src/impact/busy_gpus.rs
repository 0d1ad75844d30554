//! What a GPU costs that computes or idles while its peers wait.

use super::{Basis, Candidate};
use crate::measure::activity::{Activity, Busy, SAMPLE, Subject};
use crate::measure::pace::Pace;
use crate::memory::Before;
use crate::model::Snapshot;
use crate::stats::{self, mean, median, quantile};
use crate::window::devices::gpu;

#[derive(Clone, Copy, Debug)]
pub struct BusyGpu {
    pub index: u32,
    pub found: Busy,
    pub peers: usize,
    /// The share of the time in which its peers wait for it.
    pub delay: f32,
    /// Whether it spends that time with no kernel to run.
    pub idles: bool,
}

impl BusyGpu {
    pub fn excess(&self) -> (f32, usize) {
        (self.found.rise.exp_m1(), self.peers)
    }
}

pub fn price(snapshot: &Snapshot, activity: &Activity) -> Vec<Candidate> {
    let Activity { subjects, pace, step_s, jitter, .. } = activity;
    let others = activity.others();
    let price = |found: &Busy| {
        describe(snapshot, found, &subjects[found.subject], &others, pace, (*step_s, *jitter))
    };
    activity.busy.iter().map(price).collect()
}

/// `jitter` is how much own time varies from step to step.
fn describe(
    snapshot: &Snapshot,
    found: &Busy,
    subject: &Subject,
    others: &[&Subject],
    pace: &Pace,
    (step_s, jitter): (Option<f64>, f32),
) -> Candidate {
    let since = |values: &[f32]| mean(values[found.onset..].iter().copied());
    let own = since(&subject.own);
    let busiest = quantile(stats::spread_over(others, SAMPLE).map(|other| since(&other.own)), 0.97);
    let delay = (own * (1.0 - (-found.rise).exp())).min(0.9);
    let onset_s = snapshot.start_s(found.onset);
    // The job may have slowed for some other reason before.
    let (all, last) = (
        pace.mean_step(|end_s| end_s < onset_s),
        pace.mean_step(|end_s| (onset_s - 70.0..onset_s).contains(&end_s)),
    );
    let past = if last.count >= 2 && last.mean > all.mean + all.error { last } else { all };
    let step =
        snapshot.step_before(subject.member, false).or((past.count >= 2).then_some(past.mean));
    let range = snapshot.since(found.onset);
    let idle_of =
        |subject: &Subject| 1.0 - median(subject.gpu.series.column(&range, gpu::UTILIZATION));
    let idle =
        idle_of(subject) - median(stats::spread_over(others, 31).map(|other| idle_of(other)));
    let (index, starved) = (subject.gpu.index, idle >= 0.5 * delay);
    let slowdown = match step {
        // A GPU that is far from the busiest is not what the job waits for.
        Some(_) if own < 0.85 * busiest => 0.0,
        Some(step) => {
            let since = pace.mean_step(|end_s| end_s > onset_s);
            let is_new = snapshot.suspected(subject.member).is_none();
            let doubt = if is_new { since.error.hypot(past.error.max(0.0)).max(0.0) } else { 0.0 };
            ((since.mean - 1.5 * doubt) / step - 1.0).min(1.2 * delay / (1.0 - delay))
        }
        // Where even this GPU waits so much, it may only idle while it would have waited.
        None if starved && own < 0.6 => 0.0,
        None => {
            // Even without it, each step would wait for the unluckiest of the others.
            let unlucky = (0.7 * (jitter - 0.01)).max(0.005)
                * (2.0 * (others.len().max(2) as f32).ln()).sqrt();
            let delay = (delay - unlucky * (own - delay)).min(own - busiest + 0.01);
            delay / (1.0 - delay)
        }
    };
    let host = &snapshot.job.members[subject.member];
    Candidate {
        member: subject.member,
        ranks: host
            .ranks
            .iter()
            .filter(|rank| rank.gpu == Some(index))
            .filter_map(|rank| rank.job_rank())
            .collect(),
        gpus: vec![index],
        onset_s: onset_s.max(snapshot.job.first_data_s),
        basis: Basis::BusyGpu(BusyGpu {
            index,
            found: *found,
            peers: others.len(),
            delay,
            idles: starved,
        }),
        delay_s: step_s.map(|step_s| delay * step_s as f32),
        cost: Some(slowdown.max(0.0)),
        before: Before {
            gpus: found.changed.then_some((index, found.usual)).into_iter().collect(),
            step,
            ..Before::default()
        },
    }
}
