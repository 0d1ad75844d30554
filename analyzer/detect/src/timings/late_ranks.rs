//! Decides which late ranks are slow, and works out what each costs the job.

use super::grid::{Grid, Line};
use super::lateness::{Background, Episode};
use super::overlap::magnification;
use super::peers::{Cohort, Seat};
use crate::impact::{Basis, Candidate as Slow};
use crate::memory::Before;
use crate::model::Snapshot;
use crate::stats::{self, BEYOND_ANY_FLEET, Estimate, mean, median};
use crate::words::{percent, seconds};

/// The columns that give a rank's own past, where it has no equals.
const PAST_COLUMNS: usize = 15;

/// A rank that has been late more often than its peers.
struct Candidate {
    seat: usize,
    line: Line,
    /// What is usual for it, which `excess` leaves out.
    usual: f32,
    excess: Vec<f32>,
    episodes: Vec<Episode>,
}

/// One cohort over the window.
pub struct Study<'a> {
    pub cohort: &'a Cohort<'a>,
    pub grid: Grid,
    /// In each column, the longest times among ranks that are not slow.
    pub top_own_s: Vec<f32>,
    pub top_ready_s: Vec<f32>,
    /// The shortest, which belongs to a pipeline that no slow rank holds up.
    least_ready_s: Vec<f32>,
    /// The largest mean excess among those ranks.
    pub steady_excess: f32,
    /// Whether its ranks trade with other roles, as stages and experts do.
    pub exchanges: bool,
    noise: f32,
    mean_excesses: Vec<f32>,
    candidates: Vec<Candidate>,
}

impl<'a> Study<'a> {
    pub fn new(snapshot: &Snapshot, cohort: &'a Cohort<'a>, evidence_needed: f32) -> Self {
        let mut grid = Grid::new(cohort);
        // Where calls overlap nearly all of the work, own time is too small to divide by.
        let scale: Vec<f32> = grid
            .own_s
            .iter()
            .zip(&grid.wall_s)
            .map(|(own, wall)| 1.0 / own.max(0.25 * wall))
            .collect();
        let sample = std::mem::take(&mut grid.sample);
        let measure = |seat: &Seat, line: &Line, excess: &mut Vec<f32>| {
            excess.clear();
            excess.extend(
                line.own_s
                    .iter()
                    .zip(&grid.own_s)
                    .zip(&scale)
                    .map(|((own, peers), by)| (own - peers) * by),
            );
            let remembered = snapshot
                .suspected(seat.member)
                .and_then(|before| before.ranks.get(&seat.rank.number()));
            let past = || median(excess.iter().copied().filter(|x| !x.is_nan()).take(PAST_COLUMNS));
            let usual =
                remembered.copied().or_else(|| (!cohort.equal_work).then(past)).unwrap_or(0.0);
            if usual != 0.0 {
                excess.iter_mut().for_each(|x| *x -= usual);
            }
            usual
        };
        let excess_of = |(number, line): &(usize, Line)| {
            let mut excess = Vec::new();
            measure(&cohort.seats[*number], line, &mut excess);
            (*number, excess)
        };
        let background = Background::new(
            &sample.iter().map(excess_of).collect::<Vec<_>>(),
            snapshot.min_excess(),
        );

        let (mut top_own_s, mut top_ready_s) = (grid.own_s.clone(), grid.ready_s.clone());
        let mut least_ready_s = grid.ready_s.clone();
        let (mut steady_excess, mut mean_excesses, mut candidates) =
            (0.0_f32, Vec::new(), Vec::new());
        let (mut scratch, mut excess) = (Line::default(), Vec::new());
        let mut sample = sample.iter().peekable();
        for (number, seat) in cohort.seats.iter().enumerate() {
            let line = sample
                .next_if(|(sampled, _)| *sampled == number)
                .map(|(_, line)| line)
                .unwrap_or_else(|| {
                    grid.fill(seat, &mut scratch);
                    &scratch
                });
            let usual = measure(seat, line, &mut excess);
            mean_excesses.push(stats::mean_of(&excess));
            let episodes = background.episodes(number, &excess, evidence_needed / 2.0);
            if episodes.is_empty() {
                raise(&mut top_own_s, &line.own_s);
                raise(&mut top_ready_s, &line.ready_s);
                for (least, &time) in least_ready_s.iter_mut().zip(&line.ready_s) {
                    *least = if time < *least { time } else { *least };
                }
                steady_excess = steady_excess.max(mean_excesses[number] + usual);
            } else {
                candidates.push(Candidate {
                    seat: number,
                    line: line.clone(),
                    usual,
                    excess: excess.clone(),
                    episodes,
                });
            }
        }
        let exchanges =
            median((0..grid.columns()).map(|c| (grid.ready_s[c] - grid.own_s[c]) / grid.wall_s[c]))
                > 0.005;
        let noise = background.noise;
        Study {
            cohort,
            grid,
            top_own_s,
            top_ready_s,
            least_ready_s,
            steady_excess,
            exchanges,
            noise,
            mean_excesses,
            candidates,
        }
    }

