//! Compares a rank with its peers place by place, which undoes what overlap does to own time.
//!
//! A gap before a call is compute less what earlier transfers hid. Peers that run ahead of a late
//! rank have their gaps hidden, so one delay shows at many places. That can only inflate the ratio
//! of two gaps, so the least ratio over the places bounds how much slower the rank computes.

use crate::model::peers::{Peer, PeerGroup};
use crate::model::steps::StepTable;
use crate::stats::{self, Estimate, median};
use laggard_telemetry::report::Places;
use std::array::from_fn;

/// The fewest steps that are compared.
const MIN_STEPS: usize = 3;
/// The ranks from which the usual places are taken.
const SAMPLE: usize = 15;
/// Gaps under this share of a step are launch latency, or what a transfer left over, and no compute.
const MIN_GAP: f32 = 0.005;
/// The same for one call's gap, in a step that may have hundreds.
const MIN_SINGLE_GAP: f32 = 0.0005;
/// A shorter part of the step than this cannot show a slow GPU that the step's first gap does not.
const MIN_LONE_STRIDE: f32 = 0.02;
/// A difference is real at this many standard errors.
const SURE_ERRORS: f32 = 2.0;
/// Peers with no gap were held back by their stream. That may be so in this share of the steps.
const MAX_HELD_BACK: f32 = 0.1;
/// Medians of several ranks' times do not quite add up, so this share of a carried delay is doubtful.
const CARRIED_DOUBT: f32 = 0.25;
/// A rank that waits for its batch is late within this share of the step's start, and over the rest
/// of the step shows under this share of the ratio that it has there.
const BETWEEN_STEPS: f32 = 0.15;
const ELSEWHERE_RATIO: f32 = 0.33;
/// Pauses for garbage collection come in a few steps in a hundred, and by chance in under a fifth of 32.
const OFTEN_QUANTILE: f32 = 0.8;
/// Ratios within this factor of each other differ only by noise and fixed overheads.
const SAME_RATIO: f32 = 1.4;

/// Where in a step a rank computes, in shares of the step: see [`Places`].
#[derive(Clone, Copy)]
pub struct Profile {
    gaps: [f32; Places::COUNT],
    /// From the start of the call before a place to the start of its own last call.
    strides: [f32; Places::COUNT],
}

impl Profile {
    fn new(gaps: [f32; Places::COUNT], arrivals: [f32; Places::COUNT]) -> Profile {
        let before = |place: usize| place.checked_sub(1).map_or(0.0, |before| arrivals[before]);
        Profile { gaps, strides: from_fn(|place| arrivals[place] - before(place)) }
    }
}

/// Own time in the gap with which a step begins, or in all the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Lead,
    Rest,
}

impl Part {
    fn of(self, gaps: &[f32; Places::COUNT]) -> f32 {
        if self == Part::Lead { gaps[0] } else { gaps[1..].iter().sum() }
    }

    /// Its share of each of a rank's latest steps.
    pub fn of_rank<'a>(self, peer: &Peer<'a>) -> impl DoubleEndedIterator<Item = f32> + use<'a> {
        peer.track.places.iter().map(move |(_, places)| self.of(&places.gaps.map(share)))
    }
}

fn share(part: u16) -> f32 {
    f32::from(part) / f32::from(u16::MAX)
}

/// The peers' median places, in the latest columns that have them.
#[derive(Default)]
pub struct UsualPlaces {
    layout: u32,
    /// In order of column.
    pub columns: Vec<(usize, Profile)>,
    /// The number of the call with which each of those ends.
    seqs: Vec<i64>,
}

