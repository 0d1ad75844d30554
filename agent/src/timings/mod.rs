//! Collective timings, from the socket, the NCCL plugin's rings and other plugins' files.

mod anchor;
mod follow;
mod rings;
mod socket;
#[cfg(test)]
mod tests;

use crate::board::Panel;
use crate::clock::{self, Every};
use crate::job::{Claim, Sender};
use crate::reason::{Fault, Reason};
use crate::{Agent, lock, metrics};
pub use anchor::Anchor;
use anyhow::Context;
use laggard_telemetry::Summariser;
use laggard_telemetry::lines::{self, Annotated, Note};
use laggard_telemetry::report::Untimed;
use laggard_telemetry::sample::{Call, Process, ProcessId, Timing};
use std::ops::RangeInclusive;
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::sync::{Arc, mpsc};

/// A call, with what some sources say of it besides.
pub struct Received {
    call: Call,
    step: Option<u64>,
    group_name: Option<String>,
}

impl From<Call> for Received {
    fn from(call: Call) -> Self {
        Received { call, step: None, group_name: None }
    }
}

impl Received {
    fn feed(&self, summariser: &mut Summariser, process: &Process) {
        // A name is needed only to say which call a rank is stuck in.
        if let (Some(name), Timing::Entered { .. }) = (&self.group_name, self.call.timing) {
            summariser.name_group(name);
        }
        match self.step {
            Some(step) => summariser.call_in_step(process, &self.call, step),
            None => summariser.call(process, &self.call),
        }
    }
}

/// A route by which calls come.
struct Source {
    name: &'static str,
    /// How old a call can be when it arrives. Beyond that, its time is wrong.
    plausible_age_s: RangeInclusive<f64>,
}

/// A sender may batch its lines, or play a recording faster than it was made.
const SOCKET: Source = Source { name: "socket", plausible_age_s: -3600.0..=600.0 };

impl Source {
    /// Hands one rank's calls to the summariser, and leaves `calls` empty.
    fn take(
        &self,
        agent: &Agent,
        sender: Sender,
        claim: &Claim,
        calls: &mut Vec<Received>,
        now_s: f64,
    ) {
        let given = calls.len();
        if given == 0 {
            return;
        }
        let mut step_s = None;
        let shift = |anchor: &mut Anchor| {
            step_s = anchor.apply(calls, now_s, self.plausible_age_s.clone());
        };
        match agent.jobs.admit(sender, claim, now_s, shift) {
            Ok(process) => {
                let mut summariser = lock(&agent.summariser);
                if step_s.is_some() {
                    summariser.clock_stepped(&process, now_s);
                }
                calls.iter().for_each(|call| call.feed(&mut summariser, &process));
                drop(summariser);
                if let Some(step_s) = step_s {
                    agent.board.add(&metrics::CLOCK_STEPS, &[self.name], 1);
                    tracing::debug!(pid = sender.pid, step_s, "a job's clock has stepped");
                }
                agent.board.add(&metrics::CALLS, &[self.name], calls.len());
                agent.board.count_dropped(self.name, "implausible_time", given - calls.len());
            }
            Err(refusal) => agent.board.count_dropped(self.name, refusal.label(), given),
        }
        calls.clear();
    }
}

/// Tells the summariser that a rank has made a call whose time is not known.
fn take_untimed(agent: &Agent, sender: Sender, claim: &Claim, why: Untimed, now_s: f64) {
    if let Ok(process) = agent.jobs.admit(sender, claim, now_s, |_| ()) {
        lock(&agent.summariser).untimed_call(&process, why, now_s);
    }
}

fn take_note(agent: &Agent, sender: Sender, note: &Note, now_s: f64) {
    let (job, id) = (note.job.clone(), Some(ProcessId::Rank(note.rank)));
    match agent.jobs.admit(sender, &Claim { job, id, ..Claim::default() }, now_s, |_| ()) {
        Ok(process) => lock(&agent.summariser).note(&process, note, now_s),
        Err(refusal) => agent.board.count_dropped(SOCKET.name, refusal.label(), 1),
    }
}

fn socket_path(agent: &Agent) -> &Path {
    agent.args.timings_socket.as_deref().unwrap_or(Path::new(laggard_ring::DEFAULT_SOCKET))
}

