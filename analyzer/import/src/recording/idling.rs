//! Finds when a job stopped working. Its calls do not say: a profile covers only a few steps.

use super::series::{GpuRow, Timed};
use super::{Host, Span};
use laggard_telemetry::sample::{JobRef, PortSample};

/// A shorter rest at the end changes no verdict.
const MIN_IDLE_S: f64 = 10.0;
/// Traffic is measured over this long, so that a stray packet does not count as work.
const TRAFFIC_OVER_S: f64 = 5.0;
/// Below this share of the job's traffic, or of a GPU's time, a device is idle.
const IDLE_SHARE: f64 = 0.1;

/// Frees a job's hosts once its calls have ended and their counters have gone idle.
pub fn release(hosts: &mut [Host], members: &[usize], job: &JobRef, calls: Span) {
    // Until when the job holds a host, if it still does at its last call.
    let held_until_s = |host: &Host| {
        let next = host.jobs.partition_point(|(from_s, _)| *from_s <= calls.to_s);
        host.jobs[..next].last().filter(|(_, holder)| holder == job)?;
        host.jobs.get(next).map(|next| next.0).or(host.counter_span().map(|span| span.to_s))
    };
    let held: Vec<_> =
        members.iter().filter_map(|&host| Some((host, held_until_s(&hosts[host])?))).collect();
    let busy = held.iter().filter_map(|&(host, until_s)| last_busy_s(&hosts[host], calls, until_s));
    let idle_s = busy.fold(calls.to_s, f64::max);
    for (host, _) in held.into_iter().filter(|(_, until_s)| until_s - idle_s >= MIN_IDLE_S) {
        hosts[host].releases.push((idle_s,));
    }
}

fn within<T: Timed>(rows: &[T], from_s: f64, to_s: f64) -> &[T] {
    let rows = &rows[rows.partition_point(|row| row.time_s() < from_s)..];
    &rows[..rows.partition_point(|row| row.time_s() <= to_s)]
}

/// Bytes a second between the first and the last of some readings.
fn traffic(rows: &[PortSample]) -> Option<f64> {
    let mut totals =
        rows.iter().filter_map(|row| Some((row.time_s, row.tx_bytes.or(row.rx_bytes)?)));
    let (first, last) = (totals.next()?, totals.next_back()?);
    Some(last.1.checked_sub(first.1)? as f64 / (last.0 - first.0)).filter(|rate| rate.is_finite())
}

fn last_busy_s(host: &Host, calls: Span, until_s: f64) -> Option<f64> {
    let ports = host.ports.iter().filter_map(|port| {
        let during = within(&port.rows, calls.from_s - TRAFFIC_OVER_S, calls.to_s + TRAFFIC_OVER_S);
        Some((traffic(during)?, within(&port.rows, calls.to_s, until_s)))
    });
    let by_port = ports.max_by(|a, b| a.0.total_cmp(&b.0)).and_then(|(usual, rows)| {
        let is_busy = |&place: &usize| {
            let end = rows.partition_point(|row| row.time_s < rows[place].time_s + TRAFFIC_OVER_S);
            traffic(&rows[place..rows.len().min(end + 1)])
                .is_some_and(|rate| rate > IDLE_SHARE * usual)
        };
        (0..rows.len()).rfind(is_busy).map(|place| rows[place].time_s)
    });
    let by_gpus = host.gpus.iter().filter_map(|gpu| {
        let rows = within(&gpu.rows, calls.from_s, until_s);
        let peak_w = rows.iter().filter_map(|row| row.sample.power_w).fold(0.0, f32::max);
        // A GPU that shows neither activity nor power may be busy.
        let is_busy = |row: &&GpuRow| match row.sample.utilization.or(row.sample.sm_active) {
            Some(share) => f64::from(share) > IDLE_SHARE,
            None => row.sample.power_w.is_none_or(|watts| watts > peak_w / 2.0),
        };
        rows.iter().rfind(is_busy).map(Timed::time_s)
    });
    by_gpus.chain(by_port).reduce(f64::max)
}
