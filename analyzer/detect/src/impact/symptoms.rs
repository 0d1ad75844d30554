//! What a symptom costs the job, where no rank is seen to be late.
//!
//! A slow link slows every member of a ring alike, so lateness cannot place it. A counter does, and
//! its cost is how much the job slowed when that counter went wrong.

use super::before::{StepBefore, step_before};
use super::growth::WorkGrowth;
use super::{Basis, Candidate, links, slowdown_of};
use crate::measure::gpu_time::own_share::busy_share;
use crate::measure::pace::{Growth, Pace};
use crate::measure::ports::{Traffic, TrainingPorts};
use crate::measure::symptoms::{Effect, Kind, Load, Symptom};
use crate::measure::transfers::{Link, Links};
use crate::memory::Before;
use crate::model::Snapshot;
use crate::stats::Estimate;
use crate::window::series::{BUCKET_S, bucket_at};

/// A job has slowed with a symptom if its step grew by this many standard errors. Chance does that
/// once in 30,000 looks, and only a host that already has a symptom is looked at.
const SLOWED_ERRORS: f32 = 4.0;
/// Sparse readings give 20 points in a window, whose scatter is itself in doubt. A margin.
const SPARSE_SLOWED_ERRORS: f32 = 6.0;
/// The job must show this share of its slowdown within a minute of the symptom's full strength, and
/// must show it still. Otherwise the slowdown has some other cause. A margin under a half.
const SHOWN: f32 = 0.4;
const SOON_S: f64 = 60.0;
/// A late rank's cost is known only so well, and this multiple of it is not charged to a symptom.
const LATE_RANKS_COST: f32 = 1.5;
/// Hosts have the same fault if their symptoms' severities are within this factor. A margin.
const ALIKE: f32 = 3.0;
/// A clock that makes work this much longer is taken at its word at once. For a slighter one, the
/// counters get two minutes in which to show what it costs, and the GPU must be at work for two
/// thirds of the time. Margins.
const FAR_LOWER_CLOCK: f32 = 0.2;
const CLOCK_PATIENCE_S: f64 = 120.0;
const BUSY_ENOUGH: f32 = 2.0 / 3.0;
/// Sparse readings can catch a sound GPU in its dips, or one whose power limit costs nothing. Those
/// clocks move with the load, so a slight one must be held at one value for ten readings. NVIDIA's
/// clocks move in steps of 15 MHz, about 1%, and this is half of a step.
const HELD_S: f64 = 300.0;
const HELD_WITHIN: f32 = 0.005;
/// Work that takes this much longer is beyond the slack of most light stages. A margin.
const CRIPPLING_CLOCK: f32 = 0.35;
/// The bytes and waits of a minute price a path that has always been narrow.
const LEAST_SEEN_S: f64 = 60.0;

#[derive(Clone, Copy, Debug)]
pub struct PricedSymptom {
    pub kind: &'static Kind,
    /// When it first showed in the window. It may have come and gone since.
    pub first_seen_s: f64,
    pub pricing: Pricing,
    /// How much of its cost may be hidden behind compute, or in a pipeline's bubble.
    pub may_be_hidden: f32,
    /// The standard error of its cost, where that comes from the job's pace.
    pub cost_error: Option<f32>,
}

impl PricedSymptom {
    pub fn slows_work(&self) -> bool {
        self.kind.slows_work()
    }
}

/// Where a symptom's cost comes from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pricing {
    /// The job has been this much slower since the symptom began.
    JobSlowed(f32),
    /// The time that the job's bytes need on a path that has always been narrow.
    Traffic(Load),
    /// A clock is low, and nothing shows what that costs.
    ClockAlone,
    /// The job is not seen to be slower than it was before the symptom.
    NoSlowdown,
    /// The cost is that of another host with the same symptom, of which this one's part is not known.
    LikeAnotherHost,
}

