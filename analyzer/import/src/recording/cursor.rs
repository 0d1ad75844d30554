//! Plays one host's samples forward.

use super::Host;
use super::series::{CallRow, Stream, Timed};
use laggard_telemetry::Summariser;
use laggard_telemetry::lines::Note;
use laggard_telemetry::sample::{
    Call, GpuHealth, GpuIdentity, GpuSample, JobRef, PortSample, Process,
};
use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// Something that a host's agent would have learned.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sample<'a> {
    /// The job that the host's counters belong to from now on.
    HostJob(&'a JobRef),
    /// That job has finished, and the counters belong to none.
    HostFree,
    Call(&'a Process, Call),
    ProcessEnded(&'a Process),
    Port(&'a str, PortSample),
    GpuIdentity(u32, &'a GpuIdentity),
    Gpu(u32, GpuSample),
    GpuHealth(u32, GpuHealth),
}

impl Sample<'_> {
    /// Hands the sample to its host's summariser.
    #[inline]
    pub fn feed(&self, summariser: &mut Summariser) {
        match *self {
            Sample::HostJob(job) => summariser.set_host_job(Some(job.clone())),
            Sample::HostFree => summariser.set_host_job(None),
            Sample::Call(process, ref call) => summariser.call(process, call),
            Sample::ProcessEnded(process) => summariser.end_process(process),
            Sample::Port(name, ref sample) => summariser.port(name, sample),
            Sample::GpuIdentity(index, identity) => {
                summariser.identify_gpu(index, identity.clone())
            }
            Sample::Gpu(index, ref sample) => summariser.gpu(index, sample),
            Sample::GpuHealth(index, ref health) => summariser.gpu_health(index, health),
        }
    }
}

/// A sample, with when and where it became known.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Event<'a> {
    pub time_s: f64,
    /// A place in [`Recording::hosts`](super::Recording::hosts).
    pub host: usize,
    pub sample: Sample<'a>,
}

/// One of a host's lists, in the order in which they are played.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum List {
    Releases,
    Jobs,
    Identities(usize),
    Gpu(usize),
    GpuErrors(usize),
    Port(usize),
    Calls(usize),
    Endings,
}

pub struct Cursor<'a> {
    host: &'a Host,
    streams: &'a [Stream],
    /// Each unfinished list with the place of its next row, by that row's time.
    next: BinaryHeap<Reverse<(Moment, List, usize)>>,
}

#[derive(Clone, Copy, PartialEq)]
struct Moment(f64);

impl Eq for Moment {}

impl Ord for Moment {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        self.0.total_cmp(&other.0)
    }
}

impl PartialOrd for Moment {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl<'a> Cursor<'a> {
    pub(super) fn new(host: &'a Host, streams: &'a [Stream]) -> Self {
        let gpus = (0..host.gpus.len())
            .flat_map(|gpu| [List::Identities(gpu), List::Gpu(gpu), List::GpuErrors(gpu)]);
        let lists = [List::Releases, List::Jobs, List::Endings].into_iter().chain(gpus);
        let lists = lists.chain((0..host.ports.len()).map(List::Port));
        let lists = lists.chain((0..host.processes.len()).map(List::Calls));
        let next = lists.map(|list| Reverse((Moment(f64::MIN), list, 0))).collect();
        let mut cursor = Cursor { host, streams, next };
        cursor.play(f64::MIN, |_, _| {});
        cursor
    }

    /// The time of the next sample.
    pub fn next_s(&self) -> Option<f64> {
        self.next.peek().map(|Reverse((moment, ..))| moment.0)
    }

    /// From when until when the host's agent would have been running.
    pub fn alive_s(&self) -> Option<(f64, f64)> {
        let span = self.host.span()?;
        Some((span.from_s, self.host.waits_until_s.map_or(span.to_s, |s| s.max(span.to_s))))
    }

    /// The time of its job's last call, if the files end there with processes inside a call.
    pub fn cut_off_s(&self) -> Option<f64> {
        self.host.cut_off_s
    }

