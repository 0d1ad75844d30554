//! What a symptom costs the job, where no rank is seen to be late.
//!
//! A slow link slows every member of a ring alike, so lateness cannot place it. A counter does, and
//! its cost is how much the job slowed when that counter went wrong.

use super::{Basis, Candidate, links, slowdown_of};
use crate::measure::pace::{Growth, Pace};
use crate::measure::ports::{Traffic, TrainingPorts};
use crate::measure::symptoms::{Effect, Kind, Load, Symptom};
use crate::memory::Before;
use crate::model::Snapshot;
use crate::stats::Estimate;
use crate::window::series::{BUCKET_S, bucket_at};

/// A job has slowed with a symptom if its step grew by this many standard errors. Chance does that
/// once in 30,000 looks, and only a host that already has a symptom is looked at.
const SLOWED_ERRORS: f32 = 4.0;
/// The job must show this share of its slowdown within a minute of the symptom's full strength, and
/// must show it still. Otherwise the slowdown has some other cause. A margin under a half.
const SHOWN: f32 = 0.4;
const SOON_S: f64 = 60.0;
/// A late rank's cost is known only so well, and this multiple of it is not charged to a symptom.
const LATE_RANKS_COST: f32 = 1.5;
/// Hosts have the same fault if their symptoms' severities are within this factor. A margin.
const ALIKE: f32 = 3.0;
/// The bytes and waits of a minute price a path that has always been narrow.
const LEAST_SEEN_S: f64 = 60.0;

#[derive(Clone, Copy, Debug)]
pub struct PricedSymptom {
    pub kind: &'static Kind,
    pub pricing: Pricing,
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
    /// The job's step before the symptom.
    step_before: Option<f32>,
}

