//! Verdicts as plain sentences, with what to do next.

use super::{count, hang, hosts, percent, seconds, some_of, timings};
use crate::decision::verdict::Reason;
use crate::decision::{Decision, Incident, Rule};
use crate::impact::late_ranks::PricedRank;
use crate::impact::{Basis, Shape};
use crate::measure::pace::Growth;
use crate::model::Snapshot;
use crate::result::{Cause, JobResult, Signal, Suspect, Verdict};
use crate::stats::median;

/// Counters need this long to show who waits for whom.
const FIRST_MINUTE_S: f64 = 60.0;

/// The headline on the costliest suspect, up to the size of its cost, and the next step.
fn straggler(
    job: &JobResult,
    suspect: &Suspect,
    decision: Option<&Decision>,
) -> (String, &'static str) {
    let candidate = decision.map(|decision| &decision.candidate);
    let than = |peers: usize| match candidate.map(|it| &it.basis) {
        Some(Basis::LateRank(rank)) if rank.against_past => "it did".into(),
        _ => format!("its {}", count(peers, "peer")),
    };
    let how = match (suspect.cause, candidate.and_then(|it| it.basis.excess()), suspect.delay_s) {
        (Cause::Input, _, Some(delay_s)) => {
            format!("waits {} for its input in each step", seconds(delay_s as f32))
        }
        (Cause::Input, ..) => "waits for its input".into(),
        (Cause::Cpu, Some((excess, peers)), _) => {
            format!("takes {} longer than {}", percent(excess), than(peers))
        }
        (_, Some((excess, peers)), _) => {
            format!("computes {} longer than {}", percent(excess), than(peers))
        }
        (Cause::Network, None, _) => "has a degraded network link".into(),
        (Cause::Gpu, None, _) if job.host_count == 1 && !suspect.gpus.is_empty() => {
            "is degraded".into()
        }
        (Cause::Gpu, None, _) => "has a degraded GPU".into(),
        _ => "keeps its peers waiting".into(),
    };
    let numbers = |numbers: &[u32]| some_of(numbers.iter().map(u32::to_string));
    let (host, ranks, gpus) = (&suspect.host, numbers(&suspect.ranks), numbers(&suspect.gpus));
    let who = match (job.host_count, &*ranks, &*gpus) {
        (2.., ..) | (_, "", "") => host.clone(),
        (_, _, "") => format!("Rank {ranks} on {host}"),
        (_, "", _) => format!("GPU {gpus} of {host}"),
        _ => format!("Rank {ranks} on GPU {gpus} of {host}"),
    };
    let next_step = match (suspect.cause, job.host_count) {
        (Cause::Input, _) => {
            "Look at that rank's data loader, its storage and the host's CPUs. The GPU is not slow, so report no host."
        }
        (_, 1) => {
            "Swap that GPU with another in CUDA_VISIBLE_DEVICES. If the delay follows the GPU it is the hardware, and if it stays with the rank it is the job."
        }
        _ => {
            "Test a migration: move the job off the suspects, and report them only if its speed returns."
        }
    };
    match candidate.map(|it| &it.basis) {
        Some(&Basis::LateRank(PricedRank { phase: Some(gap), number, .. })) => {
            let wait = timings::phase(gap);
            (format!("On {host}, rank {number} {wait}. That slows the job"), next_step)
        }
        _ => (format!("{who} {how} and slows the job"), next_step),
    }
}

fn shape(Shape { stalls, rotating, heavy_role }: Shape) -> (&'static str, &'static str) {
    if stalls >= rotating.max(heavy_role) {
        (
            "Stalls of several steps, such as checkpoints or evaluation,",
            "Save or evaluate less often, or in the background.",
        )
    } else if rotating >= heavy_role {
        (
            "Delays that move from rank to rank",
            "Look at uneven batches, data loading and garbage collection.",
        )
    } else {
        (
            "Waits for a stage or expert with more work than the rest",
            "Balance the work between the job's roles.",
        )
    }
}

/// A sentence on the rank that works for most of each step, where the PyTorch hook measures that.
fn busiest_rank(snapshot: &Snapshot) -> Option<String> {
    let with_hook = || snapshot.ranks().filter(|(.., rank)| rank.hook.is_some());
    let shares = || with_hook().filter_map(|(at, _, rank)| Some((rank.own_share()?, at, rank)));
    let (most, member, rank) = shares().max_by(|a, b| a.0.total_cmp(&b.0))?;
    let more = percent(most / median(shares().map(|(share, ..)| share)) - 1.0);
    let (rank, host) = (rank.number(), snapshot.name(member));
    Some(format!(" Rank {rank} on {host} has most: {more} more than the median rank."))
}

/// What to do about missing data: for someone who runs agents, and for someone who has files.
#[derive(Clone, Copy)]
struct Remedy {
    live: &'static str,
    recorded: &'static str,
}

impl Remedy {
    fn of(self, snapshot: &Snapshot) -> &'static str {
        if snapshot.job.is_recording { self.recorded } else { self.live }
    }
}

