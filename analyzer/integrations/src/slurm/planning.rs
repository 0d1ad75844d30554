//! Finds out, changing nothing, whether a job can be moved and how.

use super::hostlist;
use super::job::{self, Job, ended};
use super::partition::Partition;
use super::plan::{Plan, Steering};
use super::power::PowerSaving;
use super::reservation::{self, Reservation};
use super::tools::{Tools, field};
use laggard_cases_core::outside::ActionError;
use std::collections::BTreeSet;

pub(super) async fn plan(
    tools: &Tools,
    id: &str,
    suspects: &[String],
    earlier: Option<Plan>,
) -> Result<Plan, ActionError> {
    let job = Job::read(tools, id).await?.ok_or_else(|| ended(id))?;
    let keep: Vec<_> = job.nodes.iter().filter(|node| !suspects.contains(node)).cloned().collect();
    let lists = [&job.required, &job.excluded].map(|hosts| hostlist::compress(hosts));
    let (kept, [required, excluded]) = match earlier.as_ref().filter(|plan| plan.pins(&job)) {
        Some(earlier) => (Some(lists[0].clone()), earlier.owners_lists()),
        None => (None, lists),
    };
    let by_hand = |why: &str| ActionError::Manual {
        reason: format!("job {id} cannot be requeued elsewhere, because {why}"),
        step: format!(
            "Have its owner stop job {id} and submit it again with `--nodelist={} --exclude={}`. \
             Laggard judges the move.",
            hostlist::compress(&keep),
            suspects.join(",")
        ),
    };
    if let Some(why) = job.immovable {
        return Err(by_hand(why));
    }
    if suspects.iter().any(|host| members(&required).contains(host)) {
        return Err(by_hand("it requires that host by name"));
    }

    let partition = Partition::read(tools, &job.partition).await?;
    let mut reservations = Reservation::list(tools).await?;
    reservations.retain(|it| !reservation::is_for(&it.name, id));
    let own = own_reservation(id, &job, &reservations).map_err(by_hand)?;
    let closed: Vec<_> = reservations.iter().filter(|it| it.shuts_out(&job, own)).collect();
    check_return(id, &job, &keep, &partition, &closed)?;

    let unwanted = members(&excluded);
    let spares = partition.spares(&job, suspects, |node| {
        !unwanted.contains(node)
            && own.is_none_or(|own| !own.confines() || own.nodes.contains(node))
            && !closed.iter().any(|it| it.nodes.contains(node))
    })?;
    let steering = match own {
        None => Steering::Reservation,
        Some(own) => {
            check_no_rival(tools, &job, own).await?;
            let takes_list =
                !partition.has_blocks() || job::is_one_segment(tools, id, job.nodes.len()).await?;
            if takes_list { Steering::RequiredNodes } else { Steering::DrainOnly }
        }
    };

    let power = PowerSaving::read(tools).await?;
    let mut powered = Vec::new();
    if power.applies_to(&partition.record) {
        // What an earlier move excluded is not the site's wish, and is taken back with this one.
        let ours = earlier.map(|earlier| members(&earlier.powered)).unwrap_or_default();
        let theirs = &power.excluded() - &ours;
        powered.extend(
            job.nodes.iter().chain(&spares).filter(|node| !theirs.contains(*node)).cloned(),
        );
    }
    let power_obstacle = power.obstacle().filter(|_| !powered.is_empty()).map(String::from);
    let powered =
        if power_obstacle.is_some() { String::new() } else { hostlist::compress(&powered) };
    let keep = hostlist::compress(&keep);
    Ok(Plan { required, excluded, keep, kept, steering, spares, powered, power_obstacle })
}

fn members(list: &str) -> BTreeSet<String> {
    hostlist::expand(list).into_iter().flatten().collect()
}

/// The reservation that the job runs in, other than Laggard's.
fn own_reservation<'a>(
    id: &str,
    job: &Job,
    reservations: &'a [Reservation],
) -> Result<Option<&'a Reservation>, &'static str> {
    let name = job.reservation.as_ref().filter(|name| !reservation::is_for(name, id));
    let find = |name: &String| reservations.iter().find(|it| it.name == *name);
    name.map(|name| find(name).ok_or("Slurm does not list its reservation")).transpose()
}

/// Checks that the job would get the nodes that it keeps back, as they are.
fn check_return(
    id: &str,
    job: &Job,
    keep: &[String],
    partition: &Partition,
    closed: &[&Reservation],
) -> Result<(), ActionError> {
    let name = &job.partition;
    let refuse = |why: String, step: String| {
        Err(ActionError::Manual {
            reason: format!("job {id} would not get its other nodes back, because {why}"),
            step,
        })
    };
    // Each node was marked for it when the job started, so no setting can undo that now.
    if field(&partition.record, "PowerDownOnIdle") == Some("YES") {
        return refuse(
            format!("partition {name} has PowerDownOnIdle, and powers them all down when it stops"),
            "Run the job in a partition without PowerDownOnIdle and test it there, or approve the \
             case on its evidence with --unconfirmed."
                .into(),
        );
    }
    if let Some(state @ ("DOWN" | "INACTIVE")) = field(&partition.record, "State") {
        return refuse(
            format!("partition {name} is {state}"),
            format!("Run `scontrol update PartitionName={name} State=UP`, and test again."),
        );
    }
    for node in keep {
        let reason = partition.nodes.get(node).map(|node| node.reason.as_deref());
        if let Some(reason) = reason.unwrap_or(Some("it has left the partition")) {
            return refuse(
                format!("{node} takes no new job: {reason}"),
                format!("Put {node} back in service, and test again."),
            );
        }
        if let Some(Reservation { name, .. }) = closed.iter().find(|it| it.nodes.contains(node)) {
            return refuse(
                format!("reservation {name} takes {node} before a new run's time limit would end"),
                format!(
                    "Shorten the job's TimeLimit or wait until {name} has ended, and test again."
                ),
            );
        }
    }
    Ok(())
}

/// Laggard cannot reserve nodes within a reservation, so it waits until no other job wants them.
async fn check_no_rival(tools: &Tools, job: &Job, own: &Reservation) -> Result<(), ActionError> {
    // In these cases a job need not ask for the reservation to get the nodes.
    let filter = match own.has_flag("MAGNETIC") || !own.confines() {
        true => format!("--partition={}", job.partition),
        false => format!("--reservation={}", own.name),
    };
    match job::list(tools, &["--states=PENDING", &filter]).await?.first() {
        Some(rival) => Err(ActionError::NoSpare(format!(
            "job {rival} is queued, and Laggard cannot keep it off the nodes of a job in reservation {}",
            own.name
        ))),
        None => Ok(()),
    }
}