impl UsualPlaces {
    pub fn new(group: &PeerGroup, table: &StepTable) -> UsualPlaces {
        let sample = || stats::spread_over(&group.peers, SAMPLE);
        let layout = stats::mode(sample().map(|peer| peer.track.layout)).unwrap_or(0);
        let mut usual = UsualPlaces { layout, ..UsualPlaces::default() };
        let mut all: Vec<_> = sample().flat_map(|peer| usual.of(peer)).collect();
        all.sort_by_key(|(seq, _)| *seq);
        let quorum = sample().count().div_ceil(2);
        for ranks in all.chunk_by(|a, b| a.0 == b.0).filter(|ranks| ranks.len() >= quorum) {
            let seq = ranks[0].0;
            let Some(column) = table.column_of(seq).filter(|&it| !table.own[it].is_nan()) else {
                continue;
            };
            let gaps =
                from_fn(|place| median(ranks.iter().map(|(_, rank)| share(rank.gaps[place]))));
            let arrivals =
                from_fn(|place| median(ranks.iter().map(|(_, rank)| share(rank.arrivals[place]))));
            usual.columns.push((column, Profile::new(gaps, arrivals)));
            usual.seqs.push(seq);
        }
        usual
    }

    /// Whether the rank's steps have the same places as its peers'.
    fn fits(&self, peer: &Peer) -> bool {
        self.layout != 0 && peer.track.layout == self.layout
    }

    /// Whether the rank's agent and its peers' send places.
    pub fn are_sent_by(&self, peer: &Peer) -> bool {
        self.layout != 0 && peer.track.layout != 0
    }

    /// A rank's places, each with the number of the call that ends its step.
    fn of<'a>(&self, peer: &Peer<'a>) -> impl Iterator<Item = (i64, &'a Places)> + use<'a> {
        let (track, fits) = (peer.track, self.fits(peer));
        track.places.iter().filter(move |_| fits).map(|(seq, places)| (track.seq_of(*seq), places))
    }

    /// Each column that has both a rank's places and its peers', with the two.
    fn beside<'a>(&'a self, peer: &Peer<'a>) -> impl Iterator<Item = (usize, [Profile; 2])> {
        self.of(peer).filter_map(|(seq, own)| {
            let (column, usual) = self.columns[self.seqs.binary_search(&seq).ok()?];
            Some((column, [Profile::new(own.gaps.map(share), own.arrivals.map(share)), usual]))
        })
    }

    /// In each column, how much longer a part of a rank's step is than its peers'. NaN where unknown.
    pub fn excess_in(&self, part: Part, peer: &Peer, table: &StepTable) -> Vec<f32> {
        let mut excess = vec![f32::NAN; table.columns()];
        for (column, [own, usual]) in self.beside(peer) {
            excess[column] = part.of(&own.gaps) - part.of(&usual.gaps);
        }
        excess
    }

    /// A rank's places and its peers', in those columns that `keep` passes.
    pub fn pairs(&self, peer: &Peer, keep: impl Fn(usize) -> bool) -> Vec<[Profile; 2]> {
        let mut pairs = Vec::with_capacity(peer.track.places.len());
        pairs.extend(self.beside(peer).filter(|(column, _)| keep(*column)).map(|(_, pair)| pair));
        pairs
    }
}

/// How one rank differs from others. Times are shares of the step.
#[derive(Clone, Copy, Debug)]
pub struct Difference {
    /// How much longer it computes.
    pub slower: f32,
    /// A bound on that from below, from the first few calls after the step's first gap.
    pub surely_slower: f32,
    /// The standard error of `least_ratio`.
    error: f32,
    /// What that ratio reaches in a fifth of the steps, which a few pauses do not move.
    often_slower: f32,
    /// The least of the places' ratios, less 1.
    pub least_ratio: f32,
    /// The same for the first place with compute, which comes before any expert's.
    pub first_ratio: f32,
    /// How much more own time it has. Under overlap that counts one delay many times.
    pub own_excess: f32,
    /// The peers' own time.
    own: f32,
    /// How much later it comes to the end of the step, each delay counted once.
    pub delay: f32,
    /// Its delay at the first place where it is late.
    pub first_delay: f32,
    /// Whether it is late only between steps. `None` where the other places cannot tell.
    pub between_steps: Option<bool>,
}

impl Difference {
    /// How much longer it computes at the least. Where overlap magnifies own time, the count of late
    /// steps vouches for no size, and one long pause among the steps with places can give any.
    pub fn at_least(&self) -> f32 {
        let is_magnified = self.own_excess > SAME_RATIO * self.slower * self.own;
        let sure = (self.slower - SURE_ERRORS * self.error).min(self.often_slower);
        if is_magnified { sure } else { self.slower }.max(self.surely_slower)
    }

