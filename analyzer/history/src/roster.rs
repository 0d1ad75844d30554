//! A run's hosts, each with its line of a heat map over the whole run.

use crate::rounded;
use laggard_detect::view::{HeatMap, HeatRow};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, HashMap};

/// Columns begin with this length, which doubles whenever a run needs more than so many.
const FIRST_COLUMN_S: f64 = 10.0;
const MAX_COLUMNS: usize = 64;
/// As many as the detector follows by default.
const MAX_MEMBERS: usize = 65_536;
/// The most findings that are kept of one host in one run: the latest.
const MAX_FINDINGS: usize = 4;

/// One look at a run's hosts.
#[derive(Clone, Debug, Default)]
pub struct Survey {
    pub hosts: BTreeMap<String, Surveyed>,
    /// Of the window. A survey without one only tells who the hosts are.
    pub heat_map: Option<HeatMap>,
}

#[derive(Clone, Debug, Default)]
pub struct Surveyed {
    /// How much slower than its peers each GPU was, by its UUID or an empty text.
    pub standings: Vec<(String, f32)>,
    /// Since the last survey.
    pub was_suspected: bool,
    pub findings: Vec<String>,
}

/// One machine's part in a run, under one name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Member {
    pub host: String,
    /// Its number in the store.
    pub machine: i64,
    pub was_suspected: bool,
    pub findings: Vec<String>,
    /// By the GPU's place in its machine's record: how much slower, as a mean over so many seconds.
    standings: BTreeMap<usize, (f64, f64)>,
    role: String,
    cells: Vec<Option<i16>>,
}

