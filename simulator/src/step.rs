//! Plays out one training step. A collective ends at the latest arrival plus its transfer, and a
//! ring transfers at the pace of its slowest link.

use crate::noise::Noise;
use crate::timeline::{Flow, Group, State, Timeline};
use crate::{FaultKind, LookAlike, Shape, Spec};
use laggard_telemetry::sample::Op;

/// Each port's rate, in bytes a second.
pub const LINK_BYTES_PER_S: f64 = 50e9;
const DATA: u8 = 1;
const TENSOR: u8 = 2;
const PIPELINE: u8 = 3;
const EXPERT: u8 = 4;
const WORLD: Group = (5, 0);
/// The shares of a step in the optimiser, and in tensor-parallel or expert exchanges.
const OPTIMISER: f64 = 0.04;
const INNER_TRANSFERS: f64 = 0.06;

type Members = std::iter::StepBy<std::ops::Range<usize>>;

/// What stays the same from step to step.
pub struct Model {
    pub spec: Spec,
    /// Each GPU's own slowness.
    pub silicon: Vec<f64>,
    /// Each role's work, against the usual.
    role_loads: Vec<f64>,
    buckets: usize,
    /// The share of a link's rate that a ring achieves.
    efficiency: f64,
}

impl Model {
    pub fn new(spec: Spec) -> Self {
        let mut noise = Noise::new(spec.seed, 1);
        let spread = spec.look_alike(|like| {
            if let LookAlike::OldFleet(spread) = like { Some(spread) } else { None }
        });
        let silicon =
            (0..spec.ranks()).map(|_| noise.around_one(spread.unwrap_or(0.003))).collect();
        let hot =
            spec.look_alike(
                |like| if let LookAlike::HotExperts(hot) = like { Some(hot) } else { None },
            );
        let role_loads = match spec.shape {
            Shape::Pipeline { stages } => (0..stages).map(|_| noise.between(0.95, 1.0)).collect(),
            Shape::Expert { width } => {
                let draws: Vec<f64> = (0..width).map(|_| noise.unit().powi(3)).collect();
                let (mean, most) = (
                    draws.iter().sum::<f64>() / width as f64,
                    draws.iter().copied().fold(0.0, f64::max),
                );
                draws
                    .iter()
                    .map(|draw| {
                        (1.0 + hot.unwrap_or(0.04) * (draw - mean) / (most - mean).max(1e-9))
                            .max(0.1)
                    })
                    .collect()
            }
            _ => vec![1.0],
        };
        let buckets =
            if spec.shape == Shape::Overlap { 4 + noise.below(5) } else { 1 + noise.below(3) };
        Model { spec, silicon, role_loads, buckets, efficiency: noise.between(0.6, 0.9) }
    }

    /// Plays step `number` from where the ranks are, with the faults as they are at `time_s`.
    pub fn play(&self, timeline: &mut Timeline, number: u64, time_s: f64) {
        let mut step = Step::new(self, timeline, number, time_s);
        match self.spec.shape {
            Shape::Data => step.data(),
            Shape::Overlap => step.overlap(),
            Shape::Tensor { width } => step.tensor(width),
            Shape::Pipeline { stages } => step.pipeline(stages),
            Shape::Expert { width } => step.expert(width),
        }
        step.finish();
    }
}

struct Step<'a> {
    model: &'a Model,
    spec: &'a Spec,
    timeline: &'a mut Timeline,
    noise: Noise,
    /// How many times longer each rank's work takes in this step.
    work: Vec<f64>,
    /// The same for each host's transfers to other hosts, and among its own GPUs.
    outer: Vec<f64>,
    inner: Vec<f64>,
}

