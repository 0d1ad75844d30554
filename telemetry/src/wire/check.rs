//! What a decoded batch must keep to. An error says what it has that it may not.

use super::{
    MAX_GPUS, MAX_LABELS, MAX_NAME_BYTES, MAX_PORTS, MAX_PROCESSES, MAX_STACK_BYTES, MAX_STREAMS,
};
use crate::report::{Batch, Places, Report};

pub(super) fn require(holds: bool, fault: &'static str) -> Result<(), &'static str> {
    if holds { Ok(()) } else { Err(fault) }
}

fn check_names<'a>(names: impl IntoIterator<Item = &'a String>) -> Result<(), &'static str> {
    require(names.into_iter().all(|name| name.len() <= MAX_NAME_BYTES), "a name of over 255 bytes")
}

fn check_numbers(numbers: impl IntoIterator<Item = Option<f32>>) -> Result<(), &'static str> {
    let sound = numbers.into_iter().flatten().all(|x| x.is_finite() && x >= 0.0);
    require(sound, "a number that is negative or not finite")
}

pub(super) fn check_head(batch: &Batch) -> Result<(), &'static str> {
    let host = &batch.host;
    require(!host.name.is_empty(), "no host name")?;
    require(host.topology.len() <= MAX_LABELS, "too many topology labels")?;
    check_names([&host.name, &host.cluster, &host.instance_id, &host.project, &host.zone])?;
    check_names([&host.physical_host, &host.metrics_address])?;
    check_names(host.topology.keys().chain(host.topology.values()))?;
    require(batch.sent_s.is_finite(), "a time that is not finite")
}

pub(super) fn check_report(report: &Report) -> Result<(), &'static str> {
    require((report.end_s - report.start_s).is_finite(), "a time that is not finite")?;
    require(report.start_s <= report.end_s, "a report that ends before it starts")?;
    let ranks = || report.jobs.iter().flat_map(|job| &job.ranks);
    require(
        report.jobs.len() <= MAX_PROCESSES && ranks().count() <= MAX_PROCESSES,
        "too many processes",
    )?;
    require(report.gpus.len() <= MAX_GPUS, "too many GPUs")?;
    require(report.ports.len() <= MAX_PORTS, "too many ports")?;
    check_numbers([report.cpu_steal, report.cpu_pressure])?;
    for job in &report.jobs {
        check_names([&job.id])?;
        require(job.gpus.len() <= MAX_GPUS, "too many GPUs")?;
    }
    for wave in report.jobs.iter().flat_map(|job| &job.gpu_wave).chain(&report.port_wave) {
        require(wave.start_s.is_finite(), "a time that is not finite")?;
        require(
            wave.intervals_ms.len() == wave.levels.len(),
            "a wave with lists of unequal length",
        )?;
        check_numbers([Some(wave.full_scale)])?;
    }
    for gpu in &report.gpus {
        check_names([&gpu.uuid, &gpu.model])?;
        check_numbers([
            gpu.utilization,
            gpu.sm_active,
            gpu.tensor_active,
            gpu.power_w,
            gpu.computing,
        ])?;
        check_numbers([
            gpu.loaded_clock_mhz,
            gpu.thermal_throttle,
            gpu.power_brake,
            gpu.temperature_c,
        ])?;
        check_numbers([
            gpu.pcie_replays_per_s,
            gpu.nvlink_errors_per_s,
            gpu.ecc_errors_per_s,
            gpu.longest_idle_s,
        ])?;
    }
    for port in &report.ports {
        check_names([&port.name])?;
        check_numbers([port.tx_bytes_per_s, port.rx_bytes_per_s, port.link_rate_bps])?;
        check_numbers([port.errors_per_s, port.congestion_per_s, port.transmit_wait_per_s])?;
    }
    for rank in ranks() {
        let lists = [
            rank.tracks.len(),
            rank.neighbours.len(),
            rank.all_to_all_groups.len(),
            rank.reached.len(),
            rank.durations.len(),
            rank.transfers.len(),
        ];
        require(lists.iter().all(|&n| n <= MAX_STREAMS), "too many streams")?;
        check_names([&rank.stuck_in_group])?;
        if let Some(hook) = &rank.hook {
            check_numbers(
                [hook.steps, hook.loader_s, hook.collection_s, hook.checkpoint_s].map(Some),
            )?;
            require(hook.stack.len() <= MAX_STACK_BYTES, "a stack of over 2048 bytes")?;
        }
        for transfer in &rank.transfers {
            check_numbers(
                [transfer.call_bytes, transfer.bytes_per_s, transfer.step_bytes].map(Some),
            )?;
        }
        check_numbers(
            rank.tracks.iter().map(|track| Some(track.age_s)).chain([Some(rank.quiet_s)]),
        )?;
        for track in &rank.tracks {
            let lists = [
                track.own_us.len(),
                track.collective_us.len(),
                track.exchange_us.len(),
                track.calls.len(),
            ];
            require(lists == [track.spans.len(); 4], "a track with lists of unequal length")?;
            require(
                track.places.len() == Places::BYTES * track.place_rows.len()
                    && track.place_rows.iter().all(|&row| (row as usize) < track.spans.len()),
                "places that belong to no row",
            )?;
        }
        let paired =
            rank.durations.iter().all(|stream| stream.seqs.len() == stream.durations_us.len());
        require(paired, "durations with lists of unequal length")?;
    }
    Ok(())
}
