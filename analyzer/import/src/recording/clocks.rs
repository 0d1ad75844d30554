//! Brings the hosts' clocks together.
//!
//! The detector lines ranks up by sequence number, so a second more or less does not matter. What
//! matters is that all hosts of a job seem to report at the same time, as live ones do.

use super::series::{Stream, shift};
use super::{Host, Span};
use crate::error::{Warnings, some_of};
use foldhash::HashMap;
use laggard_telemetry::sample::{JobRef, Op, ProcessId};
use std::collections::BTreeMap;
use std::sync::Arc;

/// How many calls of each stream are compared.
const SAMPLED_CALLS: usize = 64;
/// Time zones differ by multiples of this.
const ZONE_STEP_S: f64 = 900.0;
const MAX_ZONE_S: f64 = 15.0 * 3600.0;
/// Smaller differences are not worth a guess or a warning.
const NOTABLE_S: f64 = 20.0;

impl Span {
    fn length_s(self) -> f64 {
        self.to_s - self.from_s
    }

    fn middle_s(self) -> f64 {
        (self.from_s + self.to_s) / 2.0
    }

    /// The shift that lays this span over `other`. None where it may already be in its place.
    fn shift_onto(self, other: Span) -> Option<f64> {
        let shift_s = other.middle_s() - self.middle_s();
        let slack_s = (other.length_s() - self.length_s()).abs() / 2.0;
        let overlap_s = self.to_s.min(other.to_s) - self.from_s.max(other.from_s);
        let apart = overlap_s < self.length_s().min(other.length_s()) / 2.0;
        let zones = |step_s: f64| (shift_s / step_s).round() * step_s;
        let fits =
            |zones_s: &f64| *zones_s != 0.0 && (zones_s - shift_s).abs() <= slack_s + NOTABLE_S;
        let zones_s = [zones(3600.0), zones(ZONE_STEP_S)].into_iter().find(fits);
        let both_ends_off = shift_s.abs() > NOTABLE_S && shift_s.abs() > 4.0 * slack_s;
        (apart || both_ends_off).then(|| zones_s.unwrap_or(shift_s))
    }
}

/// Moves nvidia-smi's local times onto the host's other samples.
pub fn find_time_zone(host: &mut Host) {
    let ports = host.ports.iter().map(|port| Span::of(&port.rows));
    let local = host.gpus.iter().filter(|gpu| gpu.local_time).map(|gpu| Span::of(&gpu.rows));
    let spans = Span::over(local).zip(Span::over(ports.chain([host.call_span()])));
    let Some(shift_s) = spans.and_then(|(local, others)| local.shift_onto(others)) else { return };
    // Anything else is a log of another time, unless the other samples count from their own zero.
    let counts_from_zero = shift_s < -1e9;
    if shift_s % ZONE_STEP_S == 0.0 && shift_s.abs() <= MAX_ZONE_S || counts_from_zero {
        for gpu in host.gpus.iter_mut().filter(|gpu| gpu.local_time) {
            shift(&mut gpu.rows, shift_s);
            shift(&mut gpu.identities, shift_s);
        }
    }
}

pub fn align(hosts: &mut [Host], streams: &[Stream], names: &[Arc<str>], warnings: &mut Warnings) {
    let mut clocks = Clocks::new(hosts.len());
    for link in links(hosts, streams) {
        clocks.join(link.hosts, link.ahead_s);
    }
    clocks.centre();
    join_by_spans(hosts, &mut clocks);
    clocks.centre();

    for (host, &by_s) in hosts.iter_mut().zip(&clocks.shifts_s).filter(|(_, by_s)| **by_s != 0.0) {
        host.processes.iter_mut().for_each(|calls| shift(&mut calls.rows, by_s));
        host.ports.iter_mut().for_each(|port| shift(&mut port.rows, by_s));
        shift(&mut host.jobs, by_s);
        for gpu in &mut host.gpus {
            shift(&mut gpu.rows, by_s);
            shift(&mut gpu.errors, by_s);
            shift(&mut gpu.identities, by_s);
        }
    }
    let moved = names.iter().zip(&clocks.shifts_s).filter(|(_, by_s)| by_s.abs() > NOTABLE_S);
    let moved = some_of(moved.map(|(name, by_s)| format!("{name} by {by_s:+.0} s")));
    if !moved.is_empty() {
        warnings.add(format!("corrected the clock of {moved}"));
    }
}