impl<'a> Step<'a> {
    fn new(model: &'a Model, timeline: &'a mut Timeline, number: u64, time_s: f64) -> Self {
        let (spec, per_host) = (&model.spec, model.spec.gpus_per_host);
        let mut noise = Noise::new(spec.seed, 1000 + number);
        let mut common = noise.around_one(0.0045);
        let (mut lengths, mut idle_s) = (0.002, vec![0.0; spec.ranks()]);
        for look_alike in &spec.look_alikes {
            match *look_alike {
                LookAlike::StepNoise(spread) => {
                    common *= noise.around_one(spread) * (1.0 + 0.02 * (time_s / 500.0).sin())
                }
                LookAlike::AllSlow { onset_s, size } if time_s >= onset_s => common *= 1.0 + size,
                LookAlike::SequenceLengths(spread) => lengths = spread,
                LookAlike::GarbageCollection { chance, pause_s } => {
                    idle_s
                        .iter_mut()
                        .for_each(|idle_s| *idle_s += pause_s * f64::from(noise.unit() < chance));
                }
                LookAlike::Checkpoints { every, stall_s } if number % every == every - 1 => {
                    idle_s[0] += stall_s
                }
                _ => {}
            }
        }
        // Ranks that share a model replica share its batch.
        let replica = match spec.shape {
            Shape::Tensor { width } => width,
            Shape::Pipeline { stages } => stages * per_host,
            _ => 1,
        };
        let mut batch = 1.0;
        let mut work = Vec::with_capacity(spec.ranks());
        for (rank, silicon) in model.silicon.iter().enumerate() {
            batch = if rank % replica == 0 { noise.around_one(lengths) } else { batch };
            work.push(common * batch * silicon * noise.around_one(0.008));
        }

        let mut outer: Vec<f64> =
            (0..spec.hosts.len()).map(|host| spec.switch_factor(host, time_s)).collect();
        let mut inner = vec![1.0; spec.hosts.len()];
        for fault in &spec.faults {
            let size = fault.size_at(time_s, number);
            for rank in
                (0..per_host).filter(|&gpu| fault.hits(gpu)).map(|gpu| fault.host * per_host + gpu)
            {
                work[rank] *= 1.0 + size * f64::from(fault.kind.slows_compute());
                idle_s[rank] += size
                    * spec.step_s
                    * (1.0 - spec.transfer_share)
                    * f64::from(fault.kind.idles());
            }
            let is_flat = matches!(spec.shape, Shape::Data | Shape::Overlap);
            match fault.kind {
                FaultKind::NvlinkErrors if !is_flat => {
                    inner[fault.host] *= 1.0 + size / INNER_TRANSFERS
                }
                kind if kind.slows_transfers() => {
                    outer[fault.host] *= fault.transfer_factor(spec, size)
                }
                _ => {}
            }
        }
        idle_s
            .into_iter()
            .enumerate()
            .for_each(|(rank, idle_s)| timeline.spend(rank, State::Idle, idle_s));
        Step { model, spec, timeline, noise, work, outer, inner }
    }

    fn all(&self) -> Members {
        (0..self.spec.ranks()).step_by(1)
    }

    fn compute(&mut self, ranks: Members, share: f64) {
        ranks.for_each(|rank| {
            self.timeline.spend(rank, State::Computing, share * self.spec.step_s * self.work[rank])
        });
    }

    /// When a transfer of `share` of a healthy step ends, and its bytes for each rank.
    fn transfer(&mut self, members: &Members, start_s: f64, share: f64) -> (f64, f64) {
        let per_host = self.spec.gpus_per_host;
        let hosts = || members.clone().map(|rank| rank / per_host);
        let is_local = hosts().next() == hosts().next_back();
        let factors = if is_local { &self.inner } else { &self.outer };
        let slowest = hosts().map(|host| factors[host]).fold(1.0, f64::max);
        let seconds = share * self.spec.step_s;
        let end_s = start_s + 2e-5 + seconds * slowest * self.noise.around_one(0.02);
        let ports = crate::sensors::ports(self.spec) as f64;
        let bytes = seconds * self.model.efficiency * LINK_BYTES_PER_S * ports / per_host as f64;
        if !is_local {
            hosts().for_each(|host| self.timeline.flow(host, Flow { start_s, end_s, bytes }));
        }
        (end_s, bytes.max(4.0))
    }

    fn collective(&mut self, members: Members, group: Group, op: Op, share: f64) {
        let latest_s =
            members.clone().map(|rank| self.timeline.ranks[rank].now_s).fold(0.0, f64::max);
        let (end_s, bytes) = self.transfer(&members, latest_s, share);
        for rank in members {
            self.timeline.call(
                rank,
                (group, op, None),
                bytes,
                (self.timeline.ranks[rank].now_s, end_s),
            );
            self.timeline.until(rank, State::Waiting, end_s);
        }
    }

    /// One collective in each group of `width` neighbouring ranks.
    fn within(&mut self, width: usize, kind: u8, op: Op, share: f64) {
        for first in (0..self.spec.ranks()).step_by(width) {
            self.collective(
                (first..(first + width).min(self.spec.ranks())).step_by(1),
                (kind, first),
                op,
                share,
            );
        }
    }

    /// One collective in each group of ranks that lie `width` apart.
    fn across(&mut self, width: usize, op: Op, share: f64) {
        (0..width).for_each(|first| {
            self.collective((first..self.spec.ranks()).step_by(width), (DATA, first), op, share)
        });
    }

