//! What the times of collectives say: who works longest, what that costs, and the job's shape.

pub mod durations;
pub mod grid;
mod late_ranks;
mod lateness;
mod overlap;
pub mod peers;
mod quantiles;

use crate::cores;
use crate::impact::{Candidate, Shape};
use crate::measure::pace::{Pace, Point};
use crate::model::Snapshot;
use crate::stats::{mean, median};
use crate::view::Step;
use late_ranks::Study;

#[derive(Default)]
pub struct Timings {
    /// Whether any rank could be compared with a peer over enough steps.
    pub compared: bool,
    pub slow: Vec<Candidate>,
    pub steps: Vec<Step>,
    pub step_s: Option<f64>,
    pub pace: Pace,
    pub shape: Shape,
    pub longest_pause_s: f32,
    pub pattern: Option<u32>,
    /// The most members that any group is said to have.
    pub largest_group: usize,
    pub needed_tracks: Vec<peers::TrackId>,
}

/// `has_symptom` says whether a member's counters show a fault that slows its computing.
pub fn examine(snapshot: &Snapshot, has_symptom: &dyn Fn(usize) -> bool) -> Timings {
    let cohorts = peers::cohorts(snapshot);
    let seats = || cohorts.iter().flat_map(|cohort| &cohort.seats);
    let needed = snapshot.evidence_needed(seats().count());
    let mut studies =
        cores::map(&cohorts, snapshot.live.len(), |cohort| Study::new(snapshot, cohort, needed));
    let slow = late_ranks::conclude(snapshot, &mut studies, needed, has_symptom);
    let Some(main) = studies.first() else { return Timings::default() };

    let grid = &main.grid;
    let per_step = |seconds: f32| {
        if grid.steps_per_column > 0.0 { seconds / grid.steps_per_column } else { f32::NAN }
    };
    let timed = || (0..grid.columns()).filter(|&column| per_step(grid.wall_s[column]) > 0.0);
    let step = |column: usize| Step {
        time_s: grid.end_s[column],
        step_s: per_step(grid.wall_s[column]).into(),
    };
    let steps: Vec<Step> = timed().map(step).collect();
    let point = |column: usize| Point {
        end_s: grid.end_s[column],
        step: per_step(grid.wall_s[column]),
        own: per_step(grid.own_s[column]),
        top: per_step(main.top_own_s[column]),
    };
    let mut patterns: Vec<u32> = snapshot.ranks().map(|(_, _, rank)| rank.pattern).collect();
    patterns.retain(|&pattern| pattern != 0);
    let pattern = crate::stats::mode(patterns);
    let seqs_per_step = grid.seqs_per_step();
    Timings {
        compared: studies.iter().any(Study::is_sound),
        slow,
        step_s: recent_median(&steps),
        steps,
        pace: Pace {
            kind: pattern
                .filter(|_| seqs_per_step > 0)
                .map_or(0, |hash| u64::from(hash) << 20 | seqs_per_step),
            points: timed().filter(|&column| grid.stall_s[column] == 0.0).map(point).collect(),
            block: 10,
            in_seconds: true,
            slack: slack(snapshot, &studies),
            span_s: median(grid.wall_s.iter().copied()).max(0.0).into(),
            exposed: crate::stats::known(
                studies[1..]
                    .iter()
                    .filter(|study| study.is_sound())
                    .map(exposed)
                    .fold(exposed(main), f32::min),
            ),
        },
        shape: shape(&studies),
        longest_pause_s: grid.stall_s.iter().copied().fold(0.0, f32::max),
        pattern,
        largest_group: seats().filter_map(|seat| seat.track.group_size).max().unwrap_or(0) as usize,
        needed_tracks: peers::needed_tracks(&cohorts),
    }
}

fn exposed(study: &Study) -> f32 {
    1.0 - median(study.top_ready_s.iter().zip(&study.grid.wall_s).map(|(ready, wall)| ready / wall))
}

fn slack(snapshot: &Snapshot, studies: &[Study]) -> Vec<f32> {
    let mut ready = vec![f32::NAN; snapshot.job.members.len()];
    for Study { grid, cohort, .. } in studies.iter().filter(|study| study.exchanges) {
        let share = median(grid.ready_s.iter().zip(&grid.wall_s).map(|(ready, wall)| ready / wall));
        cohort.seats.iter().for_each(|seat| ready[seat.member] = ready[seat.member].max(share));
    }
    let last = ready.iter().copied().fold(0.0, f32::max);
    ready.into_iter().map(|ready| (last - ready).max(0.0)).collect()
}

/// The median over the last minute, or the last ten steps if that is longer.
fn recent_median(steps: &[Step]) -> Option<f64> {
    let last_s = steps.last()?.time_s;
    let recent = steps
        .iter()
        .rev()
        .enumerate()
        .take_while(|(age, step)| *age < 10 || last_s - step.time_s <= 60.0);
    Some(median(recent.map(|(_, step)| step.step_s as f32)).into())
}

fn shape(studies: &[Study]) -> Shape {
    let sound = || studies.iter().filter(|study| study.is_sound());
    let Some(main) = sound().next() else { return Shape::default() };
    let share = |study: &Study, seconds: f32| seconds / mean(study.grid.wall_s.iter().copied());
    let own_s = |study: &Study| mean(study.grid.own_s.iter().copied());
    // Some rank is always the slowest by nature. Only what comes on top of that rotates.
    let steady_s = |study: &Study| own_s(study) * study.steady_excess;
    let rotating = |study: &Study| {
        let late_s =
            mean(study.top_own_s.iter().zip(&study.grid.own_s).map(|(top, own)| top - own));
        share(study, late_s - steady_s(study))
    };
    let heaviest = |study: &Study| {
        share(study, own_s(study) + f32::from(!study.cohort.equal_work) * steady_s(study))
    };
    let has_roles = sound().any(|study| study.exchanges);
    let heavy_role = sound().map(heaviest).fold(0.0, f32::max)
        - mean(sound().map(|study| share(study, own_s(study))));
    // In a job's first seconds, the longest part of a step looks like a stall.
    let is_young = main.grid.wall_s.iter().filter(|wall_s| !wall_s.is_nan()).sum::<f32>() < 25.0;
    Shape {
        stalls: if is_young || main.grid.may_be_within_steps() {
            0.0
        } else {
            share(main, mean(main.grid.stall_s.iter().copied())).max(0.0)
        },
        rotating: mean(sound().map(rotating)).max(0.0),
        heavy_role: if has_roles { heavy_role.max(0.0) } else { 0.0 },
    }
}
