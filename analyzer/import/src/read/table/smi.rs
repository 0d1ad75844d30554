//! Logs of `nvidia-smi --query-gpu`.

use super::cells::Row;
use super::layout::{SMI_CLOCK, SMI_POWER};
use super::records::Record;
use super::times::local_time_s;
use super::{File, Layout, Owners};
use crate::recording::{GpuName, GpuRow};
use laggard_telemetry::sample::{GpuSample, throttle};

pub const SMI_COMMAND: &str = "nvidia-smi --query-gpu=timestamp,index,uuid,name,utilization.gpu,\
    power.draw.instant,clocks.sm,temperature.gpu,clocks_throttle_reasons.active --format=csv \
    -lms 100 > $(hostname).csv";

const REASONS: [(&str, u64); 5] = [
    ("clocks_event_reasons.sw_power_cap", throttle::SOFTWARE_POWER_CAP),
    ("clocks_event_reasons.hw_slowdown", throttle::HARDWARE_SLOWDOWN),
    ("clocks_event_reasons.sw_thermal_slowdown", throttle::SOFTWARE_THERMAL),
    ("clocks_event_reasons.hw_thermal_slowdown", throttle::HARDWARE_THERMAL),
    ("clocks_event_reasons.hw_power_brake_slowdown", throttle::POWER_BRAKE),
];
/// Rows this close together are of different GPUs.
const SAME_ROUND_S: f64 = 0.015;

pub fn reader(layout: &Layout) -> impl FnMut(&Row, &mut File) -> Result<(), String> + use<> {
    let (host, job) = (layout.host(), layout.job());
    let label = layout.any(&["index", "pci.bus_id", "gpu_bus_id", "uuid", "gpu_uuid", "serial"]);
    let (uuid, model) = (layout.any(&["uuid", "gpu_uuid"]), layout.any(&["name", "gpu_name"]));
    let powers: Vec<_> = SMI_POWER.iter().map(|name| layout.column(name)).collect();
    let clock = layout.any(SMI_CLOCK);
    let [time, utilization, temperature, mask] =
        ["timestamp", "utilization.gpu", "temperature.gpu", "clocks_event_reasons.active"]
            .map(|name| layout.column(name));
    let [generation, width] =
        ["pcie.link.gen.current", "pcie.link.width.current"].map(|name| layout.column(name));
    let flags = REASONS.map(|(name, bit)| (layout.column(name), bit));
    let mut gpus = Owners::new([host, label, uuid, model].into_iter().chain(job));
    let mut last_s = f64::NAN;
    move |row, file| {
        let time_s = local_time_s(row.bytes(time))
            .ok_or_else(|| row.wrong(time, "written year first, as 2026/07/03 22:10:46.109"))?;
        let gap_s = time_s - std::mem::replace(&mut last_s, time_s);
        if !label.is_present() && gap_s.abs() < SAME_ROUND_S {
            return Err("the log holds several GPUs and no `index`; add it to --query-gpu".into());
        }
        let reading = |column| Ok::<_, String>(row.measure(column)?.map(|number| number as f32));
        let flag = |&(column, bit)| {
            let is = |word: &str| row.bytes(column).eq_ignore_ascii_case(word.as_bytes());
            is("Active").then_some(bit).or(is("Not Active").then_some(0))
        };
        let flagged = || flags.iter().filter_map(flag).reduce(|mask, bit| mask | bit);
        let sample = GpuSample {
            time_s,
            power_w: powers.iter().find_map(|&it| row.large_measure(it).transpose()).transpose()?,
            sm_clock_mhz: row.large_measure(clock)?,
            utilization: reading(utilization)?.map(|percent| percent / 100.0),
            throttle_reasons: row.count(mask)?.or_else(flagged),
            ..GpuSample::default()
        };
        let pcie = [row.count(generation)?, row.count(width)?];
        let readings = GpuRow { sample, temperature_c: reading(temperature)?, pcie };
        let gpu = gpus.get(row, || {
            let label = row.text(label)?.unwrap_or("0".into());
            let (uuid, model) = (row.detail(uuid), row.detail(model));
            let name = GpuName { label: &label, uuid, model, local_time: true };
            let host = row.text(host)?;
            file.builder.gpu(host.as_deref().unwrap_or(&file.origin.host), name, row.job(job)?)
        })?;
        file.builder.gpu_sample(gpu, readings)
    }
}

/// Whether a row is one of the sentences that nvidia-smi prints among its rows when a GPU fails.
pub fn is_message(record: Record) -> bool {
    let text = record.cell(0);
    text.first().is_some_and(u8::is_ascii_alphabetic) && text.contains(&b' ') && record.width() <= 2
}