    fn data(&mut self) {
        self.compute(self.all(), 1.0 - OPTIMISER - self.spec.transfer_share);
        let share = self.spec.transfer_share / self.model.buckets as f64;
        (0..self.model.buckets).for_each(|_| self.across(1, Op::AllReduce, share));
    }

    fn overlap(&mut self) {
        let (buckets, transfers) = (self.model.buckets as f64, self.spec.transfer_share);
        let work = 1.0 - OPTIMISER - transfers / buckets;
        self.compute(self.all(), work / 3.0);
        let mut free_s = 0.0;
        for _ in 0..self.model.buckets {
            self.compute(self.all(), 2.0 / 3.0 * work / buckets);
            let latest_s = self.timeline.ranks.iter().map(|rank| rank.now_s).fold(free_s, f64::max);
            let (end_s, bytes) = self.transfer(&self.all(), latest_s, transfers / buckets);
            for rank in self.all() {
                let start_s = self.timeline.ranks[rank].now_s.max(free_s);
                self.timeline.call(rank, ((DATA, 0), Op::AllReduce, None), bytes, (start_s, end_s));
            }
            free_s = end_s;
        }
        self.all().for_each(|rank| self.timeline.until(rank, State::Waiting, free_s));
    }

    fn tensor(&mut self, width: usize) {
        const LAYERS: f64 = 4.0;
        for _ in 0..LAYERS as usize {
            self.compute(
                self.all(),
                (1.0 - OPTIMISER - INNER_TRANSFERS - self.spec.transfer_share) / LAYERS,
            );
            self.within(width, TENSOR, Op::AllReduce, INNER_TRANSFERS / LAYERS);
        }
        self.across(width, Op::ReduceScatter, self.spec.transfer_share / 2.0);
        self.across(width, Op::AllGather, self.spec.transfer_share / 2.0);
    }

    fn expert(&mut self, width: usize) {
        const LAYERS: f64 = 2.0;
        let half = (1.0 - OPTIMISER - INNER_TRANSFERS - self.spec.transfer_share) / LAYERS / 2.0;
        for _ in 0..LAYERS as usize {
            self.compute(self.all(), half);
            self.within(width, EXPERT, Op::AllToAll, INNER_TRANSFERS / LAYERS / 2.0);
            for rank in self.all() {
                let tokens = self.model.role_loads[rank % width] * self.noise.around_one(0.03);
                self.compute((rank..rank + 1).step_by(1), half * tokens);
            }
            self.within(width, EXPERT, Op::AllToAll, INNER_TRANSFERS / LAYERS / 2.0);
        }
        self.across(width, Op::AllReduce, self.spec.transfer_share / 2.0);
        self.collective(self.all(), (DATA, width), Op::AllReduce, self.spec.transfer_share / 2.0);
    }

    fn pipeline(&mut self, stages: usize) {
        let microbatches = (2 * stages).clamp(4, 8);
        for first in (0..self.spec.hosts.len()).step_by(stages) {
            // When each stage's forward and backward results reach its neighbour.
            let mut arrivals = vec![[Vec::new(), Vec::new()]; stages];
            while arrivals[0][1].len() < microbatches {
                for stage in 0..stages {
                    let [forwards, backwards] = [0, 1].map(|pass| arrivals[stage][pass].len());
                    let pass = usize::from(
                        forwards == microbatches || forwards - backwards >= stages - stage,
                    );
                    let from = if pass == 0 {
                        stage.checked_sub(1)
                    } else {
                        Some(stage + 1).filter(|&next| next < stages)
                    };
                    let input = from.map(|from| {
                        (from, arrivals[from][pass].get([forwards, backwards][pass]).copied())
                    });
                    let input = match input {
                        _ if backwards == microbatches => continue,
                        Some((_, None)) => continue,
                        Some((from, Some(arrival_s))) => Some((first + from, arrival_s)),
                        None => None,
                    };
                    let slots = (microbatches + stages - 1) as f64;
                    let done_s = self.pass((first, stage, stages), pass, input, slots);
                    arrivals[stage][pass].push(done_s);
                }
            }
        }
        let width = stages * self.spec.gpus_per_host;
        if self.spec.hosts.len() > stages {
            self.across(width, Op::ReduceScatter, self.spec.transfer_share / 2.0);
            self.across(width, Op::AllGather, self.spec.transfer_share / 2.0);
        }
    }