    /// A summariser that knows the names of the host's groups.
    pub fn summariser(&self) -> Summariser {
        let mut summariser = Summariser::default();
        self.host.group_names.iter().for_each(|name| summariser.name_group(name));
        summariser
    }

    /// Hands a summariser every sample up to a time, and each call's step with it.
    pub fn feed(&mut self, until_s: f64, summariser: &mut Summariser) {
        let (streams, note) = (self.streams, Note::default());
        self.play_with_rows(until_s, |time_s, sample, row| {
            let (Sample::Call(process, call), Some(row)) = (sample, row) else {
                return sample.feed(summariser);
            };
            if streams[row.stream as usize].is_from_hook {
                summariser.note(process, &note, time_s);
            }
            match row.step() {
                Some(step) => summariser.call_in_step(process, &call, step),
                None => sample.feed(summariser),
            }
        });
    }

    /// Gives every sample up to a time, list by list.
    pub fn play(&mut self, until_s: f64, mut take: impl FnMut(f64, Sample<'a>)) {
        self.play_with_rows(until_s, |time_s, sample, _| take(time_s, sample));
    }

    /// The same, with the row of each call.
    fn play_with_rows(
        &mut self,
        until_s: f64,
        mut give: impl FnMut(f64, Sample<'a>, Option<&'a CallRow>),
    ) {
        let mut due = Vec::new();
        while self.next_s().is_some_and(|next_s| next_s <= until_s) {
            due.extend(self.next.pop().map(|Reverse((_, list, place))| (list, place)));
        }
        due.sort_unstable();
        let Cursor { host, streams, .. } = *self;
        for (list, place) in due {
            let mut take = |time_s, sample| give(time_s, sample, None);
            let stop = match list {
                List::Releases => run(&host.releases, place, until_s, |&(time_s,)| {
                    take(time_s, Sample::HostFree);
                }),
                List::Jobs => run(&host.jobs, place, until_s, |(time_s, job)| {
                    take(*time_s, Sample::HostJob(job));
                }),
                List::Identities(gpu) => {
                    let gpu = &host.gpus[gpu];
                    run(&gpu.identities, place, until_s, |(time_s, identity)| {
                        take(*time_s, Sample::GpuIdentity(gpu.index, identity));
                    })
                }
                List::Gpu(gpu) => run(&host.gpus[gpu].rows, place, until_s, |row| {
                    let index = host.gpus[gpu].index;
                    take(row.time_s(), Sample::Gpu(index, row.sample));
                    if let Some(health) = row.health() {
                        take(row.time_s(), Sample::GpuHealth(index, health));
                    }
                }),
                List::GpuErrors(gpu) => run(&host.gpus[gpu].errors, place, until_s, |errors| {
                    take(errors.time_s, Sample::GpuHealth(host.gpus[gpu].index, *errors));
                }),
                List::Port(port) => run(&host.ports[port].rows, place, until_s, |row| {
                    take(row.time_s, Sample::Port(&host.ports[port].name, *row));
                }),
                List::Calls(process) => {
                    let calls = &host.processes[process];
                    run(&calls.rows, place, until_s, |row| {
                        give(
                            row.known_s,
                            Sample::Call(&calls.process, row.call(streams)),
                            Some(row),
                        );
                    })
                }
                List::Endings => run(&host.endings, place, until_s, |&(time_s, process)| {
                    take(time_s, Sample::ProcessEnded(&host.processes[process].process));
                }),
            };
            self.next.extend(stop.map(|(time_s, place)| Reverse((Moment(time_s), list, place))));
        }
    }
}

/// Takes rows from a place on, and gives the time and place of the first that is not yet due.
fn run<'a, T: Timed>(
    rows: &'a [T],
    from: usize,
    until_s: f64,
    mut take: impl FnMut(&'a T),
) -> Option<(f64, usize)> {
    for (place, row) in rows.iter().enumerate().skip(from) {
        if row.time_s() > until_s {
            return Some((row.time_s(), place));
        }
        take(row);
    }
    None
}