#[derive(Clone, Copy)]
struct Price {
    pricing: Pricing,
    cost: Option<f32>,
    may_be_hidden: f32,
    cost_error: Option<f32>,
    /// The job's step before the symptom.
    step_before: Option<f32>,
}

impl Price {
    fn new(pricing: Pricing, cost: Option<f32>) -> Price {
        Price { pricing, cost, may_be_hidden: 0.0, cost_error: None, step_before: None }
    }
}

/// A kind of symptom that several hosts have, and with which the job has slowed.
struct Shared<'a> {
    /// The job goes at this one's pace.
    worst: &'a Symptom,
    /// The most that any of them is charged.
    cost: f32,
}

struct Pricer<'a> {
    snapshot: &'a Snapshot<'a>,
    pace: &'a Pace,
    growth: &'a WorkGrowth<'a>,
    /// `None` without timings.
    links: Option<&'a Links<'a>>,
    ports: TrainingPorts<'a>,
    late: &'a [Candidate],
}

/// What each symptom costs the job, beyond the ranks that are known to be `late`.
///
/// `compared` says whether a late rank would have been seen, and `has_steps` whether the job's step
/// is known.
pub fn price(
    snapshot: &Snapshot,
    symptoms: &[Symptom],
    (pace, growth, links): (&Pace, &WorkGrowth, Option<&Links>),
    late: &[Candidate],
    (compared, has_steps): (bool, bool),
) -> Vec<Candidate> {
    // Slow work shows as lateness, unless every peer of the rank is as slow. Sparse readings of
    // activity are too coarse to overrule a clock.
    let is_on_peer = |symptom: &Symptom| {
        symptoms.iter().any(|other| other.member != symptom.member && other.kind.is(symptom.kind))
    };
    let is_open = |symptom: &&Symptom| {
        let may_be_unseen = || !compared || is_on_peer(symptom) || snapshot.is_sparse();
        !symptom.kind.slows_work() || (late.is_empty() && !symptom.is_mild && may_be_unseen())
    };
    let symptoms: Vec<&Symptom> = symptoms.iter().filter(is_open).collect();
    if symptoms.is_empty() {
        return Vec::new();
    }
    let pricer = Pricer { snapshot, pace, growth, links, ports: TrainingPorts::of(snapshot), late };
    // Only where the job's steps and several hosts are seen can a low clock be shown to be harmless.
    let sees_the_job = has_steps && snapshot.live.len() > 1;
    let sees_waits = compared || pace.exposed.is_some();
    // A light stage can lose some clock at no cost, and a past shows whether this one has.
    let is_up_to_the_pace = |symptom: &Symptom| {
        let has_past = symptom.history.onset() > 0 && !pace.points.is_empty();
        snapshot.is_sparse() && has_past && symptom.severity() < CRIPPLING_CLOCK
    };
    let alone = |symptom: &Symptom| match (symptom.kind.effect, pricer.by_pace(symptom)) {
        // A GPU that had slowed the job by as much as the pace can show would be busier than its peers.
        (_, Some(price))
            if symptom.kind.slows_work()
                && sees_the_job
                && pace.waiting.is_some()
                && !is_on_peer(symptom) =>
        {
            Some(Price { pricing: Pricing::NoSlowdown, cost: Some(0.0), ..price })
        }
        (_, slowed @ Some(Price { pricing: Pricing::JobSlowed(_), .. })) => slowed,
        (Effect::NarrowPath(_), None) => pricer.by_traffic(symptom),
        (Effect::LowClock, by_pace) if is_up_to_the_pace(symptom) => by_pace,
        (Effect::LowClock, by_pace) if !(sees_the_job && (sees_waits || by_pace.is_some())) => {
            pricer.by_clock_alone(symptom).or(by_pace)
        }
        (_, by_pace) => by_pace,
    };
    let prices: Vec<Option<Price>> = symptoms
        .iter()
        .map(|symptom| Some(*symptom).filter(|symptom| !symptom.is_mild).and_then(alone))
        .collect();

    let mut shared: Vec<Shared> = Vec::new();
    for (&symptom, price) in symptoms.iter().zip(&prices) {
        let Some(Price { pricing: Pricing::JobSlowed(_), cost: Some(cost), .. }) = *price else {
            continue;
        };
        let elsewhere =
            |other: &&Symptom| other.member != symptom.member && other.kind.is(symptom.kind);
        match shared.iter_mut().find(|known| known.worst.kind.is(symptom.kind)) {
            Some(known) => {
                known.cost = known.cost.max(cost);
                // The job goes at the pace of the host that has least slack for its severity.
                let pull = |of: &Symptom| of.history.strength() / (cost + pricer.slack(of, cost));
                if pull(symptom) > pull(known.worst) {
                    known.worst = symptom;
                }
            }
            None if symptoms.iter().any(elsewhere) => shared.push(Shared { worst: symptom, cost }),
            None => {}
        }
    }
    let candidate = |(&symptom, price): (&&Symptom, Option<Price>)| {
        let shared = shared.iter().find(|shared| shared.worst.kind.is(symptom.kind));
        let Price { pricing, cost, may_be_hidden, cost_error, step_before } = match shared {
            Some(shared) => pricer.among_others(symptom, price, shared)?,
            None => price?,
        };
        Some(Candidate {
            member: symptom.member,
            ranks: Vec::new(),
            gpus: symptom.gpu.into_iter().collect(),
            onset_s: pricer.onset_s(symptom),
            cost: cost.map(|cost| pace.with_stalls(cost)),
            delay_s: None,
            before: Before { step: step_before, ..Before::default() },
            basis: Basis::Symptom(PricedSymptom {
                kind: symptom.kind,
                first_seen_s: snapshot
                    .start_s(symptom.history.first())
                    .max(snapshot.job.first_data_s),
                pricing,
                may_be_hidden,
                cost_error,
            }),
        })
    };
    symptoms.iter().zip(prices).filter_map(candidate).collect()
}