    /// One stage's forward (0) or backward (1) pass. Returns when its result reaches the next.
    fn pass(
        &mut self,
        (first, stage, stages): (usize, usize, usize),
        pass: usize,
        input: Option<(usize, f64)>,
        slots: f64,
    ) -> f64 {
        let (host, per_host) = (first + stage, self.spec.gpus_per_host);
        let ranks = (host * per_host..(host + 1) * per_host).step_by(1);
        let link = |rank: usize, op, other: usize| {
            (
                (PIPELINE, first * per_host + rank % per_host),
                op,
                Some((other * per_host + rank % per_host) as u32),
            )
        };
        let share = 0.01 / slots;
        let bytes = share * self.spec.step_s * LINK_BYTES_PER_S;
        for (rank, (from, arrival_s)) in ranks.clone().filter_map(|rank| Some((rank, input?))) {
            let start_s = self.timeline.ranks[rank].now_s;
            let end_s = arrival_s.max(start_s + 1e-5);
            self.timeline.call(rank, link(rank, Op::Recv, from), bytes, (start_s, end_s));
            self.timeline.until(rank, State::Waiting, end_s);
        }
        let heavy = |like| {
            if let LookAlike::HeavyLastStage(forward, backward) = like {
                Some([forward, backward])
            } else {
                None
            }
        };
        let heavy = self
            .spec
            .look_alike(heavy)
            .filter(|_| stage == stages - 1)
            .map_or(1.0, |heavy| heavy[pass]);
        let work = (1.0 - OPTIMISER - INNER_TRANSFERS - self.spec.transfer_share) / slots
            * (1 + pass) as f64
            / 3.0;
        self.compute(ranks.clone(), work * heavy * self.model.role_loads[stage]);
        if per_host > 1 {
            self.collective(
                ranks.clone(),
                (TENSOR, host),
                Op::AllReduce,
                INNER_TRANSFERS / slots / 2.0,
            );
        }
        let start_s = self.timeline.ranks[host * per_host].now_s;
        let Some(to) = (if pass == 0 {
            Some(stage + 1).filter(|&next| next < stages)
        } else {
            stage.checked_sub(1)
        }) else {
            return start_s;
        };
        let end_s =
            start_s + share * self.spec.step_s * self.outer[host].max(self.outer[first + to]);
        self.timeline.flow(
            host,
            Flow {
                start_s,
                end_s,
                bytes: bytes * crate::sensors::ports(self.spec) as f64 * self.model.efficiency,
            },
        );
        for rank in ranks {
            self.timeline.call(rank, link(rank, Op::Send, first + to), bytes, (start_s, end_s));
            self.timeline.until(rank, State::Waiting, end_s);
        }
        end_s
    }

    /// The gradient norm, where no collective has joined all ranks yet, then the optimiser.
    fn finish(&mut self) {
        if matches!(self.spec.shape, Shape::Tensor { .. } | Shape::Pipeline { .. }) {
            self.collective(self.all(), WORLD, Op::AllReduce, 0.0);
        }
        self.compute(self.all(), OPTIMISER);
    }
}

/// How much longer the mean step from `from_s` to `to_s` is for the faults of `host` alone.
///
/// The same steps are played with and without them, on the same random numbers.
pub fn true_slowdown(spec: &Spec, host: usize, from_s: f64, to_s: f64) -> f64 {
    let mean_step_s = |faults| {
        let is_stall = |like: &LookAlike| matches!(like, LookAlike::Checkpoints { .. });
        let look_alikes = spec.look_alikes.iter().copied().filter(|like| !is_stall(like)).collect();
        let model = Model::new(Spec { faults, look_alikes, ..spec.clone() });
        let (steps, mut timeline) =
            (120_u32, Timeline::new(spec.hosts.len(), spec.ranks(), false, false));
        let end_s =
            |timeline: &Timeline| timeline.ranks.iter().map(|rank| rank.now_s).fold(0.0, f64::max);
        (0..steps).for_each(|n| {
            model.play(
                &mut timeline,
                n.into(),
                from_s + (to_s - from_s) * (f64::from(n) + 0.5) / f64::from(steps),
            )
        });
        let stalls = |like| {
            if let LookAlike::Checkpoints { every, stall_s } = like {
                Some(stall_s / every as f64)
            } else {
                None
            }
        };
        end_s(&timeline) / f64::from(steps) + spec.look_alike(stalls).unwrap_or(0.0)
    };
    mean_step_s(spec.faults.iter().copied().filter(|fault| fault.host == host).collect())
        / mean_step_s(Vec::new())
        - 1.0
}