    /// The same, known to come from starting steps late by `delay`.
    pub fn as_late_start(self, delay: f32) -> Difference {
        Difference { delay, first_delay: delay, between_steps: Some(true), ..self }
    }

    /// The share of its excess in own time that is true delay.
    pub fn true_share(&self) -> f32 {
        if self.own_excess > 0.0 { (self.delay / self.own_excess).clamp(0.0, 1.0) } else { 1.0 }
    }

    /// The same for its excess as a ratio.
    pub fn true_ratio(&self) -> f32 {
        (self.delay / (self.own_excess / self.own)).clamp(0.0, 1.0)
    }
}

/// One place over some steps.
#[derive(Clone, Copy)]
struct Place {
    /// The peers' gap, and how much longer the rank's is.
    gap: f32,
    excess: Estimate,
    /// The share of steps in which the peers have no gap.
    held_back: f32,
    /// The same for the time from the call before, start to start.
    stride: f32,
    stride_excess: Estimate,
}

impl Place {
    fn all(pairs: &[[Profile; 2]]) -> [Place; Places::COUNT] {
        let gap = means(pairs, |[_, peers], at| peers.gaps[at]);
        let excess = estimates(pairs, |[own, peers], at| own.gaps[at] - peers.gaps[at]);
        let held_back = means(pairs, |[_, peers], at| f32::from(peers.gaps[at] < MIN_SINGLE_GAP));
        let stride = means(pairs, |[_, peers], at| peers.strides[at]);
        let stride_excess =
            estimates(pairs, |[own, peers], at| own.strides[at] - peers.strides[at]);
        from_fn(|at| Place {
            gap: gap[at],
            excess: excess[at],
            held_back: held_back[at],
            stride: stride[at],
            stride_excess: stride_excess[at],
        })
    }

    fn ratio(&self) -> f32 {
        self.excess.mean / self.gap
    }

    fn is_late(&self) -> bool {
        self.excess.mean > (SURE_ERRORS * self.excess.error).max(MIN_SINGLE_GAP)
    }

    /// Whether the peers' calls here start when they are issued, as the rank's do.
    fn shows_issue_times(&self) -> bool {
        self.excess.mean < MIN_SINGLE_GAP || self.held_back < MAX_HELD_BACK
    }
}

/// Compares the first of each pair with the second. `None` for too few steps, or no place with
/// compute. `is_stage` says that both are stages of pipelines.
pub fn compare(pairs: &[[Profile; 2]], is_stage: bool) -> Option<Difference> {
    difference(pairs, is_stage, true).map(|it| with_often_slower(it, pairs))
}

/// The same for ranks that may have had a larger batch. Unlike a slow GPU, that leaves the
/// optimiser's time as it is.
pub fn compare_work(pairs: &[[Profile; 2]], is_stage: bool) -> Option<Difference> {
    difference(pairs, is_stage, false).map(|it| with_often_slower(it, pairs))
}

/// The `slower` of [`compare`] alone, which is quick enough to ask of every rank.
pub fn slower(pairs: &[[Profile; 2]], is_stage: bool) -> Option<f32> {
    Some(difference(pairs, is_stage, true)?.slower)
}

/// The mean over the steps of a value at each place. All places are summed in one pass.
fn means(
    pairs: &[[Profile; 2]],
    value: impl Fn(&[Profile; 2], usize) -> f32,
) -> [f32; Places::COUNT] {
    let add = |sums: [f64; _], pair| from_fn(|at| sums[at] + f64::from(value(pair, at)));
    pairs.iter().fold([0.0; Places::COUNT], add).map(|sum| (sum / pairs.len() as f64) as f32)
}

