//! Physical signs: counters in which one device stands apart from the rest of its job's.

use crate::result::Cause;
use crate::scene::Scene;
use crate::stats::{self, mean, median, quantile};
use crate::window::MemberWindow;
use crate::window::devices::{GpuWindow, PortWindow, cpu, gpu, port};
use crate::wording::percent;
use std::collections::BTreeMap;

/// A sign counts while it shows in the last two buckets that have data, among this many.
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

    fn sentence(self, device: &str, value: f32, usual: f32) -> String {
        let shares = |what: &str| {
            format!(
                "{device} {what} {} of the time; its peers, {}.",
                percent(value),
                percent(usual)
            )
        };
        let rates =
            |what: &str| format!("{device} has {value:.0} {what} a second; its peers, {usual:.0}.");
        match self {
            Kind::Thermal => shares("is thermally throttled"),
            Kind::PowerBrake => shares("is under a power brake or hardware slowdown"),
            Kind::Steal => shares("has its processors stolen"),
            Kind::Pressure => shares("has tasks waiting for a processor"),
            Kind::LowClock => {
                format!("{device} runs at {value:.0} MHz under load; its peers, at {usual:.0} MHz.")
            }
            Kind::EccStorm => rates("ECC errors"),
            Kind::PcieReplays => rates("PCIe replays"),
            Kind::NvlinkErrors => rates("NVLink errors"),
            Kind::PortErrors => rates("link errors"),
            Kind::Congestion => rates("congestion events"),
            Kind::PcieDowngrade => {
                format!(
                    "{device} has a PCIe link of {:.0} GB/s; its peers, {:.0} GB/s.",
                    value / 1e9,
                    usual / 1e9
                )
            }
            Kind::LinkRate => {
                format!("{device} has a link of {} of its peers' rate.", percent(value / usual))
            }
            Kind::DeadSibling => {
                format!(
                    "{device} carries {} of its host's traffic; its peers, {}.",
                    percent(value),
                    percent(usual)
                )
            }
        }
    }
}

pub struct Sign {
    pub member: usize,
    pub gpu: Option<u32>,
    pub kind: Kind,
    pub value: f32,
    pub usual: f32,
    /// Its value in each of the scene's buckets: zero where it did not show, NaN where unknown.
    /// Mild congestion has none.
    pub history: Vec<f32>,
    pub text: String,
    /// Too faint to be what slows the job: throttling that has left the clock as it was, or
    /// congestion that only goes with another host's.
    pub is_mild: bool,
}

impl Sign {
    /// Whether it is evidence that the device works more slowly.
    pub fn shows_slow_work(&self) -> bool {
        self.kind.slows_work() && !self.is_mild
    }

    /// How bad it is, on a scale that holds within its kind.
    pub fn severity(&self) -> f32 {
        if self.kind.is_low_bad() { self.usual / self.value - 1.0 } else { self.value - self.usual }
    }

    /// For a sign that keeps coming back, how much of its present strength it has had since it first came.
    pub fn duty(&self) -> f32 {
        let strength = |&x: &f32| if self.kind.is_low_bad() && x > 0.0 { 1.0 } else { x };
        let since = |bucket: usize| mean(self.history[bucket..].iter().map(strength));
        let ends = self.history.windows(2).filter(|pair| pair[0] > 0.0 && pair[1] == 0.0);
        let first = self.history.iter().position(|&x| x > 0.0).filter(|_| ends.count() >= 2);
        first.map_or(1.0, |first| since(first) / since(self.onset()))
    }

    /// The first bucket, counted from the scene's first, of the run that it is in now.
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

    /// The device's [`Sign::history`], if the sign shows now.
    fn history(&self, scene: &Scene, value: impl Fn(i64) -> f32) -> Option<Vec<f32>> {
        let is_bad = |x: &f32| self.kind.is_bad(*x, self.usual, self.spread);
        let readings = scene.last(RECENT).rev().map(&value).filter(|x| !x.is_nan());
        let shown = |x: f32| match x {
            _ if x.is_nan() => x,
            _ if is_bad(&x) => x.max(1e-9),
            _ => 0.0,
        };
        (readings.take(2).take_while(is_bad).count() == 2)
            .then(|| scene.buckets.clone().map(&value).map(shown).collect())
    }
}

