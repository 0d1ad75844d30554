//! One run from its start to its end, in a bounded size.

use crate::loss::{Loss, LossCause, Move};
use crate::rerun::{Pace, Rerun};
use crate::sighting::Sighting;
use crate::{median, rounded};
use laggard_detect::result::Verdict;
use laggard_detect::view::Step;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The number of the view that shows a run as it was last seen. Those of incidents count from 1.
pub const LAST_VIEW: u32 = 0;
/// The most incidents of one run that keep a view. Past it, the one that cost least gives way.
const MAX_VIEWS: u32 = 64;
/// Past this many, the oldest that has no view is forgotten. What it lost stays counted.
const MAX_SPELLS: usize = 512;
/// Slices begin with this length, which doubles whenever a run needs more than so many.
const FIRST_SLICE_S: f64 = 20.0;
const MAX_SLICES: usize = 128;
/// A pace is taken from this many slices at least, since a run's first steps are often slow.
const LEAST_PACES: usize = 2;

/// A time in which one verdict was in force, about the same hosts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Spell {
    pub start_s: f64,
    pub end_s: f64,
    pub verdict: Verdict,
    /// As it was at the end, like `slowdown`.
    pub summary: String,
    /// The suspects, or the hosts that a hung job waited for.
    pub hosts: Vec<String>,
    pub slowdown: Option<f64>,
    pub lost_gpu_hours: f64,
    /// The number of the view that was kept of it.
    pub view: Option<u32>,
}

/// GPU-hours lost in each hour, around some time.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct LossRate {
    pub time_s: f64,
    pub gpus_lost: f64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Slice {
    /// The mean of so many sightings.
    step_s: f64,
    steps: u32,
    lost_gpu_s: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pace: Option<Pace>,
}