/// The same with their standard errors.
fn estimates(
    pairs: &[[Profile; 2]],
    value: impl Fn(&[Profile; 2], usize) -> f32,
) -> [Estimate; Places::COUNT] {
    let centres = means(pairs, &value);
    let variances = means(pairs, |pair, at| (value(pair, at) - centres[at]).powi(2));
    from_fn(|at| Estimate::new(centres[at], variances[at], pairs.len()))
}

/// Adds the least ratio that a place with compute reaches in a fifth of the steps.
fn with_often_slower(difference: Difference, pairs: &[[Profile; 2]]) -> Difference {
    let gaps = means(pairs, |[_, peers], at| peers.gaps[at]);
    let ratio = |at: usize| {
        let excess = pairs.iter().map(|[own, peers]| own.gaps[at] - peers.gaps[at]);
        stats::quantile(excess, OFTEN_QUANTILE) / gaps[at]
    };
    let ratios = (0..Places::COUNT).filter(|&at| gaps[at] >= MIN_GAP).map(ratio);
    Difference { often_slower: ratios.fold(f32::INFINITY, f32::min), ..difference }
}

/// All but `often_slower`, which takes longer than the rest together.
fn difference(pairs: &[[Profile; 2]], is_stage: bool, is_same_work: bool) -> Option<Difference> {
    if pairs.len() < MIN_STEPS {
        return None;
    }
    let places = Place::all(pairs);
    // The least of several noisy ratios is too low, so a noisy one must be lower by its error.
    let at_most = |place: &&Place| (place.excess.mean + place.excess.error) / place.gap;
    let comparable = places.iter().filter(|place| place.gap >= MIN_GAP);
    let first_ratio = comparable.clone().next()?.ratio();
    let least = comparable.min_by(|a, b| at_most(a).total_cmp(&at_most(b)))?;
    let (least_ratio, surely_slower) = (least.ratio(), falls_behind(&places, is_same_work));
    let slower = unhidden_ratio(&places, least, is_stage).max(surely_slower);

    // What it would save at each place: its excess there, but no more than its share of the compute.
    let saved = |place: &Place| {
        place.excess.mean.min(slower / (1.0 + slower) * (place.stride + place.stride_excess.mean))
    };
    let first = places.iter().position(Place::is_late).unwrap_or(0);
    let throughout = places.iter().map(saved).sum::<f32>().max(0.0);
    // Nothing before the first late place carries a delay into it, unless it has several calls.
    let first_delay = if first < Places::SINGLE { places[first].excess.mean } else { 0.0 };
    let between_steps = is_between_steps(&places, first, first_delay > 2.0 * throughout);
    let late_start = (first_delay - saved(&places[first])).max(0.0);
    let slower = slower.max(first_delay / (1.0 - first_delay));
    Some(Difference {
        slower,
        surely_slower: surely_slower.max(0.0),
        error: least.excess.error / least.gap,
        often_slower: f32::INFINITY,
        least_ratio,
        first_ratio,
        own: places.iter().map(|place| place.gap).sum(),
        own_excess: places.iter().map(|place| place.excess.mean).sum(),
        delay: if between_steps == Some(true) { first_delay } else { throughout + late_start },
        first_delay,
        between_steps,
    })
}

/// The ratio at `least`, as far as a place at which nothing is hidden bears it out.
fn unhidden_ratio(places: &[Place], least: &Place, is_stage: bool) -> f32 {
    let bound =
        |place: &Place, errors: f32| (place.excess.mean + errors * place.excess.error) / place.gap;
    let borne_out = match bound(&places[0], -SURE_ERRORS) {
        // A pipeline stage begins by waiting for its input, and computes on what it has received.
        _ if places[0].gap < MIN_GAP => {
            if is_stage {
                f32::INFINITY
            } else {
                0.0
            }
        }
        // Nothing is hidden as a step begins, since the optimiser needs every gradient.
        _ if std::ptr::eq(least, &places[0]) => f32::INFINITY,
        // Something else delays the rank there, and the other places may only carry that on.
        first if first > SAME_RATIO * bound(least, SURE_ERRORS).max(0.0) => 0.0,
        first => SAME_RATIO * first.max(0.0),
    };
    least.ratio().min(borne_out)
}

