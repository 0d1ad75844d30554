//! The window as series over time: the heat map, and one host beside its peers.

use crate::Config;
use crate::measure::gpu_time::own_share::{self, OwnShare};
use crate::measure::ports;
use crate::model::Snapshot;
use crate::model::peers::{self, Peer, PeerGroup};
use crate::model::steps::{RankSteps, StepTable};
use crate::stats::{self, mean, median};
use crate::view::{Comparison, HeatMap, HeatRow};
use crate::window::MemberWindow;
use crate::window::devices::{cpu, gpu, port};
use crate::window::series::bucket_at;
use foldhash::HashMap;
use std::cell::LazyCell;

/// One for each second of the default window.
const MAX_COLUMNS: usize = 600;
/// No pipeline is deeper. It ends the walk along links that damaged reports have made a circle of.
const MAX_STAGES: usize = 256;
/// The GPUs, and the hosts, from which the peers' median is drawn.
const GPU_SAMPLE: usize = 63;
const HOST_SAMPLE: usize = 31;
/// Without timings, hosts have one role if their tensor work is equal to within this. A margin.
const SAME_WORK: f32 = 0.04;
const PERCENT: f32 = 100.0;
const GIGA: f32 = 1e9;
const BITS_IN_BYTE: f32 = 8.0;

/// Even columns over the job's part of the window.
struct Axis {
    start_s: f64,
    end_s: f64,
    columns: usize,
}

impl Axis {
    fn new(snapshot: &Snapshot, columns: usize) -> Self {
        let start_s = snapshot.job.first_data_s.max(snapshot.now_s - snapshot.config.window_s);
        Axis {
            start_s,
            end_s: snapshot.job.last_data_s.max(start_s + 1.0),
            columns: columns.clamp(1, MAX_COLUMNS),
        }
    }

    fn middle_s(&self, column: usize) -> f64 {
        self.start_s
            + (2 * column + 1) as f64 / 2.0 / self.columns as f64 * (self.end_s - self.start_s)
    }

    /// For each column, the part of the table that lies in it or, if none ends there, spans it.
    fn parts(&self, table: &StepTable) -> Vec<std::ops::Range<usize>> {
        let half_s = (self.end_s - self.start_s) / self.columns as f64 / 2.0;
        let before = |time_s: f64| table.end_s.partition_point(|&end_s| end_s < time_s);
        let part = |column| {
            let (from, to) =
                (before(self.middle_s(column) - half_s), before(self.middle_s(column) + half_s));
            let spans = from < table.columns() && table.start_s(from) <= self.middle_s(column);
            from..to.max(from + usize::from(spans))
        };
        (0..self.columns).map(part).collect()
    }

    fn of_buckets(&self, value: impl Fn(i64) -> f32) -> Vec<f32> {
        (0..self.columns).map(|column| value(bucket_at(self.middle_s(column)))).collect()
    }
}

/// Calls `take` with each rank's host and own seconds a step in each column, or with those of `only`
/// one host. Returns its peers'.
fn own_times(
    (axis, snapshot): (&Axis, &Snapshot),
    group: &PeerGroup,
    only: Option<usize>,
    mut take: impl FnMut(usize, Vec<f32>),
) -> Vec<f32> {
    // A table ends where a third of its ranks do, so those that still report lay it out.
    let is_live =
        |peer: &&Peer| snapshot.now_s - peer.rank.reported_s <= snapshot.config.stale_after_s;
    let live = PeerGroup {
        peers: group.peers.iter().filter(is_live).copied().collect(),
        work: group.work,
    };
    let table = StepTable::new(if live.peers.is_empty() { group } else { &live });
    let (parts, mut line) = (axis.parts(&table), RankSteps::default());
    let resample = |shares: &[f32]| {
        let own_s = |column: usize| shares[column] * table.step_s(column);
        parts.iter().map(|part| mean(part.clone().map(own_s))).collect()
    };
    for peer in group.peers.iter().filter(|peer| only.is_none_or(|member| peer.member == member)) {
        table.fill(peer, &mut line);
        take(peer.member, resample(&line.own));
    }
    resample(&table.own)
}

/// Each host's place in its pipeline, from 1.
fn stages(snapshot: &Snapshot) -> HashMap<usize, usize> {
    let links = || {
        snapshot
            .ranks()
            .flat_map(|(member, _, rank)| peers::links(rank).map(move |link| (member, link)))
    };
    let mut before = HashMap::default();
    for (_, [own, other]) in links().filter(|(_, [own, other])| other < own) {
        let nearest = before.entry(own).or_insert(other);
        *nearest = other.max(*nearest);
    }
    let depth = |own| {
        std::iter::successors(Some(own), |end| before.get(end).copied()).take(MAX_STAGES).count()
    };
    links().map(|(member, [own, _])| (member, depth(own))).collect()
}

