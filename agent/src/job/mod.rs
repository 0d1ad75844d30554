//! Ties processes to jobs, keeps users out of each other's, and notices when processes end.

pub mod kubernetes;
mod process;
#[cfg(test)]
mod tests;

use crate::args::Args;
use crate::board::{Board, Panel};
use crate::reason::{Fault, Reason};
use crate::timings::Anchor;
use crate::{lock, metrics};
use laggard_ring::Lane;
use laggard_telemetry::sample::{JobRef, Process, ProcessId};
use laggard_telemetry::wire::MAX_PROCESSES;
pub use process::Identity;
use process::Proof;
use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

/// The job of timings that name none and come from a process that has none.
const DEFAULT_JOB: &str = "default";
const MAX_KNOWN: usize = 4096;
/// Leaves other users room when one floods the agent.
const MAX_PROCESSES_FOR_USER: usize = MAX_PROCESSES * 3 / 4;
/// A rank outlives its sender by this much, so that a series of short senders can speak for it.
const GRACE_S: f64 = 3.0;
/// How long a silent rank lives whose sender is in a PID namespace that the agent cannot see.
const UNSEEN_S: f64 = 60.0;
/// How long a job stays its user's after the last sign of it.
const OWNED_S: f64 = 30.0;
/// Linux's PIDs have this many bits. Those above number a process's further GPUs.
const PID_BITS: u32 = 22;

/// Who sent something, by the kernel's word.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sender {
    /// Zero if it is outside the agent's PID namespace.
    pub pid: u32,
    pub uid: u32,
}

/// What a sender says of itself.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Claim {
    pub job: Option<String>,
    pub attempt: Option<u32>,
    pub id: Option<ProcessId>,
    /// Which of its GPUs it speaks for. Each is a rank of its own.
    pub lane: Lane,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Refusal {
    AnotherUsersJob,
    PodNotListed,
    TooManyProcesses,
    InvalidJob,
}

impl Refusal {
    pub fn label(self) -> &'static str {
        match self {
            Refusal::AnotherUsersJob => "another_users_job",
            Refusal::PodNotListed => "pod_not_listed",
            Refusal::TooManyProcesses => "too_many_processes",
            Refusal::InvalidJob => "invalid_job",
        }
    }
}

struct Known {
    identity: Arc<Identity>,
    /// The rank that it last gave timings for, by lane, with that lane's GPU.
    writes: BTreeMap<u8, (Process, Option<u128>)>,
    /// When it was found to have gone. It is kept a little longer, for its last calls.
    gone_s: Option<f64>,
}

struct Writer {
    sender: Sender,
    heard_s: f64,
    anchor: Anchor,
}

#[derive(Default)]
struct Roster {
    known: HashMap<u32, Known>,
    writers: HashMap<Process, Writer>,
    /// The user that each job belongs to on this host, and when that last showed.
    owners: HashMap<Arc<str>, (u32, f64)>,
}

impl Roster {
    /// A job is the first user's to name it, until the kernel shows it to be another's.
    fn own(&mut self, job: &JobRef, proof: Proof, uid: u32, now_s: f64) -> Result<(), Refusal> {
        match self.owners.get(&job.id) {
            Some(&(owner, _)) if owner != uid && uid == 0 => return Ok(()),
            Some(&(owner, _)) if owner != uid && proof < Proof::Kernel => {
                return Err(Refusal::AnotherUsersJob);
            }
            None if self.owners.len() >= MAX_KNOWN => return Err(Refusal::TooManyProcesses),
            _ => self.owners.insert(job.id.clone(), (uid, now_s)),
        };
        Ok(())
    }
}

pub struct Jobs {
    procfs: PathBuf,
    fixed: Option<JobRef>,
    pods: Option<kubernetes::Pods>,
    roster: Mutex<Roster>,
    panel: Panel,
}

impl Jobs {
    /// `fixed` overrides every other job.
    pub fn new(args: &Args, fixed: Option<JobRef>, board: &Board) -> Self {
        Jobs {
            procfs: args.procfs.clone(),
            fixed,
            pods: args.kubernetes.as_ref().map(|_| kubernetes::Pods::default()),
            roster: Mutex::default(),
            panel: board.panel("processes", "", f64::INFINITY),
        }
    }