impl Member {
    pub fn standings(&self) -> impl Iterator<Item = (usize, f64)> {
        self.standings.iter().map(|(&gpu, &(slower, _))| (gpu, slower))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Roster {
    pub members: Vec<Member>,
    start_s: f64,
    /// Up to when heat maps and standings have been taken. Windows overlap, and so do replicas.
    until_s: f64,
    column_s: f64,
    /// The seconds of each column that were seen.
    seen_s: Vec<f64>,
    measure: String,
}

/// The mean of those of some weighted cells that are known.
fn blend(cells: impl Iterator<Item = (Option<i16>, f64)>) -> Option<i16> {
    let known = cells.filter_map(|(cell, weight)| Some((f64::from(cell?) * weight, weight)));
    let (sum, weight) = known.fold((0.0, 0.0), |all, one| (all.0 + one.0, all.1 + one.1));
    (weight > 0.0).then(|| (sum / weight).round() as i16)
}

impl Roster {
    pub fn new(start_s: f64) -> Roster {
        Roster { start_s, until_s: start_s, column_s: FIRST_COLUMN_S, ..Roster::default() }
    }

    /// `machine_of` gives a host's machine, and the UUIDs in that machine's record.
    pub fn take<'a>(
        &mut self,
        survey: &Survey,
        machine_of: impl Fn(&str) -> Option<(i64, &'a [String])>,
    ) {
        let map = survey
            .heat_map
            .as_ref()
            .filter(|map| map.end_s > self.until_s && map.end_s.is_finite());
        let new_s = map.map_or(0.0, |map| map.end_s - map.start_s.max(self.until_s));
        let mut places: HashMap<_, usize> =
            self.members.iter().map(|it| (it.machine, it.host.clone())).zip(0..).collect();
        let mut by_name = HashMap::new();
        for (host, seen) in &survey.hosts {
            let Some((machine, uuids)) = machine_of(host) else { continue };
            let at = *places.entry((machine, host.clone())).or_insert(self.members.len());
            if at == self.members.len() && at < MAX_MEMBERS {
                self.members.push(Member { machine, host: host.clone(), ..Member::default() });
            }
            let Some(member) = self.members.get_mut(at) else { continue };
            by_name.insert(host.as_str(), at);
            member.was_suspected |= seen.was_suspected;
            member.findings.retain(|known| !seen.findings.contains(known));
            member.findings.extend(seen.findings.iter().cloned());
            member.findings.drain(..member.findings.len().saturating_sub(MAX_FINDINGS));
            for (uuid, slower) in seen.standings.iter().filter(|_| new_s > 0.0) {
                let Some(gpu) = uuids.iter().position(|known| known == uuid) else { continue };
                let (mean, seen_s) = member.standings.entry(gpu).or_default();
                *seen_s += new_s.ceil();
                *mean = rounded(*mean + (f64::from(*slower) - *mean) * new_s.ceil() / *seen_s);
            }
        }
        map.into_iter().for_each(|map| self.draw(map, &by_name));
    }

    fn widen_to(&mut self, time_s: f64) {
        self.column_s = self.column_s.max(FIRST_COLUMN_S);
        while (time_s - self.start_s) / self.column_s >= MAX_COLUMNS as f64 {
            for member in &mut self.members {
                let pairs = member.cells.chunks(2).zip(self.seen_s.chunks(2));
                let join = |(cells, seen_s): (&[_], &[f64])| {
                    blend(cells.iter().copied().zip(seen_s.iter().copied()))
                };
                member.cells = pairs.map(join).collect();
            }
            self.seen_s = self.seen_s.chunks(2).map(|pair| pair.iter().sum()).collect();
            self.column_s *= 2.0;
        }
        self.seen_s.resize(((time_s - self.start_s) / self.column_s).ceil().max(1.0) as usize, 0.0);
    }

    fn draw(&mut self, map: &HeatMap, by_name: &HashMap<&str, usize>) {
        self.widen_to(map.end_s);
        let count = map.rows.first().map_or(0, |row| row.cells.len());
        let cell_s = (map.end_s - map.start_s) / count as f64;
        // For each of our columns, the map's cells in it, with the new seconds that they share.
        let sources = |column: usize| {
            let from_s = (self.start_s + column as f64 * self.column_s).max(self.until_s);
            let to_s = self.start_s + (column + 1) as f64 * self.column_s;
            let shared = |cell: usize| {
                let start_s = map.start_s + cell as f64 * cell_s;
                (cell, to_s.min(start_s + cell_s) - from_s.max(start_s))
            };
            Vec::from_iter((0..count).map(shared).filter(|(_, shared_s)| *shared_s > 0.0))
        };
        let sources = Vec::from_iter((0..self.seen_s.len()).map(sources));
        for row in &map.rows {
            let Some(member) = by_name.get(&*row.host).map(|&at| &mut self.members[at]) else {
                continue;
            };
            member.role.clone_from(&row.role);
            member.cells.resize(self.seen_s.len(), None);
            for ((cell, sources), &seen_s) in
                member.cells.iter_mut().zip(&sources).zip(&self.seen_s)
            {
                let new = sources
                    .iter()
                    .map(|&(at, shared_s)| (row.cells.get(at).copied().flatten(), shared_s));
                *cell = blend(new.chain([(*cell, seen_s)]));
            }
        }
        for (seen_s, sources) in self.seen_s.iter_mut().zip(sources) {
            *seen_s += sources.iter().map(|(_, shared_s)| shared_s).sum::<f64>().ceil();
        }
        (self.until_s, self.measure) = (map.end_s, map.measure.clone());
    }

    pub fn heat_map(&self) -> Option<HeatMap> {
        let row = |member: &Member| HeatRow {
            host: member.host.clone(),
            role: if member.role.is_empty() { "role not seen".into() } else { member.role.clone() },
            cells: (0..self.seen_s.len())
                .map(|at| member.cells.get(at).copied().flatten())
                .collect(),
        };
        let mut rows = Vec::from_iter(self.members.iter().map(row));
        // By length first, so that stage 10 follows stage 9.
        rows.sort_by(|a, b| {
            (a.role.len(), &a.role, &a.host).cmp(&(b.role.len(), &b.role, &b.host))
        });
        (!self.seen_s.is_empty()).then(|| HeatMap {
            start_s: self.start_s,
            end_s: self.start_s + self.seen_s.len() as f64 * self.column_s,
            measure: self.measure.clone(),
            rows,
        })
    }
}
