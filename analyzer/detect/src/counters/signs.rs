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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

    fn is_low_bad(self) -> bool {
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
    pub history: Vec<f32>,
    pub text: String,
    /// Throttling that has left the clock as it was cannot be what slows the GPU.
    pub is_mild: bool,
}

impl Sign {
    /// Whether it is evidence that the device works more slowly.
    pub fn shows_slow_work(&self) -> bool {
        self.kind.slows_work() && !self.is_mild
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

/// The signs of one kind among `devices`, which are each other's peers.
fn scan<D: Copy>(
    scene: &Scene,
    kind: Kind,
    devices: &[(usize, D)],
    value: impl Fn(D, i64) -> f32,
    name: impl Fn(D) -> (Option<u32>, String),
) -> Vec<Sign> {
    let recent = (scene.buckets.end - RECENT).max(scene.buckets.start)..scene.buckets.end;
    let level = |device: D| mean(recent.clone().map(|bucket| value(device, bucket)));
    let levels: Vec<f32> =
        stats::spread_over(devices, 127).map(|&(_, device)| level(device)).collect();
    let sense = if kind.is_low_bad() { -1.0 } else { 1.0 };
    let usual = sense * median(levels.iter().map(|level| sense * level));
    let spread = stats::MAD_TO_SD * median(levels.iter().map(|level| (level - usual).abs()));
    if usual.is_nan() {
        return Vec::new();
    }
    // A lone device that is throttled has no peer to excuse it.
    let usual = if devices.len() == 1 && matches!(kind, Kind::Thermal | Kind::PowerBrake) {
        0.0
    } else {
        usual
    };
    let sign = |&(member, device): &(usize, D)| {
        let mut seen = 0;
        for reading in
            recent.clone().rev().map(|bucket| value(device, bucket)).filter(|x| !x.is_nan()).take(2)
        {
            seen += kind.is_bad(reading, usual, spread).then_some(1)?;
        }
        let shown = |x: f32| {
            if x.is_nan() {
                x
            } else if kind.is_bad(x, usual, spread) {
                x.max(1e-9)
            } else {
                0.0
            }
        };
        let history: Vec<f32> =
            scene.buckets.clone().map(|bucket| shown(value(device, bucket))).collect();
        let value =
            median(history.iter().rev().take(RECENT as usize).copied().filter(|&x| x > 0.0));
        let (gpu, name) = name(device);
        (seen == 2).then(|| Sign {
            member,
            gpu,
            kind,
            value,
            usual,
            history,
            is_mild: false,
            text: kind.sentence(&name, value, usual),
        })
    };
    devices.iter().filter_map(sign).collect()
}

/// Every sign in the job, in order of member.
pub fn find(scene: &Scene) -> Vec<Sign> {
    use Kind::*;
    let mut signs = Vec::new();
    let mut models: BTreeMap<&str, Vec<(usize, &GpuWindow)>> = BTreeMap::new();
    scene.gpus().for_each(|(member, device)| {
        models.entry(&device.model).or_default().push((member, device))
    });
    for devices in models.values() {
        let name = |device: &GpuWindow| (Some(device.index), format!("GPU {}", device.index));
        for kind in
            [Thermal, PowerBrake, LowClock, EccStorm, PcieDowngrade, PcieReplays, NvlinkErrors]
        {
            let mut found =
                scan(scene, kind, devices, |device, bucket| gpu_value(kind, device, bucket), name);
            if kind == LowClock && !found.is_empty() {
                found.retain(|sign| !is_power_capped(scene, sign, devices));
            }
            if matches!(kind, Thermal | PowerBrake) && devices.len() > 1 && !found.is_empty() {
                let clock = |device: &GpuWindow| {
                    mean(
                        device
                            .series
                            .column(&(scene.buckets.end - RECENT..scene.buckets.end), gpu::CLOCK),
                    )
                };
                let peers = quantile(
                    stats::spread_over(devices, 127).map(|(_, device)| clock(device)),
                    0.6,
                );
                for sign in &mut found {
                    let own = sign.gpu.and_then(|index| scene.job.members[sign.member].gpu(index));
                    sign.is_mild =
                        own.is_some_and(|own| clock(own) > peers * (1.0 - scene.min_excess()));
                }
            }
            signs.append(&mut found);
        }
    }
    let hosts: Vec<_> = scene.members().collect();
    for (kind, column) in [(Steal, cpu::STEAL), (Pressure, cpu::PRESSURE)] {
        signs.extend(scan(
            scene,
            kind,
            &hosts,
            |host, bucket| host.cpu.get(bucket, column),
            |_| (None, "The host".into()),
        ));
    }
    for (kind, column) in [
        (LinkRate, port::LINK_RATE),
        (PortErrors, port::ERRORS),
        (Congestion, port::CONGESTION),
        (DeadSibling, port::TX),
    ] {
        let value = |host: &MemberWindow, bucket| {
            let worst = worst_port(host, bucket, column).map_or(f32::NAN, |(value, _)| value);
            if kind == DeadSibling { worst / traffic(host, bucket) } else { worst }
        };
        let name = |host: &MemberWindow| {
            let worst =
                scene.buckets.clone().rev().find_map(|bucket| worst_port(host, bucket, column));
            (None, format!("Port {}", worst.map_or("", |(_, port)| &port.name)))
        };
        signs.extend(scan(scene, kind, &hosts, value, name));
    }
    signs.sort_by_key(|sign| sign.member);
    signs
}

/// A GPU with more work than its peers gives up some clock to stay within its power limit.
fn is_power_capped(scene: &Scene, sign: &Sign, devices: &[(usize, &GpuWindow)]) -> bool {
    let recent = scene.buckets.end - RECENT..scene.buckets.end;
    let power_w = |device: &GpuWindow| mean(device.series.column(&recent, gpu::POWER));
    let own = sign
        .gpu
        .and_then(|index| scene.job.members[sign.member].gpu(index))
        .map_or(f32::NAN, power_w);
    let peers = quantile(stats::spread_over(devices, 127).map(|(_, device)| power_w(device)), 0.5);
    sign.value > 0.82 * sign.usual && (own.is_nan() || own >= 0.97 * peers)
}