    /// `None` for a process that is long gone or cannot be seen.
    pub fn identity(&self, pid: u32) -> Option<Arc<Identity>> {
        let last = match lock(&self.roster).known.get(&pid) {
            Some(known) if known.gone_s.is_none() => return Some(known.identity.clone()),
            gone => gone.map(|known| known.identity.clone()),
        };
        // Reading an environment waits for the process's memory lock, so ours is not held.
        let Some(identity) = process::identify(&self.procfs, pid).map(Arc::new) else {
            return last;
        };
        let known = &mut lock(&self.roster).known;
        if known.get(&pid).map_or(known.len() < MAX_KNOWN, |known| known.gone_s.is_some()) {
            let writes = BTreeMap::new();
            known.insert(pid, Known { identity: identity.clone(), writes, gone_s: None });
        }
        Some(identity)
    }

    /// Whether a process is the one that `identity` was read from, and still runs.
    pub fn is_alive(&self, pid: u32, identity: &Identity) -> bool {
        process::started(&self.procfs, pid) == Some(identity.started)
    }

    fn job_of(&self, identity: &Identity) -> Result<Option<(JobRef, Proof)>, Refusal> {
        if let Some(job) = &self.fixed {
            return Ok(Some((job.clone(), Proof::Stated)));
        }
        let of_pod = match self.pods.as_ref().zip(identity.pod.as_ref()) {
            Some((pods, uid)) => pods.job(uid).ok_or(Refusal::PodNotListed)?,
            None => None,
        };
        Ok(of_pod.map(|job| (job, Proof::Kernel)).or_else(|| identity.job.clone()))
    }

    /// The job of a process that uses the GPU with this UUID, and its rank there if that is clear.
    pub fn gpu_user(
        &self,
        pid: u32,
        gpu: Option<u128>,
        now_s: f64,
    ) -> Option<(JobRef, Option<ProcessId>)> {
        let identity = self.identity(pid).filter(|identity| !identity.is_probe)?;
        let mut roster = lock(&self.roster);
        let found = self.job_of(&identity).ok()?;
        let proof = found.as_ref().map_or(Proof::Stated, |(_, proof)| *proof);
        let lanes: Vec<_> =
            roster.known.get(&pid).iter().flat_map(|it| it.writes.values()).collect();
        let (job, id) = match lanes[..] {
            [] => (found?.0, Some(identity.rank.map_or(ProcessId::Pid(pid), ProcessId::Rank))),
            [(only, _)] => (only.job.clone(), Some(only.id)),
            [(first, _), ..] => {
                let here = lanes.iter().find(|(_, own)| own.is_some() && *own == gpu);
                (first.job.clone(), here.map(|(process, _)| process.id))
            }
        };
        roster.own(&job, proof, identity.uid, now_s).ok().map(|()| (job, id))
    }

    /// Of the running processes that use a GPU or give timings, the lowest PID in each pod.
    pub fn one_process_of_each_pod(&self) -> Vec<u32> {
        let roster = lock(&self.roster);
        let running = roster.known.iter().filter(|(_, known)| known.gone_s.is_none());
        let mut in_pods: Vec<_> =
            running.filter_map(|(&pid, known)| Some((known.identity.pod.as_ref()?, pid))).collect();
        in_pods.sort_unstable();
        in_pods.dedup_by_key(|(pod, _)| *pod);
        in_pods.into_iter().map(|(_, pid)| pid).collect()
    }

    /// Decides which rank a sender speaks for, and lends `with_clock` that rank's clock.
    pub fn admit(
        &self,
        sender: Sender,
        claim: &Claim,
        now_s: f64,
        with_clock: impl FnOnce(&mut Anchor),
    ) -> Result<Process, Refusal> {
        let identity = self.identity(sender.pid).unwrap_or_default();
        let (job, proof) = choose_job(self.job_of(&identity)?, identity.hidden, claim)?;
        let roster = &mut *lock(&self.roster);
        let id = claim.id.unwrap_or_else(|| match claim.lane.number {
            0 => self.unstated_id(roster, sender.pid, &identity, &job),
            lane => ProcessId::Pid(sender.pid | u32::from(lane) << PID_BITS),
        });
        let process = Process { job, id };
        if !roster.writers.contains_key(&process) {
            let own = roster.writers.values().filter(|writer| writer.sender.uid == sender.uid);
            if roster.writers.len() >= MAX_PROCESSES || own.count() >= MAX_PROCESSES_FOR_USER {
                return Err(Refusal::TooManyProcesses);
            }
        }
        roster.own(&process.job, proof, sender.uid, now_s)?;
        let fresh = Writer { sender, heard_s: now_s, anchor: Anchor::default() };
        let writer = roster.writers.entry(process.clone()).or_insert(fresh);
        (writer.sender, writer.heard_s) = (sender, now_s);
        with_clock(&mut writer.anchor);
        if let Some(known) = roster.known.get_mut(&sender.pid) {
            known.writes.insert(claim.lane.number, (process.clone(), claim.lane.gpu));
        }
        Ok(process)
    }