const MORE_STEPS: Remedy = Remedy {
    live: "Let the job run for a minute of steps. If this lasts, check that every rank's data arrives whole.",
    recorded: "Record more steps, a minute of them or more, on every rank.",
};
const TIMINGS: Remedy = Remedy {
    live: "Give the agents collective timings from every rank, for example through the NCCL plugin.",
    recorded: "Record every rank's collectives, for example with the PyTorch profiler.",
};
const OTHER_HOSTS: Remedy = Remedy {
    live: "Run the agent on the job's other hosts, if it has any.",
    recorded: "Give the files of the job's other hosts, if it has any.",
};
const SILENT_HOSTS: Remedy = Remedy {
    live: "Check the agents or exporters on those hosts, and their way to the analyzer.",
    recorded: "Give those hosts' files for the same time as the others'.",
};
const STACKS: Remedy = Remedy {
    live: "If no more steps come, dump the stacks of the ranks that have not arrived.",
    recorded: "If the job hung there, read the logs of the ranks that had not arrived, or give its Flight Recorder dumps.",
};
const STILL_TRAINING: Remedy = Remedy {
    live: "Check whether the job has finished training, and that its timings still arrive.",
    recorded: "Check whether the job had finished training, or its timings were cut off.",
};
const FINER_DATA: Remedy = Remedy {
    live: "If the job is slow, run the agent on its hosts, or profile it.",
    recorded: "If the job was slow, profile it, or run the agent on its hosts.",
};

fn not_compared(snapshot: &Snapshot, job: &JobResult) -> (String, Remedy) {
    let has = |signal| job.signals.contains(&signal);
    let gpus = snapshot.gpus().count();
    if job.host_count == 1 && gpus > 1 && !has(Signal::Timings) {
        let summary = format!(
            "The host's {gpus} GPUs were compared with one another, and none is seen to hold the job up. These counters do not show who waits for whom."
        );
        (summary, if snapshot.is_sparse() { FINER_DATA } else { TIMINGS })
    } else if job.host_count == 1 && (job.gpu_count <= 1 || !has(Signal::Timings)) {
        ("There is one host, with no peers to compare it with.".into(), OTHER_HOSTS)
    } else if has(Signal::Timings) {
        (
            "Too few steps have been seen on ranks of the same role to compare them.".into(),
            MORE_STEPS,
        )
    } else if has(Signal::Gpu) && job.last_data_s - job.first_data_s < FIRST_MINUTE_S {
        ("The GPUs have not been seen at work for long enough to compare them.".into(), MORE_STEPS)
    } else if has(Signal::Gpu) {
        (
            "No GPU's counters show a fault, but they do not show who waits for whom.".into(),
            if snapshot.is_sparse() { FINER_DATA } else { TIMINGS },
        )
    } else {
        ("There are no timings and no GPU samples, so a slow GPU would not show.".into(), TIMINGS)
    }
}