/// How much longer the rank surely takes from the start of one call to the start of the next.
///
/// That is a bound from below, whether or not the call in between hid compute. It shows a slow GPU
/// where some place, such as one that waits for the CPU, takes no longer for it.
fn falls_behind(places: &[Place], is_same_work: bool) -> f32 {
    let singles = &places[..Places::SINGLE];
    let bound = |at: usize| {
        let Place { excess, stride, stride_excess, .. } = singles[at];
        let doubt = excess.error.max(stride_excess.error)
            + CARRIED_DOUBT * singles[at - 1].excess.mean.max(0.0);
        let sure =
            (excess.mean.min(stride_excess.mean) - carried_into(singles, at) - doubt) / stride;
        // A slow GPU is late again at the next calls, and a single delay is not.
        let later = singles[at + 1..].iter().filter(|place| place.gap >= MIN_GAP).map(Place::ratio);
        let again = later.reduce(f32::max).unwrap_or(f32::INFINITY);
        let first = &singles[0];
        let is_gainsaid = is_same_work
            && stride < MIN_LONE_STRIDE
            && first.gap >= MIN_GAP
            && first.excess.mean + SURE_ERRORS * first.excess.error
                < ELSEWHERE_RATIO * sure * first.gap;
        (singles[at - 1].shows_issue_times() && singles[at].is_late() && !is_gainsaid)
            .then_some(sure.min(again))
    };
    (1..Places::SINGLE).filter_map(bound).filter(|x| x.is_finite()).fold(f32::MIN, f32::max)
}

/// The earlier delay that may show again at place `at`, as if it were new.
///
/// A call that its stream holds back starts together on all ranks, however late one was before it.
/// Where compute does not wait for that call, as in DDP, the rank is still as late at the next: its
/// gap there is longer by the whole delay, or its peers are held back again. Where neither is so,
/// as after FSDP's all-gather, the ranks went on together.
fn carried_into(singles: &[Place], at: usize) -> f32 {
    let is_held_back = |place: &Place| place.held_back >= MAX_HELD_BACK;
    let before = singles[..at].iter().rposition(|place| !is_held_back(place));
    let delay = before.filter(|before| before + 1 < at).map_or(0.0, |it| singles[it].excess.mean);
    let is_still_late =
        is_held_back(&singles[at]) || singles[at].excess.mean >= (1.0 - CARRIED_DOUBT) * delay;
    if is_still_late { delay.max(0.0) } else { 0.0 }
}

/// Whether the rank's delay at place `first` is all that there is, and comes as the step begins.
/// It `is_most` if it is far more than slower compute would add over the whole step.
fn is_between_steps(places: &[Place], first: usize, is_most: bool) -> Option<bool> {
    let (late, later) = (places[first], &places[first + 1..]);
    let began: f32 = places[..first].iter().map(|place| place.stride).sum();
    let gap: f32 = later.iter().map(|place| place.gap).sum();
    if first >= Places::SINGLE || began > BETWEEN_STEPS || !late.is_late() {
        return Some(false);
    }
    if is_most {
        return Some(true);
    }
    if gap < MIN_GAP {
        return None;
    }
    let if_slow = ELSEWHERE_RATIO * late.excess.mean / late.gap.max(MIN_GAP);
    let excess: f32 = later.iter().map(|place| place.excess.mean).sum();
    // Behind DDP's buckets it stays late by the same time, and its peers' gaps are short by as much.
    let keeps_pace = |place: &Place| {
        place.shows_issue_times()
            && place.stride_excess.mean.abs() < if_slow * place.stride
            && ELSEWHERE_RATIO * place.ratio() > late.ratio()
    };
    let singles = &places[first + 1..Places::SINGLE];
    if excess < if_slow * gap || (!singles.is_empty() && singles.iter().all(keeps_pace)) {
        return Some(true);
    }
    // Far higher ratios later on may only carry the first delay, unless the rank is seen to fall behind.
    let is_slow_later =
        ELSEWHERE_RATIO * excess / gap <= late.ratio() || falls_behind(places, true) >= if_slow;
    is_slow_later.then_some(false)
}
