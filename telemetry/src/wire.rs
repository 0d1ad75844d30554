//! A [`Batch`] as the body of `POST /api/v1/reports`: protobuf inside one zstd frame.

use crate::report::{Batch, Places, Report};
use prost::Message;
use prost::encoding::{DecodeContext, WireType, check_wire_type, decode_key, skip_field};
use std::cell::RefCell;

/// The route that takes batches.
pub const PATH: &str = "/api/v1/reports";
/// The route at which an agent trades a join token for one of its own.
pub const JOIN_PATH: &str = "/api/v1/join";
/// The media type of a batch.
pub const CONTENT_TYPE: &str = "application/x-laggard-batch";
/// The largest body.
pub const MAX_BODY_BYTES: usize = 1 << 20;
/// The most that a body may unpack to.
pub const MAX_UNPACKED_BYTES: usize = 1 << 20;
/// The most reports in a batch.
pub const MAX_REPORTS: usize = 64;
/// The longest name of a host, job, port or label, in bytes.
pub const MAX_NAME_BYTES: usize = 255;
/// The most topology labels on a host.
pub const MAX_LABELS: usize = 8;
/// The most processes on a host, and so the most jobs.
pub const MAX_PROCESSES: usize = 256;
/// The most GPUs on a host.
pub const MAX_GPUS: usize = 128;
/// The most network ports on a host.
pub const MAX_PORTS: usize = 64;
/// The most streams of calls, by group, kind and peer, that are followed for one process.
pub const MAX_STREAMS: usize = 128;
/// The longest Python stack, in bytes.
pub const MAX_STACK_BYTES: usize = 2048;
/// The most reports, jobs, processes, streams, GPUs and ports in a batch, all together.
const MAX_PARTS: usize = 1 << 16;

/// Why a body was refused.
#[derive(Debug, thiserror::Error)]
pub enum WireError {
    #[error(
        "the batch is not zstd, is cut short or unpacks to over {MAX_UNPACKED_BYTES} bytes: {0}"
    )]
    Compression(#[from] std::io::Error),
    #[error("the batch is not valid protobuf: {0}")]
    Protobuf(#[from] prost::DecodeError),
    #[error("the batch has {0}")]
    Invalid(&'static str),
}

/// Packs a batch.
pub fn encode(batch: &Batch) -> Result<Vec<u8>, WireError> {
    Ok(zstd::bulk::compress(&batch.encode_to_vec(), 3)?)
}

/// Unpacks and checks a body from an untrusted sender.
pub fn decode(body: &[u8]) -> Result<Batch, WireError> {
    thread_local! {
        static UNPACKER: RefCell<(zstd::bulk::Decompressor<'static>, Vec<u8>)> =
            RefCell::new((Default::default(), Vec::with_capacity(MAX_UNPACKED_BYTES)));
    }
    let batch = UNPACKER.with_borrow_mut(|(unpacker, bytes)| {
        unpacker.decompress_to_buffer(body, bytes)?;
        // A part takes two bytes or more, so the usual batch need not be counted.
        if bytes.len() > 2 * MAX_PARTS && BATCH.count(bytes)? > MAX_PARTS {
            return Err(WireError::Invalid("too many parts"));
        }
        Ok(Batch::decode(bytes.as_slice())?)
    })?;
    check(&batch).map_err(WireError::Invalid)?;
    Ok(batch)
}

/// The tags of a message's lists of large messages. Two bytes there decode to some two hundred.
struct Parts(&'static [(u32, Parts)]);

const LEAF: Parts = Parts(&[]);
const RANK: Parts = Parts(&[(4, LEAF), (11, LEAF), (13, LEAF), (16, LEAF)]);
const JOB: Parts = Parts(&[(3, RANK)]);
const REPORT: Parts = Parts(&[(3, JOB), (4, LEAF), (5, LEAF)]);
const BATCH: Parts = Parts(&[(3, REPORT)]);

impl Parts {
    /// Counts the parts of an encoded message without decoding them.
    fn count(&self, mut bytes: &[u8]) -> Result<usize, prost::DecodeError> {
        let mut count = 0;
        while !bytes.is_empty() {
            let (tag, kind) = decode_key(&mut bytes)?;
            let mut field = bytes;
            skip_field(kind, tag, &mut bytes, DecodeContext::default())?;
            if let Some((_, parts)) = self.0.iter().find(|(known, _)| *known == tag) {
                check_wire_type(WireType::LengthDelimited, kind)?;
                let length = prost::decode_length_delimiter(&mut field)?;
                count += 1 + parts.count(&field[..length])?;
            }
        }
        Ok(count)
    }
}

fn require(holds: bool, fault: &'static str) -> Result<(), &'static str> {
    if holds { Ok(()) } else { Err(fault) }
}

fn check_names<'a>(names: impl IntoIterator<Item = &'a String>) -> Result<(), &'static str> {
    require(names.into_iter().all(|name| name.len() <= MAX_NAME_BYTES), "a name of over 255 bytes")
}

fn check_numbers(numbers: impl IntoIterator<Item = Option<f32>>) -> Result<(), &'static str> {
    let sound = numbers.into_iter().flatten().all(|x| x.is_finite() && x >= 0.0);
    require(sound, "a number that is negative or not finite")
}

fn check(batch: &Batch) -> Result<(), &'static str> {
    let host = &batch.host;
    require(!host.name.is_empty(), "no host name")?;
    require(host.topology.len() <= MAX_LABELS, "too many topology labels")?;
    check_names([&host.name, &host.cluster, &host.instance_id, &host.project, &host.zone])?;
    check_names([&host.physical_host, &host.metrics_address])?;
    check_names(host.topology.keys().chain(host.topology.values()))?;
    require(batch.sent_s.is_finite(), "a time that is not finite")?;
    require(batch.reports.len() <= MAX_REPORTS, "too many reports")?;
    batch.reports.iter().try_for_each(check_report)
}

fn check_report(report: &Report) -> Result<(), &'static str> {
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