impl Slice {
    fn add_steps(&mut self, step_s: f64, steps: u32) {
        self.steps += steps;
        let weight = f64::from(steps) / f64::from(self.steps.max(1));
        self.step_s = rounded(self.step_s + (step_s - self.step_s) * weight);
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Life {
    pub start_s: f64,
    pub end_s: f64,
    pub host_count: usize,
    pub gpu_count: usize,
    /// Oldest first.
    pub spells: Vec<Spell>,
    pub lost_gpu_s: f64,
    pub rerun: Option<Rerun>,
    /// Up to when each has been counted. Whoever tells of that time again adds nothing.
    lost_until_s: f64,
    won_until_s: f64,
    slice_s: f64,
    slices: Vec<Slice>,
}

impl Life {
    pub fn new(start_s: f64) -> Life {
        let (end_s, lost_until_s, won_until_s) = (start_s, start_s, start_s);
        Life {
            start_s,
            end_s,
            lost_until_s,
            won_until_s,
            slice_s: FIRST_SLICE_S,
            ..Life::default()
        }
    }

    /// Takes a sighting unless its time has been seen, and gives what was newly lost.
    pub fn see(&mut self, seen: &Sighting) -> Vec<Loss> {
        if seen.time_s <= self.end_s || !seen.time_s.is_finite() {
            return Vec::new();
        }
        (self.host_count, self.gpu_count) = (seen.host_count, seen.gpu_count);
        let losses = self.count_loss(seen);
        self.extend_spells(seen, losses.iter().map(|loss| loss.gpu_s).sum());
        self.end_s = seen.time_s;
        let at = self.slice_at(seen.time_s);
        let slice = &mut self.slices[at];
        // A hung job's step time is that of before it hung.
        if seen.verdict != Verdict::Hung {
            seen.step_s.into_iter().for_each(|step_s| slice.add_steps(step_s, 1));
            slice.pace = seen.pace.clone().or(slice.pace.take());
        }
        losses
    }

    /// From when the trouble began: a hang is two minutes old when it is named.
    fn count_loss(&mut self, seen: &Sighting) -> Vec<Loss> {
        let (start_s, end_s) = (seen.began_s.max(self.lost_until_s), seen.time_s);
        let cause = LossCause::of(seen.verdict);
        if cause.is_none() || !(seen.gpus_lost > 0.0 && end_s > start_s) {
            return Vec::new();
        }
        let gpu_s = seen.gpus_lost * (end_s - start_s);
        (self.lost_until_s, self.lost_gpu_s) = (end_s, self.lost_gpu_s + gpu_s);
        let last = self.slice_at(end_s);
        for at in self.slice_at(start_s)..=last {
            let (from_s, to_s) = self.bounds(at);
            let lost_s = (to_s.min(end_s) - from_s.max(start_s)).max(0.0);
            let slice = &mut self.slices[at];
            slice.lost_gpu_s = (slice.lost_gpu_s + seen.gpus_lost * lost_s).round();
        }
        let loss = |host, share| Loss { start_s, end_s, gpu_s: gpu_s * share, cause, host };
        match &seen.shares[..] {
            [] => vec![loss(None, 1.0)],
            shares => shares.iter().map(|(host, share)| loss(Some(host.clone()), *share)).collect(),
        }
    }

    fn extend_spells(&mut self, seen: &Sighting, lost_gpu_s: f64) {
        let goes_on = |last: &mut Spell| (last.verdict, &last.hosts) == (seen.verdict, &seen.named);
        let spell = self.spells.pop_if(goes_on).unwrap_or_else(|| Spell {
            start_s: self.end_s,
            verdict: seen.verdict,
            hosts: seen.named.clone(),
            ..Spell::default()
        });
        if self.spells.len() >= MAX_SPELLS {
            self.spells.remove(self.spells.iter().position(|it| it.view.is_none()).unwrap_or(0));
        }
        self.spells.push(Spell {
            end_s: seen.time_s,
            summary: seen.summary.clone(),
            slowdown: seen.slowdown,
            lost_gpu_hours: spell.lost_gpu_hours + lost_gpu_s / 3600.0,
            ..spell
        });
    }

    /// What a move to this run has won since that was last counted.
    pub fn count_gain(&mut self, moved: Move) -> Option<Loss> {
        let (start_s, end_s) = (moved.breaks_even_s().max(self.won_until_s), self.end_s);
        (moved.speedup > 0.0 && end_s > start_s).then(|| {
            self.won_until_s = end_s;
            let gpu_s = moved.share_won() * self.gpu_count as f64 * (end_s - start_s);
            Loss { start_s, end_s, gpu_s, cause: None, host: None }
        })
    }

    /// The number under which to keep a view of an incident. One that is later than `window_s` into
    /// the incident no longer shows its start, and replaces no earlier one.
    pub fn number_view(&mut self, verdict: Verdict, time_s: f64, window_s: f64) -> Option<u32> {
        let shows = |it: &Spell| it.verdict == verdict && (it.start_s..=it.end_s).contains(&time_s);
        let at = self.spells.iter().rposition(shows)?;
        let spell = &self.spells[at];
        if spell.view.is_some() {
            return spell.view.filter(|_| time_s - spell.start_s <= window_s);
        }
        let kept = self.spells.iter().filter_map(|it| it.view).count() as u32;
        self.spells[at].view = if kept < MAX_VIEWS {
            Some(kept + 1)
        } else {
            let with_view = self.spells.iter_mut().filter(|it| it.view.is_some());
            with_view.min_by(|a, b| a.lost_gpu_hours.total_cmp(&b.lost_gpu_hours))?.view.take()
        };
        self.spells[at].view
    }

    /// The spell that says most of the run: the costliest, else the longest in which it was judged.
    pub fn gravest(&self) -> Option<&Spell> {
        let weight = |it: &Spell| {
            let is_trouble = LossCause::of(it.verdict).is_some();
            (is_trouble, it.lost_gpu_hours, it.verdict != Verdict::Unknown, it.end_s - it.start_s)
        };
        self.spells.iter().reduce(|a, b| if weight(b) >= weight(a) { b } else { a })
    }

    /// Makes room for that time.
    fn slice_at(&mut self, time_s: f64) -> usize {
        let place = |life: &Life| ((time_s - life.start_s) / life.slice_s) as usize;
        self.slice_s = self.slice_s.max(FIRST_SLICE_S);
        while place(self) >= MAX_SLICES {
            let join = |pair: &[Slice]| {
                let mut slice = pair[0].clone();
                for next in &pair[1..] {
                    slice.add_steps(next.step_s, next.steps);
                    slice.lost_gpu_s += next.lost_gpu_s;
                    slice.pace = next.pace.clone().or(slice.pace);
                }
                slice
            };
            (self.slices, self.slice_s) =
                (self.slices.chunks(2).map(join).collect(), 2.0 * self.slice_s);
        }
        let at = place(self);
        self.slices.resize(self.slices.len().max(at + 1), Slice::default());
        at
    }

    fn bounds(&self, at: usize) -> (f64, f64) {
        let from_s = self.start_s + at as f64 * self.slice_s;
        (from_s, from_s + self.slice_s)
    }

    /// Each slice with its middle and its length.
    fn timed_slices(&self) -> impl Iterator<Item = (&Slice, f64, f64)> {
        self.slices.iter().enumerate().map(|(at, slice)| {
            let (from_s, to_s) = self.bounds(at);
            let length_s = to_s.min(self.end_s) - from_s;
            (slice, from_s + length_s / 2.0, length_s)
        })
    }

    pub fn steps(&self) -> Vec<Step> {
        let seen = self.timed_slices().filter(|(slice, ..)| slice.steps > 0);
        seen.map(|(slice, time_s, _)| Step { time_s, step_s: slice.step_s }).collect()
    }

    pub fn loss_rates(&self) -> Vec<LossRate> {
        let rate = |(slice, time_s, length_s): (&Slice, f64, f64)| LossRate {
            time_s,
            gpus_lost: rounded(slice.lost_gpu_s / length_s),
        };
        self.timed_slices().filter(|(.., length_s)| *length_s >= 1.0).map(rate).collect()
    }

    pub fn step_s(&self) -> Option<f64> {
        median(self.steps().iter().map(|step| step.step_s))
    }

    /// Its usual pace, at the work that it did for longest.
    pub fn pace(&self) -> Option<Pace> {
        let mut paces = Vec::from_iter(self.slices.iter().filter_map(|slice| slice.pace.as_ref()));
        paces.sort_by_key(|pace| &pace.work);
        let longest = paces.chunk_by(|a, b| a.work == b.work).max_by_key(|alike| alike.len())?;
        Pace::usual(longest).filter(|_| longest.len() >= LEAST_PACES)
    }
}
