//! Measures how much busier a GPU has been than its peers all along, with no healthy past to show it.
//!
//! Stages and experts are busier than each other by design, so this needs to know roles. GPUs are
//! only set beside those of the same model and index on other hosts, because local rank 0 has been
//! seen 6-11% less active than its neighbours.

use super::own_share::work;
use super::{Reference, Rise, Search};
use crate::measure::ports::TrainingPorts;
use crate::stats::{self, BEYOND_ANY_FLEET, mean, median};
use std::cell::LazyCell;
use std::collections::BTreeMap;

/// The fewest blocks of which a level is taken.
const LEAST_BLOCKS: usize = 4;
/// The fewest GPUs or hosts that show what a role is like: two can be the odd ones out.
const REPLICAS: usize = 3;
/// GPUs of one role complete the same work to within this, and hosts of one role send the same
/// bytes to within that. Margins.
const SAME_WORK: f32 = 0.025;
const SAME_TRAFFIC: f32 = 0.04;
/// Levels that lie this many standard errors apart belong to different roles. A margin.
const APART_ERRORS: f32 = 4.0;
/// A GPU takes longer over the same work if more work explains at most a third of its excess.
const NOT_BY_WORK: f32 = 0.65;
/// GPUs have one role only if their spread puts the limit within this multiple of `min_excess`, as
/// a new fleet's does. Experts differ by more. A margin.
const ALIKE: f32 = 1.5;
/// A suspect stays one while it is at this share of the limit, so that it does not flap there.
const SUSPECTS_LIMIT: f32 = 0.7;

#[derive(Clone, Copy)]
struct Level {
    row: usize,
    /// Its mean excess.
    busy: f32,
    blocks: usize,
    /// The logarithm of its tensor cycles a second.
    work: Option<f32>,
}

/// Splits `levels` wherever `key` jumps by over `gap`, lowest first.
fn clusters(levels: &[Level], key: impl Fn(&Level) -> Option<f32>, gap: f32) -> Vec<Vec<Level>> {
    let mut keyed: Vec<(f32, Level)> =
        levels.iter().filter_map(|level| Some((key(level)?, *level))).collect();
    keyed.sort_by(|a, b| a.0.total_cmp(&b.0));
    let cluster = |run: &[(f32, Level)]| run.iter().map(|(_, level)| *level).collect();
    keyed.chunk_by(|a, b| b.0 - a.0 <= gap).map(cluster).collect()
}

fn usual(levels: &[Level]) -> f32 {
    median(levels.iter().map(|level| level.busy))
}

/// The GPUs that are busier than their roles, by their rows.
#[derive(Default)]
pub struct Levels {
    pub rises: BTreeMap<usize, Rise>,
    /// The most by which a GPU stands alone above the rest where it could be a heavier role.
    pub unexplained: f32,
}

