//! Works out what a live agent knows and a recording does not say: which job has the host, and
//! when each process exits.

use super::series::{CallRow, Stream, sort_calls};
use super::{Calls, Host, Span, idling};
use crate::error::{Warnings, some_of};
use foldhash::HashMap;
use laggard_telemetry::sample::{JobRef, Op, ProcessId};
use std::collections::BTreeMap;
use std::sync::Arc;

/// A longer call is shown when it begins as well, as a live source would show it.
const LONG_CALL_S: f64 = 5.0;
/// A process that went on for this long after a call is not stuck in it: a row was lost.
const LAST_CALLS_S: f64 = 60.0;

/// Completes `host.jobs`: counters that name no job go to whichever makes calls at the time.
pub fn give_counters_jobs(host: &mut Host, only_job: &JobRef) {
    let Some(counters) = host.counter_span() else { return };
    let starts =
        host.processes.iter().map(|calls| (calls.rows[0].known_s, calls.process.job.clone()));
    host.jobs.extend(starts);
    let identities = host.gpus.iter().flat_map(|gpu| &gpu.identities);
    host.jobs.extend(identities.filter_map(|(from_s, gpu)| Some((*from_s, gpu.job.clone()?))));
    host.jobs.sort_by(|a, b| a.0.total_cmp(&b.0).then_with(|| a.1.cmp(&b.1)));
    host.jobs.dedup_by(|later, earlier| later.1 == earlier.1);
    match host.jobs.first_mut() {
        Some((from_s, _)) => *from_s = from_s.min(counters.from_s),
        None => host.jobs.push((counters.from_s, only_job.clone())),
    }
}

/// Ends each process after its last call, unless its job has a call that never finished.
pub fn end_processes(
    hosts: &mut [Host],
    streams: &[Stream],
    names: &[Arc<str>],
    warnings: &mut Warnings,
) {
    let mut jobs: BTreeMap<JobRef, Vec<(usize, usize)>> = BTreeMap::new();
    for (index, host) in hosts.iter_mut().enumerate() {
        for (place, calls) in host.processes.iter_mut().enumerate() {
            show_long_calls(&mut calls.rows, streams);
            jobs.entry(calls.process.job.clone()).or_default().push((index, place));
        }
    }
    let spans: Vec<_> = hosts.iter().map(Host::span).collect();
    for (job, members) in &jobs {
        let processes = || members.iter().map(|&(host, place)| &hosts[host].processes[place]);
        let stuck = stuck_processes(processes(), streams);
        let Some(calls) = Span::over(processes().map(|calls| Span::of(&calls.rows))) else {
            continue;
        };
        if !stuck.contains(&true) {
            for &(host, place) in members {
                let last = Span::of(&hosts[host].processes[place].rows);
                hosts[host].endings.extend(last.map(|span| (span.to_s, place)));
            }
            let mut places: Vec<_> = members.iter().map(|&(host, _)| host).collect();
            places.dedup();
            idling::release(hosts, &places, job, calls);
            continue;
        }

        // The job waits for as long as its hosts are heard from, or until it is replaced.
        let heard = Span::over(members.iter().map(|&(host, _)| spans[host])).unwrap_or(calls);
        let retries = jobs.range(job..).take_while(|(other, _)| other.id == job.id).skip(1).take(1);
        let retries =
            retries.flat_map(|(_, members)| members).map(|&(h, p)| &hosts[h].processes[p]);
        let neighbours = members.iter().flat_map(|&(host, _)| &hosts[host].processes);
        let starts = retries.chain(neighbours).map(|calls| calls.rows[0].known_s);
        let replaced_s = starts.filter(|&start_s| start_s > calls.to_s).reduce(f64::min);
        let is_cut_off = replaced_s.is_none() && heard.to_s - calls.to_s < LAST_CALLS_S;
        if is_cut_off {
            let others = members.iter().zip(&stuck).filter(|(_, stuck)| !**stuck);
            let name = |(&(host, place), _): (&(usize, usize), _)| match hosts[host].processes
                [place]
                .process
                .id
            {
                ProcessId::Rank(rank) => format!("rank {rank} on {}", names[host]),
                ProcessId::Pid(pid) => format!("PID {pid} on {}", names[host]),
            };
            let others = some_of(others.map(name));
            let absent = if others.is_empty() { others } else { format!(" (all but {others})") };
            warnings.add(format!(
                "job {} ends with processes inside a call{absent}, and the files do not show for \
                 how long; if it hung, counters that go on would show that",
                job.id
            ));
        }
        for &(host, place) in members {
            let host = &mut hosts[host];
            let until_s = replaced_s.unwrap_or(heard.to_s).min(heard.to_s);
            host.endings.extend(replaced_s.filter(|&s| s <= until_s).map(|s| (s, place)));
            // A host whose counters stop has gone silent. One without any can only be taken as alive.
            if host.counter_span().is_none() {
                host.waits_until_s = Some(host.waits_until_s.unwrap_or(until_s).max(until_s));
            }
            let is_silent =
                host.counter_span().is_some_and(|it| it.to_s < calls.to_s - LONG_CALL_S);
            if is_cut_off && !is_silent {
                host.cut_off_s = Some(host.cut_off_s.unwrap_or(calls.to_s).max(calls.to_s));
            }
        }
    }
    for host in hosts {
        host.endings.sort_by(|a, b| a.0.total_cmp(&b.0));
        host.releases.sort_by(|a, b| a.0.total_cmp(&b.0));
    }
}

fn show_long_calls(rows: &mut Vec<CallRow>, streams: &[Stream]) {
    let is_long = |row: &&CallRow| {
        row.duration_s().is_some_and(|seconds| seconds > LONG_CALL_S)
            && streams[row.stream as usize].has_starts
    };
    let entries: Vec<_> = rows.iter().filter(is_long).map(CallRow::entered).collect();
    if !entries.is_empty() {
        rows.extend(entries);
        sort_calls(rows);
    }
}

/// For each process of a job, whether it is left inside a call that no member finished.
fn stuck_processes<'a>(
    processes: impl Iterator<Item = &'a Calls> + Clone,
    streams: &[Stream],
) -> Vec<bool> {
    let last_calls = |calls: &'a Calls| {
        let from_s = calls.rows.last().map_or(0.0, |row| row.known_s) - LAST_CALLS_S;
        &calls.rows[calls.rows.partition_point(|row| row.known_s < from_s)..]
    };
    let key = |calls: &Calls, row: &CallRow| -> (u64, Op, Option<(ProcessId, Option<u32>)>) {
        let Stream { group, op, peer, .. } = streams[row.stream as usize];
        (group, op, op.is_point_to_point().then_some((calls.process.id, peer)))
    };
    let entered = |calls| last_calls(calls).iter().filter(|row| row.duration_s().is_none());
    let mut finished = HashMap::default();
    if processes.clone().any(|calls| entered(calls).next().is_some()) {
        for calls in processes.clone() {
            for row in last_calls(calls).iter().filter(|row| row.duration_s().is_some()) {
                let last = finished.entry(key(calls, row)).or_insert(row.seq);
                *last = row.seq.max(*last);
            }
        }
    }
    let is_open =
        |calls, row: &CallRow| finished.get(&key(calls, row)).is_none_or(|&last| last < row.seq);
    processes.map(|calls| entered(calls).any(|row| is_open(calls, row))).collect()
}