    /// Whether there are peers, and enough steps to compare them over.
    pub fn is_sound(&self) -> bool {
        self.cohort.seats.len() > 1 && self.grid.own_s.iter().filter(|x| !x.is_nan()).count() >= 5
    }

    /// The rank's excess before the episode, if it is clearly slower since.
    fn changed_from(&self, candidate: &Candidate, episode: &Episode, floor: f32) -> Option<f32> {
        let before = Estimate::of(candidate.excess[..episode.onset].iter().copied());
        let during = Estimate::of(candidate.excess[episode.onset..episode.end].iter().copied());
        let (rise, error) = during.above(before);
        let error =
            error.max(self.noise * (1.0 / before.count as f32 + 1.0 / during.count as f32).sqrt());
        (before.count >= 5 && rise >= floor && rise >= 4.5 * error).then_some(before.mean)
    }

    /// The ordinary steps among `columns`, in seconds.
    fn steps(
        &self,
        columns: impl Iterator<Item = usize> + Clone,
    ) -> impl Iterator<Item = f32> + Clone {
        columns
            .filter(|&c| self.grid.stall_s[c] == 0.0)
            .map(|c| self.grid.wall_s[c] / self.grid.steps())
    }

    /// The job's step before the episode, while the rank was like its peers. It errs on the short side.
    fn step_before(&self, candidate: &Candidate, episode: &Episode, floor: f32) -> f32 {
        let well =
            (0..episode.onset).filter(|&c| candidate.excess[c] < floor.max(2.0 * self.noise));
        let before = Estimate::of(self.steps(well.clone()));
        median(self.steps(well)).min(before.mean - before.error)
    }

    /// The job's mean step in the episode. It errs on the long side.
    fn step_during(&self, episode: &Episode) -> f32 {
        let during = Estimate::of(self.steps(episode.onset..episode.end));
        during.mean + during.error
    }

    /// Seconds by which the mean column of an episode would be shorter if the rank were like its peers.
    /// Unless it is `alone`, the slowest of those may be waiting for another slow host.
    fn saving_s(&self, candidate: &Candidate, episode: &Episode, alone: bool) -> f32 {
        let columns = || episode.onset..episode.end;
        let beyond = |times: &[f32], top: &[f32], usual: &[f32]| {
            let late_s = mean(
                columns()
                    .map(|c| times[c] - top[c])
                    .map(|late_s| if late_s < 0.0 { 0.0 } else { late_s }),
            );
            // Even a rank like its peers would be the last of them now and then.
            late_s - mean(columns().map(|c| top[c] - usual[c])) / self.cohort.seats.len() as f32
        };
        let own_s = beyond(&candidate.line.own_s, &self.top_own_s, &self.grid.own_s);
        let ready_s = if alone {
            beyond(&candidate.line.ready_s, &self.top_ready_s, &self.grid.ready_s)
        } else {
            // Without a slow host, the slowest pipeline would be as far above the fastest as noise puts it.
            let spread_s = mean(columns().map(|c| self.top_own_s[c] - self.grid.own_s[c]));
            mean(columns().map(|c| candidate.line.ready_s[c] - self.least_ready_s[c]))
                - 2.0 * spread_s
        };
        // A stage that waits for a heavier one can be slow at no cost.
        let saving_s =
            if self.exchanges && self.cohort.equal_work { own_s.min(ready_s) } else { own_s };
        let stalled = columns().filter(|&c| self.grid.stall_s[c] > 0.0).count();
        saving_s.max(0.0) * (1.0 - stalled as f32 / columns().len() as f32)
    }
}