/// How far the second host's clock is ahead of the first's.
struct Link {
    hosts: [usize; 2],
    ahead_s: f64,
}

/// What both ends call a stream: its group, and its op or else its sender and receiver.
type Channel = (u64, Op, Option<[u32; 2]>);

fn channel(stream: &Stream, id: ProcessId) -> Option<Channel> {
    if !stream.op.is_point_to_point() {
        return Some((stream.group, stream.op, None));
    }
    let rank = if let ProcessId::Rank(rank) = id { Some(rank) } else { None };
    let (own, peer) = (stream.group_rank.or(rank)?, stream.peer?);
    Some((
        stream.group,
        Op::Send,
        Some(if stream.op == Op::Send { [own, peer] } else { [peer, own] }),
    ))
}

/// The ends of some of a stream's calls, chosen by sequence number and so alike on every host.
#[derive(Default)]
struct Ends {
    /// A hash of the sequence number, and the end.
    calls: Vec<(u64, f64)>,
    lots_below: Option<u64>,
}

impl Ends {
    fn add(&mut self, seq: u64, end_s: f64) {
        let lot = seq.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        if self.lots_below.is_none_or(|most| lot < most) {
            self.calls.push((lot, end_s));
            if self.calls.len() >= 2 * SAMPLED_CALLS {
                self.thin();
            }
        }
    }

    fn thin(&mut self) {
        self.calls.sort_by_key(|&(lot, _)| lot);
        self.calls.dedup_by_key(|&mut (lot, _)| lot);
        self.lots_below = self.calls.get(SAMPLED_CALLS).map(|call| call.0).or(self.lots_below);
        self.calls.truncate(SAMPLED_CALLS);
    }
}

/// Compares the ends of matching calls. The surest links come first: a send may end well before
/// its receive, but a collective ends everywhere at once.
fn links(hosts: &[Host], streams: &[Stream]) -> Vec<Link> {
    let mut first_seen: HashMap<_, HashMap<u64, (usize, f64)>> = HashMap::default();
    let mut differences: BTreeMap<(bool, [usize; 2]), Vec<f64>> = BTreeMap::new();
    for (index, host) in hosts.iter().enumerate() {
        for calls in &host.processes {
            let mut ends: HashMap<u32, Ends> = HashMap::default();
            for row in calls.rows.iter().filter(|row| row.duration_s().is_some()) {
                ends.entry(row.stream).or_default().add(row.seq, row.known_s);
            }
            for (stream, mut ends) in ends {
                let stream = &streams[stream as usize];
                let Some(channel) = channel(stream, calls.process.id) else { continue };
                let seen = first_seen.entry((&calls.process.job, channel)).or_default();
                ends.thin();
                for (lot, end_s) in ends.calls {
                    let (other, other_s) = *seen.entry(lot).or_insert((index, end_s));
                    if other != index {
                        let key = (channel.2.is_some(), [other, index]);
                        differences.entry(key).or_default().push(end_s - other_s);
                    }
                }
            }
        }
    }
    let mut differences: Vec<_> = differences.into_iter().collect();
    differences.sort_by_key(|((loose, _), seconds)| (*loose, std::cmp::Reverse(seconds.len())));
    let link =
        |((_, hosts), mut seconds): (_, Vec<f64>)| Link { hosts, ahead_s: median(&mut seconds) };
    differences.into_iter().map(link).collect()
}

