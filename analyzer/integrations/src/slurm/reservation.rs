//! Reservations: the site's, and the one that keeps a job's nodes for it while it restarts.

use super::hostlist;
use super::job::Job;
use super::tools::{Tools, field, unreadable};
use jiff::SignedDuration;
use jiff::civil::DateTime;
use laggard_cases_core::outside::ActionError;
use laggard_detect::result::JobKey;
use std::collections::BTreeSet;

/// How long Laggard's reservation lasts if nothing deletes it. It must outlast a slow epilog.
pub(super) const MINUTES: i64 = 30;
/// `FLEX` has the job prefer the reserved nodes to all others, whatever their `Weight`
/// (`_set_sched_weight` in Slurm's `node_scheduler.c`), and lets it outlive the reservation.
/// Without `NO_HOLD_JOBS_AFTER`, a job that is still queued when that ends is held.
const FLAGS: &str = "Flags=FLEX,IGNORE_JOBS,NO_HOLD_JOBS_AFTER";

pub(super) struct Reservation {
    pub name: String,
    pub nodes: BTreeSet<String>,
    start: Option<DateTime>,
    flags: String,
}

impl Reservation {
    pub async fn list(tools: &Tools) -> Result<Vec<Reservation>, ActionError> {
        let listing = tools.ask("scontrol", &["--oneliner", "show", "reservations"]).await?;
        let parse = |line: &str| {
            let nodes = hostlist::expand(field(line, "Nodes").unwrap_or_default())?;
            Some(Reservation {
                name: field(line, "ReservationName")?.into(),
                nodes: BTreeSet::from_iter(nodes),
                start: field(line, "StartTime")?.parse().ok(),
                flags: field(line, "Flags").unwrap_or_default().into(),
            })
        };
        let records = listing.lines().filter(|line| line.starts_with("ReservationName="));
        records.map(|line| parse(line).ok_or_else(|| unreadable("scontrol", line))).collect()
    }

    pub fn has_flag(&self, flag: &str) -> bool {
        self.flags.split(',').any(|set| set == flag)
    }

    /// Whether its jobs run on its nodes alone. One of licences has no nodes.
    pub fn confines(&self) -> bool {
        !self.nodes.is_empty() && !self.has_flag("FLEX") && !self.has_flag("ANY_NODES")
    }

    /// Whether it has begun, or will in the time that a job takes to start and then to run.
    pub fn begins_within(&self, run_s: f64) -> bool {
        let wait = SignedDuration::from_secs(60 * MINUTES + run_s as i64);
        self.start
            .is_none_or(|start| start < jiff::ZonedDateTime::now().datetime().saturating_add(wait))
    }

    /// Whether it would keep a restarted job, which runs in `own`, off its nodes. A job starts only
    /// where its whole time limit fits, and a requeue starts that limit afresh.
    pub fn shuts_out(&self, job: &Job, own: Option<&Reservation>) -> bool {
        let is_exempt = own.is_some_and(|own| {
            own.name == self.name
                || own.has_flag("MAINT")
                || own.has_flag("OVERLAP") && !self.has_flag("MAINT")
        });
        let latest_end =
            job.end_if_restarted.map(|end| end.saturating_add(SignedDuration::from_mins(MINUTES)));
        !is_exempt && self.start.zip(latest_end).is_none_or(|(start, end)| start < end)
    }
}

/// The name of Laggard's reservation for the move of one attempt.
pub(super) fn name(job: &JobKey) -> String {
    format!("{}{}", prefix(&job.id), job.attempt)
}

fn prefix(id: &str) -> String {
    format!("laggard-job-{id}-")
}

/// Whether Laggard made a reservation for this job, in any attempt.
pub(super) fn is_for(name: &str, id: &str) -> bool {
    name.starts_with(&prefix(id))
}

/// Reserves nodes for a running job. Its owner's other jobs get them only by asking for the
/// reservation.
pub(super) async fn create(
    tools: &Tools,
    key: &JobKey,
    job: &Job,
    nodes: &str,
) -> Result<(), ActionError> {
    // One that an earlier try or an earlier move has left may be about to end, or hold other nodes.
    delete(tools, Some(job), |name| is_for(name, &key.id)).await?;
    let name = format!("ReservationName={}", name(key));
    let (user, nodes) = (format!("Users={}", job.user_id), format!("Nodes={nodes}"));
    let duration = format!("Duration={MINUTES}");
    let arguments =
        ["create", "reservation", &name, &user, &nodes, "StartTime=now", &duration, FLAGS];
    tools.scontrol(&arguments).await?;
    job.update(tools, &[&name]).await
}

/// Deletes the reservations that are `chosen`. Slurm refuses that while a job is in one.
pub(super) async fn delete(
    tools: &Tools,
    job: Option<&Job>,
    chosen: impl Fn(&str) -> bool,
) -> Result<(), ActionError> {
    if let Some(job) = job.filter(|job| job.reservation.as_deref().is_some_and(&chosen)) {
        job.update(tools, &["ReservationName="]).await?;
    }
    for Reservation { name, .. } in Reservation::list(tools).await? {
        if chosen(&name) {
            tools.scontrol(&["delete", &format!("ReservationName={name}")]).await?;
        }
    }
    Ok(())
}