/// Raises each known value of `top` to that of `times`.
fn raise(top: &mut [f32], times: &[f32]) {
    for (top, &time) in top.iter_mut().zip(times) {
        *top = if time > *top { time } else { *top };
    }
}

/// The ranks that are slow now. The others are counted into their studies' tops.
pub fn conclude(
    snapshot: &Snapshot,
    studies: &mut [Study],
    needed: f32,
    has_symptom: &dyn Fn(usize) -> bool,
) -> Vec<Slow> {
    let equals = || studies.iter().filter(|study| study.is_sound() && study.cohort.equal_work);
    let excesses: Vec<f32> =
        equals().flat_map(|study| &study.mean_excesses).copied().filter(|x| !x.is_nan()).collect();
    // Where transfers run behind the work, one lateness is counted in each of them.
    let most =
        BEYOND_ANY_FLEET.max(7.0 * stats::MAD_TO_SD * median(excesses.iter().map(|x| x.abs())));
    let limit = stats::healthy_limit(&excesses, equals().count(), snapshot.min_excess()).min(most);
    let limit = limit.max(1.5 * stats::edge_of_bulk(&excesses, snapshot.min_excess()));

    let mut slow = Vec::new();
    for (number, study) in studies.iter_mut().enumerate() {
        for candidate in std::mem::take(&mut study.candidates) {
            let member = study.cohort.seats[candidate.seat].member;
            let suspected = snapshot.suspected(member).is_some();
            let floor = snapshot.min_excess() * if suspected { 0.5 } else { 1.0 };
            let accept = |episode: &Episode| {
                let during =
                    Estimate::of(candidate.excess[episode.onset..episode.end].iter().copied());
                let before = study.changed_from(&candidate, episode, floor);
                let known = snapshot.suspected(member).is_some_and(|before| {
                    before.ranks.contains_key(&study.cohort.seats[candidate.seat].rank.number())
                });
                let stands_out = during.mean - 2.0 * during.error >= limit || has_symptom(member);
                let real = before.is_some() || known || (study.cohort.equal_work && stands_out);
                (real
                    && during.mean >= floor
                    && !episode.periodic
                    && !study.grid.may_be_within_steps())
                .then_some((*episode, before))
            };
            let merit =
                |episode: &Episode| (episode.end, episode.evidence.min(1e6) as u32, episode.seen);
            match candidate
                .episodes
                .iter()
                .filter_map(accept)
                .max_by_key(|(episode, _)| merit(episode))
            {
                Some((episode, before)) if episode.end == study.grid.columns() => {
                    slow.push((number, member, candidate, episode, before))
                }
                // It has recovered, and its slow steps say nothing of the job's shape.
                Some(_) => {}
                None => {
                    raise(&mut study.top_own_s, &candidate.line.own_s);
                    raise(&mut study.top_ready_s, &candidate.line.ready_s);
                    if !candidate.episodes.iter().any(|episode| episode.periodic) {
                        let excess = study.mean_excesses[candidate.seat] + candidate.usual;
                        study.steady_excess = study.steady_excess.max(excess);
                    }
                }
            }
        }
    }

    let alone = slow.iter().all(|(_, member, ..)| *member == slow[0].1);
    // Each slow rank, the share of the step that it adds, and how much the job slowed when it did.
    let mut found: Vec<(Slow, f32, Option<f32>)> = Vec::new();
    for (number, member, candidate, episode, before) in slow {
        let study = &studies[number];
        // A counter that shows the fault is evidence of its own.
        let needed = if has_symptom(member) && 5 * episode.late >= 4 * episode.seen {
            needed / 2.0
        } else {
            needed
        };
        let wall_s = mean(study.grid.wall_s[episode.onset..].iter().copied());
        let mut slow = describe(snapshot, study, &candidate, &episode, before, needed);
        let own = |times: &[f32]| mean(times[episode.onset..].iter().copied()) / wall_s;
        let (seat, owns) = (
            &study.cohort.seats[candidate.seat],
            (own(&candidate.line.own_s), own(&study.grid.own_s)),
        );
        let counted = magnification(snapshot, (study.cohort, seat), slow.onset_s, owns);
        let share = study.saving_s(&candidate, &episode, alone) / wall_s / counted;
        let remembered = snapshot
            .step_before(slow.member, true)
            .filter(|_| before.is_none() || snapshot.suspected(member).is_some());
        let past =
            || before.map(|_| study.step_before(&candidate, &episode, snapshot.min_excess()));
        slow.before.step = remembered.or_else(past).filter(|step_s| *step_s > 0.0);
        let seen = slow.before.step.map(|before_s| study.step_during(&episode) / before_s - 1.0);
        found.push((slow, share, seen));
    }

    // Every other slow rank counts as already mended, for as long as it has been slow.
    let end_s = snapshot.job.last_data_s;
    let mut costliest: Vec<(f64, f32)> =
        found.iter().map(|(slow, share, _)| (slow.onset_s, *share)).collect();
    costliest.sort_by(|a, b| b.1.total_cmp(&a.1));
    costliest.truncate(16);
    let first_onset_s = found.iter().map(|(slow, ..)| slow.onset_s).fold(f64::INFINITY, f64::min);
    let cost = |(slow, share, seen): (Slow, f32, Option<f32>)| {
        let overlap = |onset_s: f64| ((end_s - onset_s) / (end_s - slow.onset_s)).min(1.0) as f32;
        let mended = costliest
            .iter()
            .map(|&(onset_s, share)| share * overlap(onset_s))
            .fold(share, f32::max);
        let modelled = share / (1.0 - mended).max(0.01);
        // Part of the extra work may fill time that was spent waiting for transfers anyway.
        let most = seen.filter(|_| slow.onset_s < first_onset_s + 10.0).unwrap_or(f32::INFINITY);
        Slow { cost: Some(modelled.min(most).max(0.0)), ..slow }
    };
    found.into_iter().map(cost).collect()
}

