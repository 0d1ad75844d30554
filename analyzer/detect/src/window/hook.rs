//! What the PyTorch hook has said of one process over the window.

use super::series::Series;
use laggard_telemetry::report::Hook;

/// A part of a step that the hook times on the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Loader,
    Collection,
    Checkpoint,
}

impl Phase {
    pub const ALL: [Phase; 3] = [Phase::Loader, Phase::Collection, Phase::Checkpoint];
}

/// The column after the phases'.
const STEPS: usize = Phase::ALL.len();

#[derive(Clone, Default)]
pub struct HookWindow {
    /// From the latest report, without its steps and phases.
    pub latest: Hook,
    phases: Series<{ STEPS + 1 }>,
}

impl HookWindow {
    pub fn add(&mut self, hook: &Hook, bucket: i64, is_latest: bool) {
        if hook.steps > 0.0 {
            let values = [hook.loader_s, hook.collection_s, hook.checkpoint_s, hook.steps];
            self.phases.add(bucket, values.map(Some));
        }
        if is_latest {
            self.latest = with_phases(hook, Default::default());
        }
    }

    pub fn drop_before(&mut self, bucket: i64) {
        self.phases.drop_before(bucket);
    }

    /// The seconds of a phase in the mean step, from a bucket on.
    pub fn step_s(&self, phase: Phase, from_bucket: i64) -> Option<f32> {
        let buckets = self.phases.filled().filter(|&bucket| bucket >= from_bucket);
        let sum = |column| buckets.clone().map(|at| self.phases.get(at, column)).sum::<f32>();
        Some(sum(phase as usize) / sum(STEPS)).filter(|seconds| seconds.is_finite())
    }

    /// One bucket as a message.
    pub fn message_in(&self, bucket: i64) -> Option<Hook> {
        let values = self.phases.values(bucket)?;
        Some(with_phases(&self.latest, values.map(Option::unwrap_or_default)))
    }
}

fn with_phases(hook: &Hook, [loader_s, collection_s, checkpoint_s, steps]: [f32; 4]) -> Hook {
    Hook { steps, loader_s, collection_s, checkpoint_s, ..hook.clone() }
}