    /// The rank in the environment, unless a sibling that inherited the same has taken it.
    fn unstated_id(&self, roster: &Roster, pid: u32, of: &Identity, job: &JobRef) -> ProcessId {
        if let Some((process, _)) = roster.known.get(&pid).and_then(|known| known.writes.get(&0)) {
            return process.id;
        }
        let taken = |&id: &ProcessId| {
            let other = roster.writers.get(&Process { job: job.clone(), id });
            other.is_some_and(|other| {
                other.sender.pid != pid
                    && process::started(&self.procfs, other.sender.pid).is_some()
            })
        };
        of.rank.map(ProcessId::Rank).filter(|id| !taken(id)).unwrap_or(ProcessId::Pid(pid))
    }

    /// Forgets processes that have gone, and returns the ranks that ended with them.
    pub fn sweep(&self, now_s: f64) -> Vec<Process> {
        let listed = |(&pid, known): (&u32, &Known)| (pid, known.identity.clone());
        let mut gone: Vec<_> = lock(&self.roster).known.iter().map(listed).collect();
        gone.retain(|(pid, identity)| !self.is_alive(*pid, identity));

        let mut roster = lock(&self.roster);
        let Roster { known, writers, owners } = &mut *roster;
        for (pid, _) in &gone {
            known.entry(*pid).and_modify(|known| known.gone_s = known.gone_s.or(Some(now_s)));
        }
        known.retain(|_, known| known.gone_s.is_none_or(|gone_s| now_s - gone_s < GRACE_S));
        let ended = writers.extract_if(|process, Writer { sender, heard_s, .. }| {
            let alive = known.get(&sender.pid).filter(|known| known.gone_s.is_none());
            let mut writes = alive.into_iter().flat_map(|known| known.writes.values());
            let owner = owners.get(&process.job.id).map(|&(owner, _)| owner);
            let still_in_job = writes.any(|(writes, _)| writes.job == process.job)
                && (sender.uid == 0 || owner == Some(sender.uid));
            !still_in_job && now_s - *heard_s > if sender.pid == 0 { UNSEEN_S } else { GRACE_S }
        });
        let ended = ended.map(|(process, _)| process).collect();
        let mut counts: BTreeMap<JobRef, f64> = BTreeMap::new();
        for process in writers.keys() {
            *counts.entry(process.job.clone()).or_default() += 1.0;
        }
        owners.retain(|id, (_, seen_s)| {
            now_s - *seen_s < OWNED_S || counts.keys().any(|job| job.id == *id)
        });
        let hidden = known.iter().find(|(_, known)| known.identity.hidden).map(|(&pid, _)| pid);
        drop(roster);

        let series = |(job, count): (JobRef, f64)| {
            (&metrics::PROCESSES, vec![job.id.to_string(), job.attempt.to_string()], count)
        };
        self.panel.set_series(counts.into_iter().map(series).collect());
        match hidden.filter(|_| self.fixed.is_none()) {
            Some(pid) => self.panel.fail(Fault::new(
                Reason::NoPermission,
                format!("the job of process {pid} needs CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH"),
            )),
            None => self.panel.show([]),
        }
        ended
    }
}

/// A claimed job counts only for a process that has no other.
fn choose_job(
    found: Option<(JobRef, Proof)>,
    environment_hidden: bool,
    claim: &Claim,
) -> Result<(JobRef, Proof), Refusal> {
    let claimed =
        |id| Ok((process::job(id, claim.attempt).ok_or(Refusal::InvalidJob)?, Proof::Stated));
    match (found, claim.job.as_deref()) {
        (None | Some((_, Proof::Guessed)), Some(id)) => claimed(id),
        (None, None) => claimed(DEFAULT_JOB),
        // A cgroup names no attempt.
        (Some((job, Proof::Kernel)), id) if environment_hidden && id == Some(&job.id) => {
            Ok((JobRef { attempt: claim.attempt.unwrap_or(job.attempt), ..job }, Proof::Kernel))
        }
        (Some(found), _) => Ok(found),
    }
}
