//! Physical symptoms: counters in which one device stands apart from the rest of its job's.

use crate::model::Snapshot;
use crate::result::Cause;
use crate::stats::{self, mean, median, quantile};
use crate::window::MemberWindow;
use crate::window::devices::{GpuWindow, PortWindow, cpu, gpu, port};
use std::collections::BTreeMap;

/// A symptom counts while it shows in the last two buckets that have data, among this many.
const RECENT: i64 = 3;
/// A port with less than this share of its host's busiest is for management, or unused.
const IN_USE: f32 = 0.1;

/// In the order in which they are given as evidence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Thermal,
    PowerBrake,
    LowClock,
    EccStorm,
    Steal,
    Pressure,
    PcieDowngrade,
    PcieReplays,
    NvlinkErrors,
    LinkRate,
    PortErrors,
    Congestion,
    DeadSibling,
}

impl Kind {
    pub fn cause(self) -> Cause {
        match self {
            Kind::Steal | Kind::Pressure => Cause::Cpu,
            Kind::LinkRate | Kind::PortErrors | Kind::Congestion | Kind::DeadSibling => {
                Cause::Network
            }
            _ => Cause::Gpu,
        }
    }

    /// Whether it slows a rank's own work rather than its transfers.
    pub fn slows_work(self) -> bool {
        matches!(
            self,
            Kind::Thermal
                | Kind::PowerBrake
                | Kind::LowClock
                | Kind::EccStorm
                | Kind::Steal
                | Kind::Pressure
        )
    }

    pub fn is_low_bad(self) -> bool {
        matches!(self, Kind::LowClock | Kind::PcieDowngrade | Kind::LinkRate)
    }