/// Sets the job's verdict, summary and next step. `unseen_ranks` are in its groups and send nothing.
pub fn explain(snapshot: &Snapshot, reason: &Reason, job: &mut JobResult, unseen_ranks: usize) {
    let names =
        |members: &[usize]| some_of(members.iter().map(|&member| snapshot.name(member).into()));
    let measured = |host: &Decision| {
        let first = hosts::measured(&host.candidate).into_iter().next().unwrap_or_default();
        format!("On {}: {first}", snapshot.name(host.candidate.member))
    };
    let by = job.slowdown.map_or(String::new(), |cost| format!(" by {}", percent(cost as f32)));
    let shared_cause = "Look for a shared cause, such as power, cooling, storage or a change in the job. Replace nothing.";
    let silent = some_of(job.hosts_without_data.iter().cloned());
    let check_agents = SILENT_HOSTS.of(snapshot);
    let fabric =
        "Look at the fabric: switches, congestion and other jobs' traffic. Replace no host.";
    let (verdict, summary, next_step) = match reason {
        Reason::Hung(stop)
            if !stop.mismatched.is_empty()
                && f64::from(stop.seconds) < snapshot.config.hang_after_s =>
        {
            (
                Verdict::Hung,
                format!("The ranks' calls do not match. {}", hang::waiting(stop)),
                hang::next_step(stop),
            )
        }
        Reason::Hung(stop) => (
            Verdict::Hung,
            format!(
                "No collective has finished for {:.0} s. {}",
                stop.seconds,
                hang::waiting(stop)
            ),
            hang::next_step(stop),
        ),
        Reason::Waiting(stop) => (
            Verdict::Unknown,
            format!("{} That may still be a checkpoint.", hang::waiting(stop)),
            STACKS.of(snapshot),
        ),
        Reason::Straggler(suspect, decision) => {
            let (headline, next_step) = straggler(job, suspect, *decision);
            let also = match job.suspects.len() - 1 {
                0 => String::new(),
                others => format!(" Also suspected: {}.", count(others, "more host")),
            };
            (Verdict::Straggler, format!("{headline}{by}.{also}"), next_step)
        }
        Reason::SlowLinks(members) => (
            Verdict::Network,
            match members.len() {
                0 => format!(
                    "Slow transfers slow the job{by}. Each host in them also has a healthy link."
                ),
                _ => format!(
                    "Slow transfers slow the job{by}. The host behind them could be {}.",
                    names(members)
                ),
            },
            fabric,
        ),
        Reason::ByDesign(host) if host.rule == Some(Rule::FollowsRank) => (
            Verdict::Workload,
            format!(
                "A rank that was slow on another host is slow again, and slows the job{by}. {}",
                measured(host)
            ),
            "Look at that rank's work and data. Replace no host.",
        ),
        Reason::ByDesign(host) if host.rule == Some(Rule::JobPauses) => (
            Verdict::Workload,
            format!("One rank's pauses slow the job{by}. {}", measured(host)),
            "Collect garbage on all ranks at once, and save less often or in the background. Replace no host.",
        ),
        Reason::ByDesign(host) => (
            Verdict::Workload,
            format!(
                "Rank 0 has been late from the start, as logging makes it, and slows the job{by}. {}",
                measured(host)
            ),
            "Log or save less often, or in the background. Replace no host.",
        ),
        Reason::NotProven(host) => (
            Verdict::Unknown,
            format!(
                "A host may be slow, but there are too few steps to be sure. {}",
                measured(host)
            ),
            MORE_STEPS.of(snapshot),
        ),
        Reason::NotSeen(members) => (
            Verdict::Unknown,
            format!(
                "Nothing was found, but a straggler could be missed on {}: too few steps have been compared with other hosts', for how much they vary.",
                names(members)
            ),
            MORE_STEPS.of(snapshot),
        ),
        Reason::RanksNotSeen => (
            Verdict::Unknown,
            "No host that is seen holds the job up, but some of its ranks send no timings.".into(),
            TIMINGS.of(snapshot),
        ),
        Reason::Together(Incident { hosts, label, network, .. }) => {
            let place = label.as_ref().map_or(String::new(), |label| format!(" under {label}"));
            let summary = format!(
                "{hosts} of {} hosts{place} are slow together, and slow the job{by}.",
                job.host_count
            );
            if *network {
                (Verdict::Network, summary, fabric)
            } else {
                (Verdict::Widespread, summary, shared_cause)
            }
        }
        Reason::Slowed(Growth::Work) => (
            Verdict::Widespread,
            format!("All ranks compute for longer than they did, which slows the job{by}."),
            shared_cause,
        ),
        Reason::Slowed(Growth::Transfers) => (
            Verdict::Network,
            format!(
                "Transfers take longer than they did and slow the job{by}. No host stands out."
            ),
            fabric,
        ),
        Reason::Slowed(Growth::Imbalance) => (
            Verdict::Workload,
            format!(
                "The ranks' work has become uneven, which slows the job{by}. No host is always the late one."
            ),
            "Look at uneven batches, data loading and garbage collection. Replace no host.",
        ),
        Reason::Slowed(Growth::Unknown) if !job.hosts_without_data.is_empty() => (
            Verdict::Unknown,
            format!(
                "The job has slowed{by}, and may be waiting for a host that is not seen: {silent}."
            ),
            check_agents,
        ),
        Reason::Slowed(Growth::Unknown) => (
            Verdict::Unknown,
            format!("The job has slowed{by}, and this data cannot show why."),
            TIMINGS.of(snapshot),
        ),
        Reason::Shape(parts) => {
            let (what, next_step) = shape(*parts);
            let is_by_role = parts.heavy_role > parts.stalls.max(parts.rotating);
            let who = busiest_rank(snapshot).filter(|_| is_by_role).unwrap_or_default();
            let summary = format!("{what} slow the job{by}.{who} No host is at fault.");
            (Verdict::Workload, summary, next_step)
        }
        Reason::Healthy => (Verdict::Healthy, "No host holds the job up.".into(), "None."),
        Reason::NoData => (
            Verdict::Unknown,
            format!(
                "No data has come lately from {} of {} hosts: {silent}.",
                job.hosts_without_data.len(),
                job.host_count
            ),
            check_agents,
        ),
        Reason::NotCommunicating(silence) => (
            Verdict::Unknown,
            format!(
                "No collective has finished for {:.0} s, and no rank is known to wait in one.",
                silence.seconds
            ),
            STILL_TRAINING.of(snapshot),
        ),
        Reason::NotCompared => {
            let (summary, remedy) = not_compared(snapshot, job);
            (Verdict::Unknown, summary, remedy.of(snapshot))
        }
    };
    (job.verdict, job.summary, job.next_step) = (verdict, summary, next_step.into());
    if !job.hosts_without_data.is_empty()
        && !matches!(reason, Reason::NoData | Reason::Slowed(Growth::Unknown))
    {
        job.summary += &format!(" Not seen: {}.", count(job.hosts_without_data.len(), "host"));
    } else if unseen_ranks > 0 {
        job.summary += &format!(" Not seen: at least {}.", count(unseen_ranks, "rank"));
    }
}