struct Pricer<'a> {
    snapshot: &'a Snapshot<'a>,
    pace: &'a Pace,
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
    pace: &Pace,
    late: &[Candidate],
    (compared, has_steps): (bool, bool),
) -> Vec<Candidate> {
    // Slow work shows as lateness, unless every peer of the rank is as slow.
    let is_open =
        |symptom: &&Symptom| !symptom.kind.slows_work() || (late.is_empty() && !symptom.is_mild);
    let symptoms: Vec<&Symptom> = symptoms.iter().filter(is_open).collect();
    if symptoms.is_empty() {
        return Vec::new();
    }
    let pricer = Pricer { snapshot, pace, ports: TrainingPorts::of(snapshot), late };
    // With no steps or no other host to see, nothing can show a low clock to be harmless.
    let sees_the_job = has_steps && snapshot.live.len() > 1;
    let alone = |symptom: &Symptom| {
        let by_pace = pricer.by_pace(symptom);
        match (symptom.kind.effect, by_pace) {
            (Effect::NarrowPath(load), None) => pricer.by_traffic(symptom, load),
            (Effect::LowClock, Some(Price { pricing: Pricing::JobSlowed(_), .. })) => by_pace,
            (Effect::LowClock, _) if !(sees_the_job && (compared || by_pace.is_some())) => {
                Some(Price { pricing: Pricing::ClockAlone, cost: None, step_before: None })
            }
            _ => by_pace,
        }
    };
    let prices: Vec<Option<Price>> = symptoms
        .iter()
        .map(|symptom| Some(*symptom).filter(|symptom| !symptom.is_mild).and_then(alone))
        .collect();

    // The job goes at the pace of the worst host of each kind.
    let mut worst: Vec<(&Symptom, f32)> = Vec::new();
    for (&symptom, price) in symptoms.iter().zip(&prices) {
        let Some(Price { pricing: Pricing::JobSlowed(slowdown), .. }) = *price else { continue };
        match worst.iter_mut().find(|(other, _)| other.kind.is(symptom.kind)) {
            Some(known) if symptom.history.strength() > known.0.history.strength() => {
                *known = (symptom, slowdown)
            }
            Some(_) => {}
            None => worst.push((symptom, slowdown)),
        }
    }
    let candidate = |(&symptom, price): (&&Symptom, Option<Price>)| {
        let worst = worst.iter().find(|(worst, _)| worst.kind.is(symptom.kind));
        let Price { pricing, cost, step_before } = match worst {
            Some(&worst) => pricer.beside(symptom, price, worst, &symptoms)?,
            None => price?,
        };
        Some(Candidate {
            member: symptom.member,
            ranks: Vec::new(),
            gpus: symptom.gpu.into_iter().collect(),
            onset_s: pricer.onset_s(symptom),
            cost,
            delay_s: None,
            before: Before { step: step_before, ..Before::default() },
            basis: Basis::Symptom(PricedSymptom { kind: symptom.kind, pricing }),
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
        let was_absent = |time_s: f64| {
            let place = usize::try_from(bucket_at(time_s) - snapshot.buckets.start).ok();
            place.and_then(|place| symptom.history.shows(place)) == Some(false)
        };
        let was_well = |end_s: f64| was_absent(end_s) && was_absent(end_s - pace.span_s / 2.0);
        let remembered = snapshot.step_before(symptom.member, pace.in_seconds);
        let exactly = |mean| Estimate { mean, error: 0.0, count: 0 };
        let is_suspect = snapshot.suspected(symptom.member).is_some();
        let before = match remembered {
            Some(step) if is_suspect => exactly(step),
            _ => pace.step_before(onset_s, was_well).or(remembered.map(exactly))?,
        };

        // The bucket in which it came is only partly slow.
        let since = pace.step_since(onset_s + BUCKET_S / 2.0);
        let slowdown = since.map(|since| since.mean / before.mean - 1.0).filter(|&slowdown| {
            let lasts = pace
                .recent()
                .is_none_or(|recent| recent.step / before.mean - 1.0 > SHOWN * slowdown);
            let is_its_own =
                || since.is_some_and(|since| self.slowed_with(symptom, before, since, was_well));
            slowdown > 0.0 && lasts && ((is_suspect && remembered.is_some()) || is_its_own())
        });
        Some(Price {
            pricing: slowdown.map_or(Pricing::NoSlowdown, Pricing::JobSlowed),
            cost: Some(slowdown.unwrap_or(0.0) * symptom.history.duty()),
            step_before: Some(before.mean),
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
        let is_real = rise - LATE_RANKS_COST * by_late_ranks * before.mean >= SLOWED_ERRORS * error;

        let full_s = self.snapshot.start_s(symptom.history.full_strength());
        let soon = full_s..full_s + SOON_S.max(pace.block as f64 * pace.span_s);
        let early = pace.mean_step(|end_s| soon.contains(&(end_s - pace.span_s / 2.0)));
        let came_with_it = early.is_some_and(|early| early.mean - before.mean >= SHOWN * rise);

        let then = pace.level(|end_s| pace.is_shortly_before(end_s, onset_s) && was_well(end_s));
        let growth =
            then.zip(pace.level(|end_s| end_s > full_s)).map(|(then, now)| now.growth(then));
        let in_its_part =
            symptom.kind.slows_work() || !matches!(growth, Some(Growth::Work | Growth::Imbalance));
        is_real && came_with_it && in_its_part
    }

    /// From the time that the host's bytes need on a path that has always been narrow.
    fn by_traffic(
        &self,
        symptom: &Symptom,
        load: fn(&Symptom, Traffic) -> Option<Load>,
    ) -> Option<Price> {
        let (snapshot, onset) = (self.snapshot, symptom.history.onset());
        if snapshot.age_s() < LEAST_SEEN_S {
            return None;
        }
        let mut ports = snapshot.job.members[symptom.member].ports.iter();
        let own = ports.find(|port| Some(&port.name) == symptom.port.as_ref());
        let own = own
            .and_then(|port| Traffic::of(snapshot, port, onset))
            .filter(|own| own.load().is_some());
        let load =
            load(symptom, own.or_else(|| self.ports.busiest(snapshot, symptom.member, onset))?)?;
        let lost = links::lost_to(snapshot, self.pace, &self.ports, symptom.member, load)?;
        let cost = slowdown_of(lost) * symptom.history.duty();
        Some(Price { pricing: Pricing::Traffic(load), cost: Some(cost), step_before: None })
    }

    /// A host's `own` price, where the job has slowed by `slowdown` with the `worst` of its kind.
    fn beside(
        &self,
        symptom: &Symptom,
        own: Option<Price>,
        (worst, slowdown): (&Symptom, f32),
        all: &[&Symptom],
    ) -> Option<Price> {
        let ratio = match symptom.is_mild {
            true => symptom.severity() / worst.severity(),
            false => (symptom.history.strength() / worst.history.strength()).min(1.0),
        };
        let is_shared = || {
            all.iter().any(|other| other.member != symptom.member && other.kind.is(symptom.kind))
        };
        let part = match own {
            Some(Price { pricing: Pricing::JobSlowed(_), cost: Some(cost), .. }) if is_shared() => {
                let lost = slowdown / (1.0 + slowdown);
                let slack = |symptom: &Symptom| {
                    let crosses_hosts = symptom.port.is_some()
                        || matches!(symptom.kind.effect, Effect::NarrowPath(_));
                    let share =
                        links::slack(self.snapshot, self.pace, &self.ports, symptom.member, lost);
                    if crosses_hosts {
                        share * (1.0 + slowdown) * symptom.history.duty()
                    } else {
                        0.0
                    }
                };
                // The worst host's slack can only be added back where timings give it.
                let hidden = if self.pace.slack.is_empty() { 0.0 } else { slack(worst) };
                Some(((cost + hidden) * ratio - slack(symptom)).min(cost).max(0.0))
            }
            Some(Price { pricing: Pricing::NoSlowdown, .. }) | None => None,
            Some(_) => return own,
        };
        let is_enough =
            part.is_some_and(|part| part >= self.snapshot.least_slowdown(symptom.member));
        if is_enough || ratio * ALIKE < 1.0 {
            return own.map(|own| Price { cost: part.or(own.cost), ..own });
        }
        // It counts as slow with the worst, so that a shared incident cannot pass for a few hosts.
        let cost = Some(slowdown * worst.history.duty());
        Some(Price {
            pricing: Pricing::LikeAnotherHost,
            cost,
            step_before: own.and_then(|own| own.step_before),
        })
    }
}