/// Settings under which no host is stale, so that one that has fallen silent keeps its past.
fn keeping_silent_hosts(config: &Config) -> Config {
    Config { stale_after_s: config.window_s, ..config.clone() }
}

pub fn heat_map(judged: &Snapshot, step_s: Option<f64>, columns: usize) -> HeatMap {
    let config = keeping_silent_hosts(judged.config);
    let snapshot = &Snapshot::new(judged.job, &config, judged.memory, judged.now_s);
    let axis = Axis::new(snapshot, columns);
    let mut busiest = vec![vec![f32::NAN; axis.columns]; snapshot.job.members.len()];
    let mut take = |member: usize, values: Vec<f32>| {
        busiest[member].iter_mut().zip(values).for_each(|(most, value)| *most = most.max(value));
    };
    let mut usual: Vec<Vec<f32>> = peers::groups(snapshot)
        .iter()
        .map(|group| own_times((&axis, judged), group, None, &mut take))
        .collect();
    let timed = !usual.is_empty();
    if !timed {
        let (subjects, _) = own_share::of_gpus(snapshot, &snapshot.buckets, step_s);
        let at =
            |bucket: i64| usize::try_from(bucket - snapshot.buckets.start).unwrap_or(usize::MAX);
        let own = |subject: &OwnShare| {
            axis.of_buckets(|b| subject.own.get(at(b)).copied().unwrap_or(f32::NAN))
        };
        subjects.iter().for_each(|subject| take(subject.member, own(subject)));
        usual = stats::spread_over(&subjects, GPU_SAMPLE).map(own).collect();
    }
    let usual: Vec<f32> =
        (0..axis.columns).map(|column| median(usual.iter().map(|values| values[column]))).collect();
    let stages = stages(snapshot);
    let last_stage = stages.values().max().copied().unwrap_or(0);
    let mut members: Vec<usize> = (0..snapshot.job.members.len()).collect();
    members.sort_by_key(|member| stages.get(member).copied().unwrap_or(usize::MAX));
    let cell = |(own, usual): (&f32, &f32)| {
        Some((own / usual - 1.0) * PERCENT).filter(|x| x.is_finite()).map(|x| x.round() as i16)
    };
    let row = |member: usize| HeatRow {
        host: snapshot.name(member).into(),
        role: match stages.get(&member) {
            Some(stage) => format!("stage {stage} of {last_stage}"),
            None => if last_stage == 0 { "all ranks" } else { "role not seen" }.into(),
        },
        cells: busiest[member].iter().zip(&usual).map(cell).collect(),
    };
    let measure =
        if timed { "time outside collectives" } else { "time not waiting, from GPU counters" };
    HeatMap {
        start_s: axis.start_s,
        end_s: axis.end_s,
        measure: measure.into(),
        rows: members.into_iter().map(row).collect(),
    }
}

/// Each of `hosts` beside its peers. A host that is not in the job has no comparisons.
pub fn compare(judged: &Snapshot, hosts: &[&str], columns: usize) -> Vec<Vec<Comparison>> {
    let config = keeping_silent_hosts(judged.config);
    let snapshot = &Snapshot::new(judged.job, &config, judged.memory, judged.now_s);
    let (axis, groups) = (Axis::new(snapshot, columns), peers::groups(snapshot));
    let stages = stages(snapshot);
    let work = |host: &MemberWindow| {
        let of_gpu = |gpu| mean(snapshot.buckets.clone().map(|at| own_share::work(gpu, at)));
        host.gpus.first().map_or(f32::NAN, of_gpu)
    };
    let works = LazyCell::new(|| Vec::from_iter(snapshot.job.members.iter().map(work)));
    let of_host = |host: &&str| {
        let member = snapshot.job.member(host)?;
        let others = hosts_like(snapshot, &stages, |member| works[member], member);
        Some(compare_one((&axis, judged), &groups, member, &others))
    };
    hosts.iter().map(|host| of_host(host).unwrap_or_default()).collect()
}

