//! Finds, from GPU counters alone, the GPU that computes or idles while its peers wait.

mod change;
mod level;
mod noise;
pub mod own_share;
pub mod table;
mod throughput;

use super::pace::Pace;
use super::ports::TrainingPorts;
use super::symptoms::{Symptom, backs_slow_compute};
use super::waveform;
use crate::memory::JobRhythm;
use crate::model::Snapshot;
use crate::stats::{self, mean};
use noise::Noise;
use table::{Blocks, REFERENCE_GPUS, Row, Table};

/// A rise is kept once it has this share of the standard errors that would prove it. A margin: it
/// lets a symptom complete the proof, and lets many hosts that slow together be seen as one incident.
const LEANS: f32 = 0.6;
/// `healthy` claims that a straggler of this size would have been seen.
const STRAGGLER: f32 = 0.1;
/// Without a known step, blocks are taken to hold whole steps if the job's own share changes by
/// less than this from one to the next. A margin.
const STEADY_BLOCKS: f32 = 0.05;

/// What a GPU is measured against.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reference {
    /// So many blocks of its own past.
    Past { blocks: usize },
    /// What was usual for it before it became a suspect.
    Remembered,
    /// The GPUs of its role.
    Peers,
}

/// By how much a GPU's excess is higher than it should be. Sizes are logarithms.
#[derive(Clone, Copy, Debug)]
pub struct Rise {
    pub reference: Reference,
    /// The excess that it should have.
    pub usual: f32,
    pub size: f32,
    pub error: f32,
    /// The most of `size` that sampling alone can explain.
    pub bias: f32,
    /// The block in which it began, and in how many it has been seen.
    pub onset: usize,
    pub blocks: usize,
}

/// A GPU that is busier than it was, than its peers, or both.
#[derive(Clone, Copy, Debug)]
pub struct Busy {
    /// Its row in the table.
    pub row: usize,
    /// Against its past if it has one, else against its peers.
    pub rise: Rise,
    /// Against its peers, where there are both.
    pub also: Option<Rise>,
}

/// What the counters show of how a job's GPUs spend their time.
#[derive(Default)]
pub struct Activity<'a> {
    /// Whether a GPU that is 10% slow would have been seen.
    pub compared: bool,
    pub rhythm: JobRhythm,
    /// From the counters' rhythm, or else from timings.
    pub step_s: Option<f64>,
    pub table: Table<'a>,
    pub busy: Vec<Busy>,
    /// The rows of up to 255 GPUs that are not `busy`, and how many such GPUs there are.
    sound: Vec<usize>,
    pub sound_count: usize,
    /// How much a GPU's own time varies from step to step.
    pub jitter: f32,
    /// The excess in a single block that noise hardly ever gives.
    pub odd_block: f32,
    pub pace: Pace,
}

impl<'a> Activity<'a> {
    /// A sample of the GPUs that are no busier than they should be.
    pub fn sound(&self) -> impl Iterator<Item = &Row<'a>> + Clone {
        self.sound.iter().map(|&row| &self.table.rows[row])
    }

    /// The sound GPUs' mean own shares since block `onset`.
    fn sound_levels(&self, onset: usize) -> impl Iterator<Item = f32> {
        self.sound().map(move |row| mean(row.own[onset..].iter().copied()))
    }

    /// The mean own share, since block `onset`, of whichever sound GPU is the last in each step.
    pub fn slowest_sound(&self, onset: usize) -> Option<f32> {
        let unlucky = 1.0 + self.jitter * stats::expected_maximum(self.sound_count);
        let by_chance = stats::median(self.sound_levels(onset)) * unlucky;
        stats::known(self.sound_levels(onset).fold(by_chance, f32::max))
    }
}

/// What the measurements of single GPUs share.
struct Search<'a> {
    snapshot: &'a Snapshot<'a>,
    symptoms: &'a [Symptom],
    table: &'a Table<'a>,
    noise: Noise,
    /// The standard errors from which a rise is kept.
    leans: f32,
}

impl Search<'_> {
    fn has_symptom(&self, row: &Row) -> bool {
        backs_slow_compute(self.symptoms, row.member, &[row.gpu.index])
    }

    /// Whether a rise is at least `least`, is more than noise would often give, and still shows.
    fn stands_out(&self, row: &Row, rise: &Rise, least: f32) -> bool {
        rise.size - rise.bias >= least
            && rise.size >= self.leans * rise.error
            && self.noise.still_shows(&row.excess, rise.usual, rise.size)
    }
}

/// `timed_step_s` is the step time, where timings give it.
pub fn measure<'a>(
    snapshot: &Snapshot<'a>,
    symptoms: &[Symptom],
    timed_step_s: Option<f64>,
) -> Activity<'a> {
    let rhythm = waveform::job_rhythm(snapshot);
    let step_s = rhythm.step_s.or(timed_step_s);
    let (blocks, ports) = (Blocks::new(snapshot, step_s), TrainingPorts::of(snapshot));
    let (shares, stalls) = own_share::of_gpus(snapshot, &blocks.since(0), step_s);
    let table = Table::new(blocks, shares);
    // A reading that never moves shows nothing.
    let is_steady = (f32::MIN_POSITIVE..STEADY_BLOCKS).contains(&stats::noise(&table.common));
    let has_shares = !rhythm.blurred && (step_s.is_some() || is_steady);
    let pace = Pace { stalls, ..throughput::pace(snapshot, &table, &ports, step_s, has_shares) };
    let mut activity = Activity { rhythm, step_s, pace, ..Activity::default() };
    if !has_shares {
        return activity;
    }

    let (noise, needed) = (
        Noise::of(&table, step_s, rhythm.instants_s),
        snapshot.deviations_needed(table.rows.len()),
    );
    let search = Search { snapshot, symptoms, table: &table, noise, leans: LEANS * needed };
    let mut levels = search.levels(&ports, rhythm.waits_once());
    // The GPUs of one host differ by design, so on a job's only host one must have a symptom.
    let several_hosts =
        table.rows.first().zip(table.rows.last()).is_some_and(|(a, b)| a.member != b.member);
    let mut sound = Vec::new();
    for (number, row) in table.rows.iter().enumerate() {
        let change = search.remembered(row).or_else(|| search.change(row));
        let mut rises = change.into_iter().chain(levels.rises.remove(&number));
        match rises.next().filter(|_| several_hosts || search.has_symptom(row)) {
            Some(rise) => activity.busy.push(Busy { row: number, rise, also: rises.next() }),
            None => sound.push(number),
        }
    }

    let seen = table.common.iter().filter(|common| !common.is_nan()).count();
    let would_show = STRAGGLER.ln_1p()
        >= (needed * noise.error(seen)).max(snapshot.min_excess() + noise.bias(seen));
    activity.compared = several_hosts
        && !sound.is_empty()
        && seen > change::LEAST_BLOCKS
        && would_show
        && levels.unexplained < STRAGGLER.ln_1p();
    activity.sound = stats::spread_over(&sound, REFERENCE_GPUS).copied().collect();
    (activity.sound_count, activity.jitter, activity.table) = (sound.len(), noise.per_step, table);
    activity.odd_block = noise.odd_block();
    activity.pace.exposed = activity.slowest_sound(0).map(|own| (1.0 - own).max(0.0));
    activity.pace.waiting = stats::known(1.0 - stats::median(activity.sound_levels(0)));
    activity
}
