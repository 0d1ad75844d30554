//! The NIC and GPU tables.

use super::cells::Row;
use super::{File, Layout, Owners};
use crate::recording::{GpuName, GpuRow};
use laggard_telemetry::sample::{GpuSample, PortSample};

pub fn nic_reader(layout: &Layout) -> impl FnMut(&Row, &mut File) -> Result<(), String> + use<> {
    let job = layout.job();
    let [host, nic, time_s] = ["host", "nic", "time_s"].map(|name| layout.column(name));
    let [tx, rx, link_rate, errors, congestion] =
        ["tx_bytes", "rx_bytes", "link_rate_bps", "errors", "congestion_events"]
            .map(|name| layout.column(name));
    let mut ports = Owners::new([host, nic].into_iter().chain(job));
    move |row, file| {
        let sample = PortSample {
            time_s: row.required(time_s, Row::number)?,
            tx_bytes: row.count(tx)?,
            rx_bytes: row.count(rx)?,
            link_rate_bps: row.up_to(link_rate, f64::MAX)?,
            errors: row.count(errors)?,
            congestion_events: row.count(congestion)?,
        };
        let port = ports.get(row, || {
            let (host, nic) = (row.required(host, Row::text)?, row.required(nic, Row::text)?);
            file.builder.port(&host, &nic, row.job(job)?)
        })?;
        file.builder.port_sample(port, sample)
    }
}

pub fn gpu_reader(layout: &Layout) -> impl FnMut(&Row, &mut File) -> Result<(), String> + use<> {
    let job = layout.job();
    let owner @ [host, gpu, uuid, model] =
        ["host", "gpu", "uuid", "model"].map(|name| layout.column(name));
    let [time_s, power, clock, temperature, reasons] =
        ["time_s", "power_w", "sm_clock_mhz", "temperature_c", "throttle_reasons"]
            .map(|name| layout.column(name));
    let [utilization, sm_active, tensor_active] =
        ["utilization", "sm_active", "tensor_active"].map(|name| layout.column(name));
    let mut gpus = Owners::new(owner.into_iter().chain(job));
    move |row, file| {
        let reading = |column| Ok::<_, String>(row.measure(column)?.map(|number| number as f32));
        // A column of percentages must not pass as shares. Drivers' sentinels are far larger.
        let share = |column| match reading(column)? {
            Some(percent) if row.bytes(column).ends_with(b"%") => Ok(Some(percent / 100.0)),
            Some(1.5..=100.0) => {
                Err(row.wrong(column, "from 0 to 1, so divide percentages by 100"))
            }
            share => Ok(share),
        };
        let sample = GpuSample {
            time_s: row.required(time_s, Row::number)?,
            power_w: row.large_measure(power)?,
            sm_clock_mhz: row.large_measure(clock)?,
            utilization: share(utilization)?,
            sm_active: share(sm_active)?,
            tensor_active: share(tensor_active)?,
            throttle_reasons: row.count(reasons)?,
        };
        let readings = GpuRow { sample, temperature_c: reading(temperature)?, pcie: [None; 2] };
        let gpu = gpus.get(row, || {
            let name = GpuName {
                label: &row.required(gpu, Row::text)?,
                uuid: row.detail(uuid),
                model: row.detail(model),
                local_time: false,
            };
            file.builder.gpu(&row.required(host, Row::text)?, name, row.job(job)?)
        })?;
        file.builder.gpu_sample(gpu, readings)
    }
}
