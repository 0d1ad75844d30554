//! Reads the rings that the NCCL plugin offers on the socket.

use super::{Received, Source, take_untimed};
use crate::Agent;
use crate::board::Panel;
use crate::clock::{self, Every, Schedule};
use crate::job::{Claim, Identity, Sender};
use crate::reason::{Fault, Reason};
use laggard_ring::{Gap, Reader, Record};
use laggard_telemetry::report::Untimed;
use laggard_telemetry::sample::{Call, Op, Timing};
use std::collections::{HashMap, HashSet};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::Receiver;

pub const SOURCE: Source = Source { name: "nccl", plausible_age_s: -5.0..=60.0 };
const PERIOD_S: f64 = 0.1;
pub const MAX_RINGS: usize = 128;
const MAX_RINGS_FOR_USER: usize = 96;
/// A call with no time stays on the board for this long, so that a scrape sees it.
const SHOWN_S: f64 = 60.0;
/// NCCL's watchdogs end a call long before this.
const MAX_DURATION_NS: u64 = 6 * 3600 * 1_000_000_000;

/// A file that a process has sent as its ring.
pub type Offer = (Sender, OwnedFd);

struct Ring {
    reader: Reader,
    sender: Sender,
    identity: Arc<Identity>,
    claim: Claim,
    has_had_records: bool,
    /// The counts of [`Gap::ALL`] at the last look.
    gaps: [u64; Gap::ALL.len()],
    /// The latest thing that was wrong, and when.
    fault: Option<(Fault, f64)>,
}

impl Ring {
    /// Why some of the calls since the last look have no time, if any have none.
    fn untimed(&mut self, agent: &Agent, now_s: f64) -> Option<Untimed> {
        let mut why = None;
        for (gap, before) in Gap::ALL.into_iter().zip(&mut self.gaps).rev() {
            let count = self.reader.gaps(gap);
            let new = count.saturating_sub(std::mem::replace(before, count));
            let (label, untimed) = match gap {
                Gap::Untrusted => ("untrusted", Untimed::StaleTimes),
                Gap::Unseen => ("unseen", Untimed::UnseenCalls),
            };
            if new > 0 {
                agent.board.count_dropped(SOURCE.name, label, new as usize);
                self.fault = Some((Fault::new(Reason::Untimed, gap.explain()), now_s));
                why = Some(untimed);
            }
        }
        let Some(off) = self.reader.off() else { return why };
        self.fault = Some((Fault::new(Reason::PluginOff, off.explain()), now_s));
        // A rank that stops giving calls would look hung. One that gave none may have another source.
        self.has_had_records.then_some(Untimed::SourceOff)
    }
}

/// The rings being read, by inode.
#[derive(Default)]
pub struct Rings {
    rings: HashMap<u64, Ring>,
    records: Vec<Record>,
    seen: HashSet<(u64, u8, u32, u64)>,
    calls: Vec<Received>,
    /// On the board from the first ring on, for as long as there is one.
    panel: Option<Panel>,
}

pub fn run(agent: &Agent, offers: &Receiver<Offer>) {
    let mut rings = Rings::default();
    let mut schedule = Schedule::new(PERIOD_S, 0.0, clock::now_s());
    let mut review = Every::new(1.0);
    loop {
        let awaited = if rings.rings.is_empty() { offers.recv().ok() } else { None };
        let now_s = clock::now_s();
        for offer in awaited.into_iter().chain(offers.try_iter().take(MAX_RINGS)) {
            if let Err(reason) = rings.accept(agent, offer) {
                agent.board.count_dropped(SOURCE.name, reason, 1);
            }
        }
        // Those that have ended are found first, so that their last records are still read.
        let ended = if review.is_due(now_s) { rings.ended(agent) } else { Vec::new() };
        rings.drain(agent, now_s);
        rings.rings.retain(|inode, _| !ended.contains(inode));
        rings.show(agent, now_s);
        schedule.wait();
    }
}