/// The other hosts of a host's stage or, where that is not known, with its tensor work. One that has
/// no equal is set beside all.
fn hosts_like<'a>(
    snapshot: &Snapshot<'a>,
    stages: &HashMap<usize, usize>,
    work: impl Fn(usize) -> f32,
    member: usize,
) -> Vec<&'a MemberWindow> {
    let is_like = |(other, _): &(usize, _)| match stages.get(&member) {
        Some(stage) => stages.get(other) == Some(stage),
        None => (work(*other) / work(member) - 1.0).abs() <= SAME_WORK,
    };
    let others = || snapshot.members().filter(|(other, _)| *other != member);
    let alike: Vec<_> = others().filter(is_like).map(|(_, host)| host).collect();
    if alike.is_empty() { others().map(|(_, host)| host).collect() } else { alike }
}

fn compare_one(
    (axis, snapshot): (&Axis, &Snapshot),
    groups: &[PeerGroup],
    member: usize,
    others: &[&MemberWindow],
) -> Vec<Comparison> {
    let mut comparisons = Vec::new();
    let mut add = |signal: &str, unit: &str, scale: f32, host: Vec<f32>, peers: Vec<f32>| {
        let shown = |values: Vec<f32>| {
            values.into_iter().map(|x| Some(x * scale).filter(|x| x.is_finite())).collect()
        };
        if host.iter().chain(&peers).any(|&x| x > 0.0) && host.iter().any(|x| x.is_finite()) {
            let (start_s, end_s) = (axis.start_s, axis.end_s);
            comparisons.push(Comparison {
                signal: signal.into(),
                unit: unit.into(),
                start_s,
                end_s,
                host: shown(host),
                peers: shown(peers),
            });
        }
    };

    // The host's rank that is furthest behind its own peers.
    let mut ranks: Vec<(Vec<f32>, Vec<f32>)> = Vec::new();
    for group in groups.iter().filter(|group| group.peers.iter().any(|peer| peer.member == member))
    {
        let mut own = Vec::new();
        let usual = own_times((axis, snapshot), group, Some(member), |_, values| own.push(values));
        ranks.extend(own.into_iter().map(|values| (values, usual.clone())));
    }
    let behind = |(own, usual): &(Vec<f32>, Vec<f32>)| {
        mean(own.iter().zip(usual).map(|(own, usual)| own - usual)).max(f32::MIN)
    };
    if let Some((own, usual)) = ranks.into_iter().max_by(|a, b| behind(a).total_cmp(&behind(b))) {
        add("Own time in a step", "s", 1.0, own, usual);
    }

    let host = &snapshot.job.members[member];
    let mut add_counter = |signal, unit, scale, value: &dyn Fn(&MemberWindow, i64) -> f32| {
        let peers = axis.of_buckets(|bucket| {
            median(stats::spread_over(others, HOST_SAMPLE).map(|other| value(other, bucket)))
        });
        add(signal, unit, scale, axis.of_buckets(|bucket| value(host, bucket)), peers);
    };
    let [highest, lowest]: [fn(f32, f32) -> f32; 2] = [f32::max, f32::min];
    for (signal, unit, scale, column, worst) in [
        ("Time computing", "%", PERCENT, gpu::COMPUTING, highest),
        ("GPU utilisation", "%", PERCENT, gpu::UTILIZATION, lowest),
        ("SM clock under load", "MHz", 1.0, gpu::CLOCK, lowest),
        ("GPU power", "W", 1.0, gpu::POWER, lowest),
        ("GPU temperature", "°C", 1.0, gpu::TEMPERATURE, highest),
        ("Thermal throttling", "%", PERCENT, gpu::THERMAL, highest),
        ("Power brake", "%", PERCENT, gpu::BRAKE, highest),
        ("ECC errors", "/s", 1.0, gpu::ECC_ERRORS, highest),
        ("NVLink errors", "/s", 1.0, gpu::NVLINK_ERRORS, highest),
    ] {
        let value = |host: &MemberWindow, bucket| {
            host.gpus.iter().map(|g| g.series.get(bucket, column)).fold(f32::NAN, worst)
        };
        add_counter(signal, unit, scale, &value);
    }
    for (signal, unit, scale, column) in [
        ("Busiest port", "Gbit/s", BITS_IN_BYTE / GIGA, port::TX),
        ("Link rate", "Gbit/s", 1.0 / GIGA, port::LINK_RATE),
        ("Link errors", "/s", 1.0, port::ERRORS),
        ("Congestion events", "/s", 1.0, port::CONGESTION),
    ] {
        add_counter(signal, unit, scale, &|host, bucket| {
            ports::worst_reading(host, bucket, column).unwrap_or(f32::NAN)
        });
    }
    for (signal, column) in [("CPU steal", cpu::STEAL), ("CPU pressure", cpu::PRESSURE)] {
        add_counter(signal, "%", PERCENT, &|host, bucket| host.cpu.get(bucket, column));
    }
    comparisons
}