/// Starts every source. The socket's file lasts as long as what this returns.
pub fn start(agent: &Arc<Agent>) -> anyhow::Result<(Option<socket::Bound>, Panel)> {
    let path = socket_path(agent);
    let panel = agent.board.panel(SOCKET.name, "", f64::INFINITY);
    if !agent.args.follow.is_empty() {
        agent.spawn("files", follow::run)?;
    }
    match socket::bind(path) {
        Ok((socket, bound)) => {
            let (offer, offers) = mpsc::sync_channel(rings::MAX_RINGS);
            agent.spawn("rings", move |agent| rings::run(agent, &offers))?;
            agent.spawn("socket", move |agent| receive(agent, &socket, &offer))?;
            panel.show([]);
            Ok((Some(bound), panel))
        }
        // Counters are still worth having when nobody asked for the socket.
        Err(error) if agent.args.timings_socket.is_none() => {
            panel.fail(Fault::at(path, error));
            Ok((None, panel))
        }
        Err(error) => Err(error).with_context(|| format!("cannot listen on {}", path.display())),
    }
}

/// Puts each source on the board for as long as the result lives, without taking the socket.
pub fn check(agent: &Agent) -> impl Sized + use<> {
    let mut follower = follow::Follower::new(agent);
    follower.search(agent, clock::now_s());
    let path = socket_path(agent);
    let panel = agent.board.panel(SOCKET.name, &path.to_string_lossy(), f64::INFINITY);
    let folder = path.ancestors().skip(1).find(|folder| folder.exists()).unwrap_or(Path::new("."));
    if socket::is_served(path) || rustix::fs::access(folder, rustix::fs::Access::WRITE_OK).is_ok() {
        panel.show([]);
    } else {
        panel.fail(Fault::new(
            Reason::NoPermission,
            format!("cannot write in {}", folder.display()),
        ));
    }
    (panel, follower)
}

fn receive(agent: &Agent, socket: &UnixDatagram, offers: &mpsc::SyncSender<rings::Offer>) {
    let mut buffer = vec![0; socket::MAX_DATAGRAM_BYTES];
    let mut complaint = Every::new(60.0);
    loop {
        let Ok(datagram) = socket::receive(socket, &mut buffer) else { continue };
        let Some(sender) = datagram.sender.filter(|_| !datagram.truncated) else {
            agent.board.count_dropped(SOCKET.name, "too_large", 1);
            continue;
        };
        let now_s = clock::now_s();
        let text = &buffer[..datagram.length];
        if let Some(file) = datagram.file {
            if text != laggard_ring::HELLO {
                agent.board.count_dropped(rings::SOURCE.name, "unknown_version", 1);
            } else if offers.try_send((sender, file)).is_err() {
                agent.board.count_dropped(rings::SOURCE.name, "too_many_rings", 1);
            }
        } else if let Err(error) = take_lines(agent, sender, text, now_s)
            && complaint.is_due(now_s)
        {
            tracing::warn!(pid = sender.pid, "a line on the timings socket was dropped: {error}");
        }
    }
}

/// Takes every sound line, and returns the fault of the last one that is not.
fn take_lines(
    agent: &Agent,
    sender: Sender,
    text: &[u8],
    now_s: f64,
) -> Result<(), lines::LineError> {
    let (mut outcome, mut bad) = (Ok(()), 0);
    let lines = text.split(|&byte| byte == b'\n').filter(|line| !line.trim_ascii().is_empty());
    let records = lines.filter_map(|line| {
        let not_a_call = |error| match Note::parse(line) {
            Ok(note) => take_note(agent, sender, &note, now_s),
            Err(_) => (outcome, bad) = (Err(error), bad + 1),
        };
        lines::parse_timings_annotated(line).map_err(not_a_call).ok()
    });
    take_records(&SOCKET, agent, sender, records, now_s);
    agent.board.count_dropped(SOCKET.name, "bad_line", bad);
    outcome
}

/// Takes records in runs that make the same claim.
fn take_records(
    source: &Source,
    agent: &Agent,
    sender: Sender,
    records: impl IntoIterator<Item = Annotated>,
    now_s: f64,
) {
    let (mut claim, mut calls) = (Claim::default(), Vec::new());
    for Annotated { record, step, group_name, .. } in records {
        let (id, attempt) = (record.process_id(), record.attempt);
        let next = Claim { id, attempt, job: record.job, ..Claim::default() };
        if next != claim {
            source.take(agent, sender, &std::mem::replace(&mut claim, next), &mut calls, now_s);
        }
        calls.push(Received { call: record.call, step, group_name });
    }
    source.take(agent, sender, &claim, &mut calls, now_s);
}