/// The signs among `devices`, which are each other's peers. Each is read once for all `kinds`.
fn scan<D: Copy>(
    scene: &Scene,
    kinds: &[Kind],
    devices: &[(usize, D)],
    value: impl Fn(Kind, D, i64) -> f32,
    name: impl Fn(Kind, D) -> (Option<u32>, String),
) -> Vec<Sign> {
    let norm = |&kind: &Kind| {
        let level = |&(_, device): &(usize, D)| {
            mean(scene.last(RECENT).map(|bucket| value(kind, device, bucket)))
        };
        Norm::of(kind, &stats::spread_over(devices, 127).map(level).collect::<Vec<_>>())
    };
    let norms: Vec<Norm> = kinds.iter().filter_map(norm).collect();
    let mut signs = Vec::new();
    for &(member, device) in devices {
        for norm @ &Norm { kind, usual, .. } in &norms {
            if let Some(history) = norm.history(scene, |bucket| value(kind, device, bucket)) {
                let latest = history.iter().rev().take(RECENT as usize);
                let value = median(latest.copied().filter(|&x| x > 0.0));
                let (gpu, name) = name(kind, device);
                let text = kind.sentence(&name, value, usual);
                signs.push(Sign { member, gpu, kind, value, usual, history, text, is_mild: false });
            }
        }
    }
    signs
}

/// The signs among GPUs of one model.
fn of_gpus(scene: &Scene, devices: &[(usize, &GpuWindow)]) -> Vec<Sign> {
    use Kind::*;
    let kinds = [Thermal, PowerBrake, LowClock, EccStorm, PcieDowngrade, PcieReplays, NvlinkErrors];
    let name = |_, device: &GpuWindow| (Some(device.index), format!("GPU {}", device.index));
    let mut signs = scan(scene, &kinds, devices, gpu_value, name);
    if signs.is_empty() {
        return signs;
    }
    let level =
        |device: &GpuWindow, column| mean(device.series.column(&scene.last(RECENT), column));
    let peers = |column, share| {
        quantile(stats::spread_over(devices, 127).map(|(_, device)| level(device, column)), share)
    };
    let (clock, power_w) = (peers(gpu::CLOCK, 0.6), peers(gpu::POWER, 0.5));
    signs.retain_mut(|sign| {
        let device = sign.gpu.and_then(|index| scene.job.members[sign.member].gpu(index));
        let own = |column| device.map_or(f32::NAN, |device| level(device, column));
        sign.is_mild = matches!(sign.kind, Thermal | PowerBrake)
            && devices.len() > 1
            && own(gpu::CLOCK) > clock * (1.0 - scene.min_excess());
        // A GPU with more work than its peers gives up some clock to stay within its power limit.
        sign.kind != LowClock || sign.value <= 0.82 * sign.usual || own(gpu::POWER) < 0.97 * power_w
    });
    signs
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
/// `signs` are in order of member.
fn fainter_congestion(scene: &Scene, signs: &[Sign]) -> Vec<Sign> {
    let kind = Kind::Congestion;
    let congested: Vec<&Sign> = signs.iter().filter(|sign| sign.kind == kind).collect();
    let Some(&&Sign { usual, .. }) = congested.first() else { return Vec::new() };
    let least = usual + 0.35 * median(congested.iter().map(|sign| sign.severity()));
    let fainter = |(member, host): (usize, &MemberWindow)| {
        let value = mean(scene.last(RECENT).map(|bucket| host_value(kind, host, bucket)));
        let is_new = congested.binary_search_by_key(&member, |sign| sign.member).is_err();
        (is_new && value >= least).then(|| {
            let text = kind.sentence("The host", value, usual);
            Sign { member, gpu: None, kind, value, usual, history: Vec::new(), text, is_mild: true }
        })
    };
    scene.members().filter_map(fainter).collect()
}

/// Every sign in the job, in order of member.
pub fn find(scene: &Scene) -> Vec<Sign> {
    use Kind::*;
    let name = |kind: Kind, host: &MemberWindow| {
        if kind.cause() == Cause::Cpu {
            return (None, "The host".into());
        }
        let worst = |bucket| worst_port(host, bucket, port_column(kind));
        let worst = scene.buckets.clone().rev().find_map(worst);
        (None, format!("Port {}", worst.map_or("", |(_, port)| &port.name)))
    };
    let kinds = [Steal, Pressure, LinkRate, PortErrors, Congestion, DeadSibling];
    let mut signs = scan(scene, &kinds, &scene.members().collect::<Vec<_>>(), host_value, name);
    signs.extend(fainter_congestion(scene, &signs));
    let mut models: BTreeMap<&str, Vec<(usize, &GpuWindow)>> = BTreeMap::new();
    for (member, device) in scene.gpus() {
        models.entry(&device.model).or_default().push((member, device));
    }
    signs.extend(models.values().flat_map(|devices| of_gpus(scene, devices)));
    signs.sort_by_key(|sign| (sign.member, sign.kind));
    signs
}
