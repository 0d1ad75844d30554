//! Verdicts as plain sentences, with what to do next.

use super::{count, percent};
use crate::decision::Incident;
use crate::decision::verdict::Reason;
use crate::impact::Shape;
use crate::measure::pace::Growth;
use crate::result::{Cause, JobResult, MissingRank, Signal, Verdict};

fn missing(ranks: &[MissingRank]) -> String {
    let name = |missing: &MissingRank| match (missing.rank, missing.pid) {
        (Some(rank), _) => format!("rank {rank} on {}", missing.host),
        (None, pid) => format!("process {} on {}", pid.unwrap_or(0), missing.host),
    };
    let names = ranks.iter().take(3).map(name).collect::<Vec<_>>().join(", ");
    match ranks.len() {
        0 => "every rank that can be seen has arrived".into(),
        1..=3 => format!("{names} never arrived"),
        all => format!("{names} and {} more never arrived", all - 3),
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

fn not_compared(job: &JobResult) -> (String, &'static str) {
    let has = |signal| job.signals.contains(&signal);
    let add_timings = "Give the agents collective timings, for example through the NCCL plugin.";
    let wait = "Wait for a minute of steps. If this lasts, check that every rank's data arrives.";
    if job.host_count == 1 && (job.gpu_count <= 1 || !has(Signal::Timings)) {
        (
            "There is one host, with no peers to compare it with.".into(),
            "Run the agent on the job's other hosts, if it has any.",
        )
    } else if has(Signal::Timings) {
        ("Too few steps have been seen on ranks of the same role to compare them.".into(), wait)
    } else if has(Signal::Gpu) && job.last_data_s - job.first_data_s < 60.0 {
        ("The GPUs have not been seen at work for long enough to compare them.".into(), wait)
    } else if has(Signal::Gpu) {
        (
            "No GPU's counters show a fault, but they do not show who waits for whom.".into(),
            add_timings,
        )
    } else {
        (
            "There are no timings and no GPU samples, so a slow GPU would not show.".into(),
            add_timings,
        )
    }
}

/// Sets the job's verdict, summary and next step. `unseen_ranks` are in its groups and send nothing.
pub fn explain(reason: &Reason, job: &mut JobResult, unseen_ranks: usize) {
    let by = job.slowdown.map_or(String::new(), |cost| format!(" by {}", percent(cost as f32)));
    let shared_cause = "Look for a shared cause, such as power, cooling, storage or a change in the job. Replace nothing.";
    let fabric =
        "Look at the fabric: switches, congestion and other jobs' traffic. Replace no host.";
    let (verdict, summary, next_step) = match reason {
        Reason::Hung(silence) => (
            Verdict::Hung,
            format!(
                "No collective has finished for {:.0} s, and {}.",
                silence.seconds,
                missing(&silence.missing)
            ),
            "Dump the stacks of the ranks that never arrived, then restart the job. Report no host.",
        ),
        Reason::Straggler(suspect, excess) => {
            let how = match (excess, suspect.cause) {
                (Some((excess, peers)), cause) => {
                    let verb = if cause == Cause::Cpu { "takes" } else { "computes" };
                    format!("{verb} {} longer than its {}", percent(*excess), count(*peers, "peer"))
                }
                (None, Cause::Network) => "has a degraded network link".into(),
                (None, Cause::Gpu) => "has a degraded GPU".into(),
                (None, _) => "keeps its peers waiting".into(),
            };
            let others = job.suspects.len() - 1;
            let also = if others > 0 {
                format!(" Also suspected: {}.", count(others, "more host"))
            } else {
                String::new()
            };
            let next_step = "Test a migration: move the job off the suspects, and report them only if its speed returns.";
            (
                Verdict::Straggler,
                format!("{} {how} and slows the job{by}.{also}", suspect.host),
                next_step,
            )
        }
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
        Reason::Slowed(Growth::Unknown) => (
            Verdict::Unknown,
            format!("The job has slowed{by}, and this data cannot show why."),
            "Give the agents collective timings from every rank, for example through the NCCL plugin.",
        ),
        Reason::Shape(parts) => {
            let (what, next_step) = shape(*parts);
            (Verdict::Workload, format!("{what} slow the job{by}. No host is at fault."), next_step)
        }
        Reason::Healthy => (Verdict::Healthy, "No host holds the job up.".into(), "None."),
        Reason::NoData => (
            Verdict::Unknown,
            format!(
                "No data has come lately from {} of {} hosts.",
                job.hosts_without_data.len(),
                job.host_count
            ),
            "Check the agents on those hosts, and their way to the analyzer.",
        ),
        Reason::NotCommunicating(silence) => (
            Verdict::Unknown,
            format!(
                "No collective has finished for {:.0} s, and no rank is known to wait in one.",
                silence.seconds
            ),
            "Check whether the job has finished training, and that its timings still arrive.",
        ),
        Reason::NotCompared => {
            let (summary, next_step) = not_compared(job);
            (Verdict::Unknown, summary, next_step)
        }
    };
    (job.verdict, job.summary, job.next_step) = (verdict, summary, next_step.into());
    if !job.hosts_without_data.is_empty() && !matches!(reason, Reason::NoData) {
        job.summary += &format!(" Not seen: {}.", count(job.hosts_without_data.len(), "host"));
    } else if unseen_ranks > 0 {
        job.summary += &format!(" Not seen: at least {}.", count(unseen_ranks, "rank"));
    }
}
