//! Reads the rings that the NCCL plugin offers on the socket.

use super::{Received, Source};
use crate::Agent;
use crate::clock::{self, Every, Schedule};
use crate::job::{Claim, Identity, Sender};
use laggard_ring::{Reader, Record};
use laggard_telemetry::sample::{Call, Op, Timing};
use std::collections::{HashMap, HashSet};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::Receiver;

pub const SOURCE: Source = Source { name: "nccl", plausible_age_s: -5.0..=60.0 };
const PERIOD_S: f64 = 0.1;
pub const MAX_RINGS: usize = 128;
const MAX_RINGS_FOR_USER: usize = 96;
/// NCCL's watchdogs end a call long before this.
const MAX_DURATION_NS: u64 = 6 * 3600 * 1_000_000_000;

/// A file that a process has sent as its ring.
pub type Offer = (Sender, OwnedFd);

struct Ring {
    reader: Reader,
    sender: Sender,
    identity: Arc<Identity>,
}

/// The rings being read, by inode.
#[derive(Default)]
pub struct Rings {
    rings: HashMap<u64, Ring>,
    records: Vec<Record>,
    seen: HashSet<(u64, u8, u32, u64)>,
    calls: Vec<Received>,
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
        self.rings.insert(inode, Ring { reader, sender, identity });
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
            SOURCE.take(agent, ring.sender, &Claim::default(), &mut self.calls, now_s);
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