/// Lays hosts that share a job and no call over one another in time.
fn join_by_spans(hosts: &[Host], clocks: &mut Clocks) {
    let mut members: BTreeMap<&JobRef, BTreeMap<usize, Option<Span>>> = BTreeMap::new();
    for (index, host) in hosts.iter().enumerate().filter(|(_, host)| !host.is_scraped) {
        let mut add = |job, span| {
            let known = members.entry(job).or_default().entry(index).or_default();
            *known = Span::over([*known, span]);
        };
        host.processes.iter().for_each(|calls| add(&calls.process.job, Span::of(&calls.rows)));
        let to_s = host.counter_span().map_or(f64::MIN, |span| span.to_s);
        let untils = host.jobs.iter().skip(1).map(|next| next.0).chain([to_s]);
        for ((from_s, job), to_s) in host.jobs.iter().zip(untils) {
            add(job, Some(Span { from_s: *from_s, to_s: to_s.max(*from_s) }));
        }
    }
    for spans in members.into_values() {
        let spans: Vec<_> =
            spans.into_iter().filter_map(|(host, span)| Some((host, span?))).collect();
        let mut by_time: Vec<_> =
            spans.iter().map(|&(host, span)| clocks.shifted(host, span)).collect();
        by_time.sort_by(|a, b| a.1.middle_s().total_cmp(&b.1.middle_s()));
        let Some(&(usual, _)) = by_time.get(by_time.len() / 2) else { continue };
        let Some(&(_, usual_span)) = spans.iter().find(|(host, _)| *host == usual) else {
            continue;
        };
        for (host, span) in spans {
            let (span, usual_span) =
                (clocks.shifted(host, span).1, clocks.shifted(usual, usual_span).1);
            let shift_s = span.shift_onto(usual_span).unwrap_or(0.0);
            clocks.join([usual, host], clocks.shifts_s[usual] - clocks.shifts_s[host] - shift_s);
        }
    }
}

/// Sets of hosts whose clocks are known against one another.
struct Clocks {
    /// What to add to each host's times.
    shifts_s: Vec<f64>,
    set_of: Vec<usize>,
    sets: Vec<Vec<usize>>,
}

impl Clocks {
    fn new(hosts: usize) -> Self {
        let sets = (0..hosts).map(|host| vec![host]).collect();
        Clocks { shifts_s: vec![0.0; hosts], set_of: (0..hosts).collect(), sets }
    }

    fn shifted(&self, host: usize, span: Span) -> (usize, Span) {
        let by_s = self.shifts_s[host];
        (host, Span { from_s: span.from_s + by_s, to_s: span.to_s + by_s })
    }

    /// Takes it that `b`'s clock is `ahead_s` ahead of `a`'s, unless the two are already joined.
    fn join(&mut self, [a, b]: [usize; 2], ahead_s: f64) {
        let (kept, moved) = (self.set_of[a], self.set_of[b]);
        if self.sets[kept].len() < self.sets[moved].len() {
            return self.join([b, a], -ahead_s);
        }
        if kept != moved {
            let by_s = self.shifts_s[a] - self.shifts_s[b] - ahead_s;
            for host in std::mem::take(&mut self.sets[moved]) {
                self.shifts_s[host] += by_s;
                self.set_of[host] = kept;
                self.sets[kept].push(host);
            }
        }
    }

    /// Trusts the median clock of each set.
    fn centre(&mut self) {
        for set in self.sets.iter().filter(|set| !set.is_empty()) {
            let usual_s =
                median(&mut set.iter().map(|&host| self.shifts_s[host]).collect::<Vec<_>>());
            set.iter().for_each(|&host| self.shifts_s[host] -= usual_s);
        }
    }
}

fn median(numbers: &mut [f64]) -> f64 {
    *numbers.select_nth_unstable_by(numbers.len() / 2, f64::total_cmp).1
}