impl Rings {
    pub fn accept(&mut self, agent: &Agent, offer: Offer) -> Result<(), &'static str> {
        let (sender, file) = offer;
        // Only a memory file has seals, and asking any other for its inode could block.
        let status = rustix::fs::fcntl_get_seals(&file).and_then(|_| rustix::fs::fstat(&file));
        let inode = status.map_err(|_| "not_a_ring")?.st_ino;
        if self.rings.contains_key(&inode) {
            return Ok(());
        }
        let own = self.rings.values().filter(|ring| ring.sender.uid == sender.uid);
        if self.rings.len() >= MAX_RINGS || own.count() >= MAX_RINGS_FOR_USER {
            return Err("too_many_rings");
        }
        let reader = Reader::open(&file).map_err(|_| "not_a_ring")?;
        let identity = agent.jobs.identity(sender.pid).ok_or("process_not_seen")?;
        let claim = Claim { lane: reader.lane(), ..Claim::default() };
        let (has_had_records, gaps, fault) = Default::default();
        let ring = Ring { reader, sender, identity, claim, has_had_records, gaps, fault };
        self.rings.insert(inode, ring);
        Ok(())
    }

    fn ended(&self, agent: &Agent) -> Vec<u64> {
        let lives = |ring: &Ring| agent.jobs.is_alive(ring.sender.pid, &ring.identity);
        self.rings.iter().filter(|(_, ring)| !lives(ring)).map(|(&inode, _)| inode).collect()
    }

    pub fn drain(&mut self, agent: &Agent, now_s: f64) {
        for ring in self.rings.values_mut() {
            let lost = ring.reader.drain(&mut self.records);
            agent.board.count_dropped(SOURCE.name, "overwritten", lost as usize);
            ring.has_had_records |= !self.records.is_empty();
            // This comes after the drain, so that no record passes before the gap that it follows.
            if let Some(why) = ring.untimed(agent, now_s) {
                take_untimed(agent, ring.sender, &ring.claim, why, now_s);
            }
            self.seen.clear();
            let mut implausible = 0;
            // Only the last word on each call counts.
            for record in self.records.drain(..).rev() {
                if self.seen.insert((record.group, record.function.0, record.peer, record.seq)) {
                    let call = call(&record);
                    implausible += usize::from(call.is_none());
                    self.calls.extend(call.map(Received::from));
                }
            }
            self.calls.reverse();
            agent.board.count_dropped(SOURCE.name, "implausible_time", implausible);
            SOURCE.take(agent, ring.sender, &ring.claim, &mut self.calls, now_s);
        }
    }

    fn show(&mut self, agent: &Agent, now_s: f64) {
        if self.rings.is_empty() {
            return self.panel = None;
        }
        let panel =
            self.panel.get_or_insert_with(|| agent.board.panel(SOURCE.name, "", f64::INFINITY));
        let faults = self.rings.values().filter_map(|ring| ring.fault.as_ref());
        let recent = faults.filter(|(_, seen_s)| now_s - seen_s < SHOWN_S);
        match recent.min_by_key(|(fault, _)| fault.reason) {
            Some((fault, _)) => panel.fail(fault.clone()),
            None => panel.show([]),
        }
    }
}

fn call(record: &Record) -> Option<Call> {
    let start_ns = Some(record.start_ns).filter(|ns| (1..u64::MAX).contains(ns))?;
    let start_s = start_ns as f64 / 1e9;
    let timing = match record.end_ns {
        None => Timing::Entered { start_s },
        Some(end_ns) => {
            let duration_ns = end_ns.checked_sub(start_ns).filter(|&ns| ns <= MAX_DURATION_NS)?;
            Timing::Finished { start_s, duration_s: duration_ns as f64 / 1e9 }
        }
    };
    let op = Op::parse(record.function.name());
    Some(Call {
        group: record.group,
        op,
        seq: record.seq,
        bytes: Some(record.bytes),
        peer: op.is_point_to_point().then_some(record.peer),
        group_rank: Some(record.group_rank),
        group_size: Some(record.group_size),
        timing,
    })
}