    /// Whether `value` is out of line where peers have `usual`, give or take `spread`.
    fn is_bad(self, value: f32, usual: f32, spread: f32) -> bool {
        match self {
            Kind::Thermal | Kind::PowerBrake => value >= 0.1 && value >= 4.0 * usual,
            Kind::LowClock => value <= (0.92 * usual).min(usual - 6.0 * spread),
            Kind::PcieDowngrade | Kind::LinkRate => value <= 0.9 * usual,
            Kind::EccStorm | Kind::Congestion => value >= 100.0 + 10.0 * usual,
            Kind::PcieReplays | Kind::NvlinkErrors | Kind::PortErrors => {
                value >= 1.0 + 10.0 * usual
            }
            Kind::Steal => value >= 0.03 + 3.0 * usual,
            Kind::Pressure => value >= 0.1 + 2.0 * usual,
            Kind::DeadSibling => value >= 1.6 * usual,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Symptom {
    pub member: usize,
    pub gpu: Option<u32>,
    pub kind: Kind,
    pub value: f32,
    pub usual: f32,
    /// Its value in each of the snapshot's buckets: zero where it did not show, NaN where unknown.
    /// Mild congestion has none.
    pub history: Vec<f32>,
    /// The port that shows it, if it is one port's.
    pub port: Option<String>,
    /// Too faint to be what slows the job: throttling that has left the clock as it was, or
    /// congestion that only goes with another host's.
    pub is_mild: bool,
}

impl Symptom {
    /// Whether it is evidence that the device works more slowly.
    pub fn shows_slow_work(&self) -> bool {
        self.kind.slows_work() && !self.is_mild
    }

    /// Whether it is in one of `gpus` or in their whole host. No `gpus` stands for all of the host's.
    pub fn touches(&self, gpus: &[u32]) -> bool {
        self.gpu.is_none_or(|gpu| gpus.is_empty() || gpus.contains(&gpu))
    }

    /// How bad it is, on a scale that holds within its kind.
    pub fn severity(&self) -> f32 {
        if self.kind.is_low_bad() { self.usual / self.value - 1.0 } else { self.value - self.usual }
    }

    /// For a symptom that keeps coming back, how much of its present strength it has had since it first came.
    pub fn duty(&self) -> f32 {
        let strength = |&x: &f32| if self.kind.is_low_bad() && x > 0.0 { 1.0 } else { x };
        let since = |bucket: usize| mean(self.history[bucket..].iter().map(strength));
        let ends = self.history.windows(2).filter(|pair| pair[0] > 0.0 && pair[1] == 0.0);
        let first = self.history.iter().position(|&x| x > 0.0).filter(|_| ends.count() >= 2);
        first.map_or(1.0, |first| since(first) / since(self.onset()))
    }

    /// The first bucket, counted from the snapshot's first, of the run that it is in now.
    pub fn onset(&self) -> usize {
        self.history.iter().rposition(|&value| value == 0.0).map_or(0, |clear| clear + 1)
    }
}

/// The ports that carry a host's training traffic in one bucket.
pub fn ports_in_use(host: &MemberWindow, bucket: i64) -> impl Iterator<Item = &PortWindow> {
    let busiest = busiest_port(host, bucket);
    host.ports
        .iter()
        .filter(move |p| busiest > 0.0 && p.series.get(bucket, port::TX) >= IN_USE * busiest)
}

/// The bytes a second that a host's busiest port sends.
pub fn busiest_port(host: &MemberWindow, bucket: i64) -> f32 {
    host.ports.iter().map(|p| p.series.get(bucket, port::TX)).fold(f32::NAN, f32::max)
}

/// The bytes a second that a host sends.
pub fn traffic(host: &MemberWindow, bucket: i64) -> f32 {
    ports_in_use(host, bucket)
        .map(|p| p.series.get(bucket, port::TX))
        .reduce(|a, b| a + b)
        .unwrap_or(f32::NAN)
}

/// One counter of a host's worst port in use, with that port.
pub fn worst_port(host: &MemberWindow, bucket: i64, column: usize) -> Option<(f32, &PortWindow)> {
    let sense = if column == port::LINK_RATE { -1.0 } else { 1.0 };
    let values = ports_in_use(host, bucket)
        .map(|p| (p.series.get(bucket, column), p))
        .filter(|(x, _)| !x.is_nan());
    values.max_by(|a, b| (sense * a.0).total_cmp(&(sense * b.0)))
}

fn gpu_value(kind: Kind, device: &GpuWindow, bucket: i64) -> f32 {
    let get = |column| device.series.get(bucket, column);
    // An idle GPU lowers its clocks and its link of its own accord.
    if get(gpu::UTILIZATION) < 0.5 {
        return f32::NAN;
    }
    match kind {
        Kind::Thermal => get(gpu::THERMAL),
        Kind::PowerBrake => get(gpu::BRAKE),
        Kind::LowClock => get(gpu::CLOCK),
        Kind::EccStorm => get(gpu::ECC_ERRORS),
        Kind::PcieReplays => get(gpu::PCIE_REPLAYS),
        Kind::NvlinkErrors => get(gpu::NVLINK_ERRORS),
        // A lane carries 0.985 GB/s in the third generation, and twice as much in each later one.
        _ => get(gpu::PCIE_WIDTH) * 0.985e9 * (get(gpu::PCIE_GENERATION) - 3.0).exp2(),
    }
}

/// What is usual in one kind of counter, among devices that are each other's peers.
struct Norm {
    kind: Kind,
    usual: f32,
    spread: f32,
}

impl Norm {
    /// `None` if no device has the counter.
    fn of(kind: Kind, levels: &[f32]) -> Option<Norm> {
        let sense = if kind.is_low_bad() { -1.0 } else { 1.0 };
        let usual = sense * median(levels.iter().map(|level| sense * level));
        let spread = stats::MAD_TO_SD * median(levels.iter().map(|level| (level - usual).abs()));
        // A lone device that is throttled has no peer to excuse it.
        let alone = levels.len() == 1 && matches!(kind, Kind::Thermal | Kind::PowerBrake);
        (!usual.is_nan()).then_some(Norm { kind, usual: if alone { 0.0 } else { usual }, spread })
    }

    /// The device's [`Symptom::history`], if the symptom shows now.
    fn history(&self, snapshot: &Snapshot, value: impl Fn(i64) -> f32) -> Option<Vec<f32>> {
        let is_bad = |x: &f32| self.kind.is_bad(*x, self.usual, self.spread);
        let readings = snapshot.last(RECENT).rev().map(&value).filter(|x| !x.is_nan());
        let shown = |x: f32| match x {
            _ if x.is_nan() => x,
            _ if is_bad(&x) => x.max(1e-9),
            _ => 0.0,
        };
        (readings.take(2).take_while(is_bad).count() == 2)
            .then(|| snapshot.buckets.clone().map(&value).map(shown).collect())
    }
}

/// The symptoms among `devices`, which are each other's peers. Each is read once for all `kinds`.
fn scan<D: Copy>(
    snapshot: &Snapshot,
    kinds: &[Kind],
    devices: &[(usize, D)],
    value: impl Fn(Kind, D, i64) -> f32,
    name: impl Fn(Kind, D) -> (Option<u32>, Option<String>),
) -> Vec<Symptom> {
    let norm = |&kind: &Kind| {
        let level = |&(_, device): &(usize, D)| {
            mean(snapshot.last(RECENT).map(|bucket| value(kind, device, bucket)))
        };
        Norm::of(kind, &stats::spread_over(devices, 127).map(level).collect::<Vec<_>>())
    };
    let norms: Vec<Norm> = kinds.iter().filter_map(norm).collect();
    let mut symptoms = Vec::new();
    for &(member, device) in devices {
        for norm @ &Norm { kind, usual, .. } in &norms {
            if let Some(history) = norm.history(snapshot, |bucket| value(kind, device, bucket)) {
                let latest = history.iter().rev().take(RECENT as usize);
                let value = median(latest.copied().filter(|&x| x > 0.0));
                let (gpu, port) = name(kind, device);
                symptoms.push(Symptom {
                    member,
                    gpu,
                    kind,
                    value,
                    usual,
                    history,
                    port,
                    is_mild: false,
                });
            }
        }
    }
    symptoms
}

/// The symptoms among GPUs of one model.
fn of_gpus(snapshot: &Snapshot, devices: &[(usize, &GpuWindow)]) -> Vec<Symptom> {
    use Kind::*;
    let kinds = [Thermal, PowerBrake, LowClock, EccStorm, PcieDowngrade, PcieReplays, NvlinkErrors];
    let name = |_, device: &GpuWindow| (Some(device.index), None);
    let mut symptoms = scan(snapshot, &kinds, devices, gpu_value, name);
    if symptoms.is_empty() {
        return symptoms;
    }
    let level =
        |device: &GpuWindow, column| mean(device.series.column(&snapshot.last(RECENT), column));
    let peers = |column, share| {
        quantile(stats::spread_over(devices, 127).map(|(_, device)| level(device, column)), share)
    };
    let (clock, power_w) = (peers(gpu::CLOCK, 0.6), peers(gpu::POWER, 0.5));
    symptoms.retain_mut(|symptom| {
        let device = symptom.gpu.and_then(|index| snapshot.job.members[symptom.member].gpu(index));
        let own = |column| device.map_or(f32::NAN, |device| level(device, column));
        symptom.is_mild = matches!(symptom.kind, Thermal | PowerBrake)
            && devices.len() > 1
            && own(gpu::CLOCK) > clock * (1.0 - snapshot.min_excess());
        // A GPU with more work than its peers gives up some clock to stay within its power limit.
        symptom.kind != LowClock
            || symptom.value <= 0.82 * symptom.usual
            || own(gpu::POWER) < 0.97 * power_w
    });
    symptoms
}

fn port_column(kind: Kind) -> usize {
    match kind {
        Kind::LinkRate => port::LINK_RATE,
        Kind::PortErrors => port::ERRORS,
        Kind::Congestion => port::CONGESTION,
        _ => port::TX,
    }
}

fn host_value(kind: Kind, host: &MemberWindow, bucket: i64) -> f32 {
    let worst = || worst_port(host, bucket, port_column(kind)).map_or(f32::NAN, |(value, _)| value);
    match kind {
        Kind::Steal => host.cpu.get(bucket, cpu::STEAL),
        Kind::Pressure => host.cpu.get(bucket, cpu::PRESSURE),
        Kind::DeadSibling => worst() / traffic(host, bucket),
        _ => worst(),
    }
}

/// A busy switch congests all of its hosts, though only some of them may pass the threshold.
/// `symptoms` are in order of member.
fn fainter_congestion(snapshot: &Snapshot, symptoms: &[Symptom]) -> Vec<Symptom> {
    let kind = Kind::Congestion;
    let congested: Vec<&Symptom> = symptoms.iter().filter(|symptom| symptom.kind == kind).collect();
    let Some(&&Symptom { usual, .. }) = congested.first() else { return Vec::new() };
    let least = usual + 0.35 * median(congested.iter().map(|symptom| symptom.severity()));
    let fainter = |(member, host): (usize, &MemberWindow)| {
        let value = mean(snapshot.last(RECENT).map(|bucket| host_value(kind, host, bucket)));
        let is_new = congested.binary_search_by_key(&member, |symptom| symptom.member).is_err();
        (is_new && value >= least).then(|| Symptom {
            member,
            gpu: None,
            kind,
            value,
            usual,
            history: Vec::new(),
            port: None,
            is_mild: true,
        })
    };
    snapshot.members().filter_map(fainter).collect()
}

/// Every symptom in the job, in order of member.
pub fn find(snapshot: &Snapshot) -> Vec<Symptom> {
    use Kind::*;
    let name = |kind: Kind, host: &MemberWindow| {
        if kind.cause() == Cause::Cpu {
            return (None, None);
        }
        let worst = |bucket| worst_port(host, bucket, port_column(kind));
        let worst = snapshot.buckets.clone().rev().find_map(worst);
        (None, worst.map(|(_, port)| port.name.to_string()))
    };
    let kinds = [Steal, Pressure, LinkRate, PortErrors, Congestion, DeadSibling];
    let mut symptoms =
        scan(snapshot, &kinds, &snapshot.members().collect::<Vec<_>>(), host_value, name);
    symptoms.extend(fainter_congestion(snapshot, &symptoms));
    let mut models: BTreeMap<&str, Vec<(usize, &GpuWindow)>> = BTreeMap::new();
    for (member, device) in snapshot.gpus() {
        models.entry(&device.model).or_default().push((member, device));
    }
    symptoms.extend(models.values().flat_map(|devices| of_gpus(snapshot, devices)));
    symptoms.sort_by_key(|symptom| (symptom.member, symptom.kind));
    symptoms
}

/// The symptoms of one host, out of all that [`find`] gave.
pub fn of_host(symptoms: &[Symptom], member: usize) -> &[Symptom] {
    let first = symptoms.partition_point(|symptom| symptom.member < member);
    &symptoms[first..symptoms.partition_point(|symptom| symptom.member <= member)]
}

/// Whether a symptom shows that one of `gpus` computes slowly. No `gpus` stands for all of the host's.
pub fn backs_slow_compute(symptoms: &[Symptom], member: usize, gpus: &[u32]) -> bool {
    of_host(symptoms, member)
        .iter()
        .any(|symptom| symptom.shows_slow_work() && symptom.touches(gpus))
}