fn describe(
    snapshot: &Snapshot,
    study: &Study,
    candidate: &Candidate,
    episode: &Episode,
    before: Option<f32>,
    needed: f32,
) -> Slow {
    let (seat, grid) = (study.cohort.seats[candidate.seat], &study.grid);
    let columns = || episode.onset..episode.end;
    let onset_s = grid.start_s(episode.onset);
    let lasted_s = grid.end_s[episode.end - 1] - onset_s;
    let excess = mean(candidate.excess[columns()].iter().copied());
    let steps_per_column = grid.steps();
    let per_step = |times: &[f32]| {
        mean(columns().filter(|&c| !candidate.excess[c].is_nan()).map(|c| times[c]))
            / steps_per_column
    };
    let (own_s, peers_s) = (per_step(&candidate.line.own_s), per_step(&grid.own_s));
    let last = columns().filter(|&c| candidate.line.own_s[c] > study.top_own_s[c]).count();
    let who = seat
        .rank
        .job_rank()
        .map_or(format!("Process {}", seat.rank.number()), |rank| format!("Rank {rank}"));
    let steps = (episode.seen as f32 * steps_per_column).round();
    let proven = episode.evidence >= needed && lasted_s >= snapshot.config.min_evidence_s;
    let remembered =
        snapshot.suspected(seat.member).and_then(|before| before.ranks.get(&seat.rank.number()));
    let mut evidence = vec![
        format!(
            "{who} works {} a step, against {} for its peers.",
            seconds(own_s),
            seconds(peers_s)
        ),
        format!(
            "Last to arrive in {} of {steps} steps.",
            percent(last as f32 / episode.seen as f32)
        ),
    ];
    if (episode.late as f32) < 0.6 * episode.seen as f32 {
        evidence.push(format!(
            "It comes and goes: {} of steps are late.",
            percent(episode.late as f32 / episode.seen as f32)
        ));
    }
    Slow {
        member: seat.member,
        ranks: seat.rank.job_rank().into_iter().collect(),
        gpus: seat.rank.gpu.into_iter().collect(),
        onset_s,
        delay_s: Some(own_s - peers_s),
        basis: Basis::Timings {
            certain: proven || snapshot.suspected(seat.member).is_some(),
            excess: Some((excess, study.cohort.seats.len() - 1)),
            evidence,
        },
        before: Before {
            ranks: [(
                seat.rank.number(),
                remembered.copied().unwrap_or(candidate.usual + before.unwrap_or(0.0)),
            )]
            .into(),
            ..Before::default()
        },
        cost: None,
    }
}