impl Pricer<'_> {
    fn onset_s(&self, symptom: &Symptom) -> f64 {
        self.snapshot.start_s(symptom.history.onset()).max(self.snapshot.job.first_data_s)
    }

    /// From the job's pace before the symptom and since. `None` if it was never seen without it.
    fn by_pace(&self, symptom: &Symptom) -> Option<Price> {
        let (snapshot, pace, onset_s) = (self.snapshot, self.pace, self.onset_s(symptom));
        if symptom.history.onset() == 0 && snapshot.age_s() <= snapshot.config.window_s {
            return None;
        }
        // Long steps are kept for longer than counters. A symptom that came later was not there then.
        let showed_at =
            |time_s: f64| match usize::try_from(bucket_at(time_s) - snapshot.buckets.start) {
                Ok(place) => symptom.history.shows(place),
                Err(_) => (symptom.history.first() > 0).then_some(false),
            };
        // Whether it showed in the middle and at the end of the point that ends then.
        let showed = |end_s: f64| [end_s - pace.span_s / 2.0, end_s].map(showed_at);
        let was_well = |end_s: f64| showed(end_s) == [Some(false); 2];
        // A fault that begins late in a bucket first shows in the next.
        let clear_s = onset_s - BUCKET_S;
        let StepBefore { step: before, is_remembered } =
            step_before(snapshot, pace, (symptom.member, clear_s), was_well)?;
        let is_suspect = is_remembered && snapshot.suspected(symptom.member).is_some();
        // What a steady symptom costs was settled while the window held its onset.
        let has_grown = snapshot.start_s(symptom.history.full_strength()) > onset_s + SOON_S;
        let is_settled = is_remembered && !has_grown && symptom.history.onset() == 0;

        // The bucket in which it came is only partly slow. A run too short to measure has the pace of earlier ones.
        let since = pace
            .step_since(onset_s + BUCKET_S / 2.0)
            .or_else(|| pace.mean_step(|end_s| showed(end_s) == [Some(true); 2]));
        let since = since.filter(|since| {
            let rise = since.mean - before.mean;
            let lasts =
                pace.latest_step(onset_s).is_none_or(|step| step - before.mean > SHOWN * rise);
            let is_its_own = || !is_settled && self.slowed_with(symptom, before, *since, was_well);
            rise > 0.0 && lasts && (is_suspect || is_its_own())
        });
        let slowdown = since.map(|since| {
            let slowed = since.mean / before.mean;
            (slowed / self.growth.factor(pace, (symptom.member, onset_s), slowed) - 1.0).max(0.0)
        });
        let cost = slowdown.unwrap_or(0.0) * symptom.history.duty();
        let pricing = slowdown.map_or(Pricing::NoSlowdown, Pricing::JobSlowed);
        let cost_error =
            since.map(|since| since.above(before).1 / before.mean * symptom.history.duty());
        Some(Price {
            cost_error,
            step_before: Some(before.mean),
            ..Price::new(pricing, Some(cost))
        })
    }

    /// Whether the job slowed beyond chance and late ranks, when the symptom came, and in the part
    /// of the step that it touches.
    fn slowed_with(
        &self,
        symptom: &Symptom,
        before: Estimate,
        since: Estimate,
        was_well: impl Fn(f64) -> bool,
    ) -> bool {
        let (pace, onset_s) = (self.pace, self.onset_s(symptom));
        let (rise, error) = since.above(before);
        let came_too = |late: &&Candidate| {
            late.onset_s > onset_s || pace.is_shortly_before(late.onset_s, onset_s)
        };
        let by_late_ranks =
            self.late.iter().filter(came_too).filter_map(|late| late.cost).fold(0.0, f32::max);
        let errors = if self.snapshot.is_sparse() { SPARSE_SLOWED_ERRORS } else { SLOWED_ERRORS };
        let is_real = rise - LATE_RANKS_COST * by_late_ranks * before.mean >= errors * error;

        let full_s = self.snapshot.start_s(symptom.history.full_strength());
        let early = pace.step_soon_after(full_s, SOON_S);
        let came_with_it = early.is_some_and(|early| early - before.mean >= SHOWN * rise);

        let then = pace.level(|end_s| pace.is_shortly_before(end_s, onset_s) && was_well(end_s));
        let growth =
            then.zip(pace.level(|end_s| end_s > full_s)).map(|(then, now)| now.growth(then));
        let in_its_part = growth.is_some_and(|growth| {
            growth == Growth::Unknown || (growth == Growth::Transfers) != symptom.kind.slows_work()
        });
        is_real && came_with_it && in_its_part
    }

    /// How full the symptom's path is, if it is one that is narrower than it should be.
    fn load(&self, symptom: &Symptom) -> Option<Load> {
        let Effect::NarrowPath(load) = symptom.kind.effect else { return None };
        let (snapshot, onset) = (self.snapshot, symptom.history.onset());
        let mut ports = snapshot.job.members[symptom.member].ports.iter();
        let own = ports.find(|port| Some(&port.name) == symptom.port.as_ref());
        let own = own
            .and_then(|port| Traffic::of(snapshot, port, onset))
            .filter(|own| own.load().is_some());
        let traffic = own.or_else(|| self.ports.busiest(snapshot, symptom.member, onset))?;
        load(symptom, traffic).filter(links::is_possible)
    }

    /// From the time that the host's bytes need on a path that has always been narrow.
    fn by_traffic(&self, symptom: &Symptom) -> Option<Price> {
        let (snapshot, pace) = (self.snapshot, self.pace);
        let load = self.load(symptom).filter(|_| snapshot.age_s() >= LEAST_SEEN_S)?;
        let ratio =
            |link: &Link| if link.is_within_host() { 1.0 } else { load.narrow / load.sound };
        let lost = match self.links {
            Some(links) => {
                links::lost_in_transfers(snapshot, pace, links.times(symptom.member, ratio)?)
            }
            None => links::lost_to(load, pace.exposed?)?,
        };
        let cost = slowdown_of(lost) * symptom.history.duty();
        // Transfers this short could run behind compute and leave the job's other waits as they are.
        let may_be_hidden = if load.narrow < links::LEAST_EXPOSED {
            cost
        } else {
            self.unknown_slack(symptom, 0.0, lost) * (1.0 + cost)
        };
        Some(Price { may_be_hidden, ..Price::new(Pricing::Traffic(load), Some(cost)) })
    }

    /// Where the counters cannot show what a low clock costs, it is taken at its word.
    fn by_clock_alone(&self, symptom: &Symptom) -> Option<Price> {
        let snapshot = self.snapshot;
        let gpu = snapshot.job.members[symptom.member].gpu(symptom.gpu?)?;
        let has_time_to_spare = busy_share(gpu, &snapshot.buckets) < BUSY_ENOUGH;
        let has_lasted = match snapshot.is_sparse() {
            true => symptom.history.steady_buckets(HELD_WITHIN) as f64 * BUCKET_S >= HELD_S,
            false => snapshot.age_s() >= CLOCK_PATIENCE_S,
        };
        let is_due = symptom.severity() >= FAR_LOWER_CLOCK || (has_lasted && !has_time_to_spare);
        is_due.then_some(Price::new(Pricing::ClockAlone, None))
    }

    /// By how much a host's transfers may grow at no cost, on the scale of the job's `cost`.
    fn slack(&self, symptom: &Symptom, cost: f32) -> f32 {
        let share = if crosses_hosts(symptom) { self.pace.role(symptom.member).slack } else { 0.0 };
        share * (1.0 + cost)
    }

    /// The most of a step that a host may have as slack, where no timings give that. The job has
    /// lost between the shares `surely_lost` and `lost` of it to the fault.
    fn unknown_slack(&self, symptom: &Symptom, surely_lost: f32, lost: f32) -> f32 {
        if !self.pace.roles.is_empty() || !crosses_hosts(symptom) {
            return 0.0;
        }
        let bubble = links::bubble(self.snapshot, self.pace, &self.ports, lost);
        if bubble > 0.0 { links::BACKWARD_SHARE * (bubble + lost - surely_lost) } else { 0.0 }
    }

    /// One host's part of what the job has lost to a symptom that others have too.
    fn among_others(
        &self,
        symptom: &Symptom,
        own: Option<Price>,
        shared: &Shared,
    ) -> Option<Price> {
        let Shared { worst, cost: most } = *shared;
        let ratio = match symptom.is_mild {
            true => symptom.severity() / worst.severity(),
            false => symptom.history.strength() / worst.history.strength(),
        };
        let own = match own {
            Some(own @ Price { pricing: Pricing::JobSlowed(_), cost: Some(cost), .. }) => {
                let part = ((cost + self.slack(worst, cost)) * ratio - self.slack(symptom, cost))
                    .min(cost)
                    .max(0.0);
                let lost = cost / (1.0 + cost);
                let may_be_hidden = self.unknown_slack(symptom, lost, lost) * (1.0 + cost);
                Some(Price { cost: Some(part), may_be_hidden, ..own })
            }
            Some(Price { pricing: Pricing::NoSlowdown, .. }) | None => own,
            Some(_) => return own,
        };
        let least = self.snapshot.least_slowdown(symptom.member);
        if own.and_then(|own| own.cost).is_some_and(|cost| cost >= least) || ratio * ALIKE < 1.0 {
            return own;
        }
        // It counts as slow with the worst, so that a shared incident cannot pass for a few hosts.
        let step_before = own.and_then(|own| own.step_before);
        Some(Price { step_before, ..Price::new(Pricing::LikeAnotherHost, Some(most)) })
    }
}

/// What a host does within itself, over NVLink or in its GPUs, holds up its every pass and has no slack.
fn crosses_hosts(symptom: &Symptom) -> bool {
    symptom.port.is_some() || matches!(symptom.kind.effect, Effect::NarrowPath(_))
}
