//! Why a rank is late, as its trace shows it.

use laggard_detect::result::{Cause, JobResult, LateRank, Suspect};

/// One thing is the cause of a rank's lateness if it makes up this share of it.
pub const MAIN_PART: f64 = 0.6;
pub const LOOK_AT_THE_LOADER: &str = "Look at that rank's data loader, its storage and the host's \
    CPUs. The GPU is not slow, so report no host.";
const LOOK_AT_THE_CPUS: &str = "Look for other processes on that host's CPUs, and for work that \
    only that rank does. If there is neither, test a migration.";

pub fn milliseconds(seconds: f64) -> String {
    let decimals = usize::from(seconds.abs() < 0.01);
    format!("{:.decimals$} ms", seconds * 1e3)
}

/// What makes up most of a rank's lateness, and that as a clause.
pub fn main_part(late: &LateRank) -> Option<(Cause, String)> {
    let split = late.split.as_ref()?;
    let parts = [
        (split.kernels_s, Cause::Gpu, "its GPU's kernels run"),
        (Some(split.data_loader_s), Cause::Input, "it waits for its data loader"),
        (split.idle_gpu_s, Cause::Cpu, "its GPU waits for its CPU"),
    ];
    let known =
        parts.into_iter().filter_map(|(seconds, cause, what)| Some((seconds?, cause, what)));
    let (seconds, cause, what) = known.max_by(|a, b| a.0.total_cmp(&b.0))?;
    let clause = format!("{what} {} longer than on its peers", milliseconds(seconds));
    (seconds >= MAIN_PART * late.late_s).then_some((cause, clause))
}

/// What the trace of a suspect's latest rank shows, unless a counter has shown a cause.
fn traced(suspect: &Suspect, late_ranks: &[LateRank]) -> Option<(u32, Cause, String)> {
    let late = late_ranks.iter().find(|late| late.host == suspect.host)?;
    let (cause, clause) = main_part(late).filter(|_| !suspect.physical_evidence)?;
    Some((late.rank?, cause, clause))
}

/// Gives suspects their causes. From the calls alone, any lateness within a step looks like compute.
pub fn give(job: &mut JobResult) {
    for suspect in &mut job.suspects {
        if let Some((rank, cause, clause)) = traced(suspect, &job.late_ranks) {
            suspect.cause = cause;
            suspect.evidence.push(format!("In each step of rank {rank}'s trace, {clause}."));
        }
    }
    let Some(worst) = job.suspects.first() else { return };
    let (rank, next_step, clause) = match traced(worst, &job.late_ranks) {
        Some((rank, Cause::Input, clause)) => (rank, LOOK_AT_THE_LOADER, clause),
        Some((rank, Cause::Cpu, clause)) => (rank, LOOK_AT_THE_CPUS, clause),
        _ => return,
    };
    let by = job.slowdown.map_or(String::new(), |cost| format!(" by {:.0}%", 100.0 * cost));
    job.summary =
        format!("Rank {rank} on {} slows the job{by}. In each step {clause}.", worst.host);
    job.next_step = next_step.into();
}