impl Search<'_> {
    /// `waits_once` says whether the GPUs wait only once in a step, as in a job with no stages.
    pub(super) fn levels(&self, ports: &TrainingPorts, waits_once: Option<bool>) -> Levels {
        let few_hosts = self.snapshot.live.len() < REPLICAS;
        let mut places: BTreeMap<_, Vec<Level>> = BTreeMap::new();
        for (number, row) in self.table.rows.iter().enumerate() {
            let seen = || (0..row.excess.len()).filter(|&block| !row.excess[block].is_nan());
            let blocks = seen().count();
            let Some(busy) = self.noise.level(&row.excess).filter(|_| blocks >= LEAST_BLOCKS)
            else {
                continue;
            };
            let done = seen().flat_map(|block| self.table.blocks.buckets(block));
            let work = stats::known(mean(done.map(|bucket| work(row.gpu, bucket))).ln());
            let place = (if few_hosts { 0 } else { row.gpu.index }, &row.gpu.model);
            places.entry(place).or_default().push(Level { row: number, busy, blocks, work });
        }
        let blocks = median(places.values().flatten().map(|level| level.blocks as f32)) as usize;
        let apart = (APART_ERRORS * self.noise.error(blocks)).max(self.noise.bias(blocks));

        let mut found = Levels::default();
        let by_work =
            |place: &Vec<Level>| clusters(place, |level| level.work, SAME_WORK.max(apart));
        self.beside_the_same_work(
            &places.values().flat_map(by_work).collect::<Vec<_>>(),
            few_hosts,
            &mut found,
        );
        let gap = self.snapshot.min_excess().max(apart);
        let stacks: Vec<_> =
            places.values().map(|place| clusters(place, |level| Some(level.busy), gap)).collect();
        let limit = self.limit(stacks.iter().flatten());
        let is_one_role = |stack: &Vec<Vec<Level>>| match &stack[..] {
            [role] => role.len() >= REPLICAS,
            [role, top] => role.len() >= REPLICAS && top.len() == 1,
            _ => false,
        };
        let has_one_role = LazyCell::new(|| {
            let traffic = self.traffic_has_replicas(ports);
            !few_hosts
                && limit <= ALIKE * self.snapshot.min_excess()
                && stacks.iter().all(is_one_role)
                && traffic != Some(false)
                && waits_once.unwrap_or(traffic == Some(true))
        });
        for stack in &stacks {
            self.above_all_others(stack, || *has_one_role, limit, &mut found);
        }
        found
    }

    /// A GPU that takes longer over the same work is slow, whatever the job's shape.
    fn beside_the_same_work(&self, roles: &[Vec<Level>], few_hosts: bool, found: &mut Levels) {
        let limit = self.limit(roles.iter()).min(BEYOND_ANY_FLEET);
        // With few hosts, the first GPU of each is among the others, and must not be a role's half.
        for role in roles.iter().filter(|role| role.len() > if few_hosts { REPLICAS } else { 1 }) {
            let per_work = |level: &Level| level.busy - level.work.unwrap_or(0.0);
            let (usual, usual_per_work) = (usual(role), median(role.iter().map(per_work)));
            let limit = if role.len() >= REPLICAS { limit } else { BEYOND_ANY_FLEET };
            for level in role {
                if per_work(level) - usual_per_work > NOT_BY_WORK * (level.busy - usual) {
                    found.rises.extend(self.above(level, usual, limit));
                }
            }
        }
    }

    /// Otherwise it must stand above everyone else: with a symptom, or alone in a job that shows
    /// no sign of stages or experts. Two that stand out alike may be the replicas of a heavy stage.
    fn above_all_others(
        &self,
        stack: &[Vec<Level>],
        has_one_role: impl Fn() -> bool,
        limit: f32,
        found: &mut Levels,
    ) {
        let has_symptoms = |role: &&Vec<Level>| {
            role.iter().all(|level| self.has_symptom(&self.table.rows[level.row]))
        };
        let with_symptoms = stack.iter().rev().take_while(has_symptoms).count();
        let (rest, tops) = stack.split_at(stack.len().saturating_sub(with_symptoms.max(1)));
        let Some(usual) = rest.last().map(|next| usual(next)) else { return };
        match &tops[0][..] {
            _ if with_symptoms > 0 => found
                .rises
                .extend(tops.iter().flatten().filter_map(|level| self.above(level, usual, limit))),
            [alone] if has_one_role() => found.rises.extend(self.above(alone, usual, limit)),
            [alone] if !found.rises.contains_key(&alone.row) => {
                let (excess, size) = (&self.table.rows[alone.row].excess, alone.busy - usual);
                if self.noise.still_shows(excess, usual, size) {
                    found.unexplained = found.unexplained.max(size);
                }
            }
            _ => {}
        }
    }

    /// A GPU's rise over `usual`, if that is beyond the `limit` of healthy GPUs. A symptom shows
    /// that it is not one of those.
    fn above(&self, level: &Level, usual: f32, limit: f32) -> Option<(usize, Rise)> {
        let row = &self.table.rows[level.row];
        let limit = if self.has_symptom(row) { self.snapshot.min_excess() } else { limit };
        let limit = limit
            * if self.snapshot.suspected(row.member).is_some() { SUSPECTS_LIMIT } else { 1.0 };
        let size = Some(level.busy - usual).filter(|&size| size >= limit)?;
        let Level { blocks, .. } = *level;
        let (error, bias) =
            (self.noise.factor(&row.excess) * self.noise.error(blocks), self.noise.bias(blocks));
        let rise = Rise { reference: Reference::Peers, usual, size, error, bias, onset: 0, blocks };
        self.stands_out(row, &rise, limit).then_some((level.row, rise))
    }

    /// How far a healthy GPU may lie above its role, by how far the members of `roles` do.
    fn limit<'a>(&self, roles: impl Iterator<Item = &'a Vec<Level>>) -> f32 {
        let (mut apart, mut count) = (Vec::new(), 0);
        for role in roles.filter(|role| role.len() > 1) {
            let usual = usual(role);
            apart.extend(role.iter().map(|level| level.busy - usual));
            count += 1;
        }
        stats::healthy_limit(&apart, count, self.snapshot.min_excess())
    }

    /// Whether every host sends as much as two others do. The ends of a pipeline send less.
    fn traffic_has_replicas(&self, ports: &TrainingPorts) -> Option<bool> {
        let buckets = self.table.blocks.since(0);
        let sent = |host| mean(buckets.clone().filter_map(|bucket| ports.sent(host, bucket))).ln();
        let mut sent: Vec<f32> =
            self.snapshot.members().filter_map(|(_, host)| stats::known(sent(host))).collect();
        sent.sort_by(f32::total_cmp);
        sent.chunk_by(|a, b| b - a <= SAME_TRAFFIC).map(|alike| alike.len() >= REPLICAS).min()
    }
}
