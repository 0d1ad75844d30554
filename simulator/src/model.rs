//! What stays the same from step to step: all that a spec leaves to its seed.

use crate::noise::Noise;
use crate::step::Step;
use crate::timeline::Timeline;
use crate::{LookAlike, Shape, Spec};

/// The standard deviation of speed between sound GPUs of one model.
const SILICON_SPREAD: f64 = 0.003;
/// How far the busiest expert is above the mean where routing is balanced.
const BALANCED_EXPERTS: f64 = 0.04;
/// How many healthy steps are played to find how long one is.
const TRIAL_STEPS: u32 = 4;

#[derive(Clone)]
pub struct Model {
    pub spec: Spec,
    /// How long a step would take if nothing overlapped. Shapes give their parts as shares of it.
    pub serial_step_s: f64,
    /// Each GPU's own slowness.
    pub silicon: Vec<f64>,
    /// Each role's work, against the usual.
    pub role_loads: Vec<f64>,
    /// Each bucket's or layer's share of the parameters.
    pub parts: Vec<f64>,
    /// The share of a link's rate that a ring achieves.
    pub efficiency: f64,
    /// The share of a step in the exchanges that split a model between ranks.
    pub exchange_share: f64,
    /// How many times larger gradients are than parameters: 2 where they are reduced in FP32.
    pub gradient_size: f64,
    /// Whether the source of timings gives the size of each group.
    pub gives_group_sizes: bool,
    /// Each rank's batch, against the one that the job started with.
    pub batch: f64,
}

/// Each expert's tokens against the mean, where the busiest has the share `hot` more.
fn expert_loads(noise: &mut Noise, width: usize, hot: f64) -> Vec<f64> {
    let draws: Vec<f64> = (0..width).map(|_| noise.unit().powi(3)).collect();
    let mean = draws.iter().sum::<f64>() / width as f64;
    let most = draws.iter().copied().fold(0.0, f64::max);
    let load = |draw: &f64| (1.0 + hot * (draw - mean) / (most - mean).max(1e-9)).max(0.1);
    draws.iter().map(load).collect()
}

fn role_loads(noise: &mut Noise, spec: &Spec) -> Vec<f64> {
    let hot = spec.look_alike(|like| match like {
        LookAlike::HotExperts(hot) => Some(hot),
        _ => None,
    });
    match spec.shape {
        Shape::Expert { width } | Shape::AllToAll { width } => {
            expert_loads(noise, width, hot.unwrap_or(BALANCED_EXPERTS))
        }
        shape => (0..shape.stages().unwrap_or(0)).map(|_| noise.between(0.95, 1.0)).collect(),
    }
}

fn parts(noise: &mut Noise, shape: Shape) -> Vec<f64> {
    // The first unit of a sharded model also holds the embedding.
    let mut layers = |count: usize| {
        let mut sizes = vec![1.0; count.max(1)];
        sizes[0] = noise.between(1.0, 3.0);
        sizes
    };
    let sizes = match shape {
        Shape::Fsdp(sharding) | Shape::Hybrid { sharding, .. } => layers(sharding.layers),
        Shape::Rollouts { .. } => layers(crate::shapes::POLICY.layers),
        Shape::Ddp { buckets, equal_buckets: true, .. } => vec![1.0; buckets.max(1)],
        // A bucket is closed by the first tensor that takes it over its limit.
        Shape::Ddp { buckets, .. } => {
            (0..buckets.max(1)).map(|_| noise.log_between(1.0, 6.0)).collect()
        }
        Shape::Overlap => vec![1.0; 4 + noise.below(5)],
        _ => vec![1.0; 1 + noise.below(3)],
    };
    let total: f64 = sizes.iter().sum();
    sizes.iter().map(|size| size / total).collect()
}

impl Model {
    pub fn new(spec: Spec) -> Self {
        let noise = &mut Noise::new(spec.seed, 1);
        let spread = spec.look_alike(|like| match like {
            LookAlike::OldFleet(spread) => Some(spread),
            _ => None,
        });
        let spread = spread.unwrap_or(SILICON_SPREAD);
        let mut model = Model {
            serial_step_s: spec.step_s,
            silicon: (0..spec.ranks()).map(|_| noise.around_one(spread)).collect(),
            role_loads: role_loads(noise, &spec),
            parts: parts(noise, spec.shape),
            efficiency: noise.between(0.6, 0.9),
            exchange_share: noise.log_between(0.02, 0.18),
            gradient_size: noise.pick(&[1.0, 2.0]),
            gives_group_sizes: noise.happens(0.8),
            batch: 1.0,
            spec,
        };
        // The shares of these shapes add up to a step. In the others, overlap hides some of them.
        let adds_up = matches!(
            model.spec.shape,
            Shape::Data
                | Shape::Overlap
                | Shape::Tensor { .. }
                | Shape::Pipeline { .. }
                | Shape::Expert { .. }
        );
        if !adds_up {
            model.serial_step_s *= model.spec.step_s / model.healthy_step_s();
        }
        model
    }

    fn healthy_step_s(&self) -> f64 {
        let spec = Spec { faults: Vec::new(), look_alikes: Vec::new(), ..self.spec.clone() };
        Model { spec, ..self.clone() }.time_s((0..TRIAL_STEPS).map(|number| (number, 0.0)))
            / f64::from(TRIAL_STEPS)
    }

    /// The job that an elastic restart leaves.
    pub fn after_restart(&self) -> Model {
        let mut model = self.clone();
        let Some((_, hosts)) = self.spec.elastic_restart() else { return model };
        model.spec.hosts.truncate(hosts);
        model.spec.faults.retain(|fault| fault.host < hosts);
        model.silicon.truncate(model.spec.ranks());
        let keeps_batch =
            |like| matches!(like, LookAlike::ElasticRestart { keeps_batch: true, .. });
        if self.spec.look_alikes.iter().copied().any(keeps_batch) {
            model.batch *= self.spec.hosts.len() as f64 / hosts as f64;
        }
        model
    }

    /// Plays step `number` from where the ranks are, with the faults as they are at `time_s`.
    pub fn play(&self, timeline: &mut Timeline, number: u64, time_s: f64) {
        Step::new(self, timeline, number, time_s).play();
    }

    /// How long these steps take in all. Each has a number, and the time that sets its faults.
    pub fn time_s(&self, steps: impl Iterator<Item = (u32, f64)>) -> f64 {
        let mut timeline = Timeline::new(self.spec.hosts.len(), self.spec.ranks(), false, false);
        steps.for_each(|(number, time_s)| self.play(&mut timeline, number.into(), time_s));
        timeline.latest_s()
    }
}
