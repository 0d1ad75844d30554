//! Runs a probe on a drained node.
//!
//! Slurm starts nothing on a drained node, so the node is resumed inside a reservation that only
//! the probe's job is in. The reservation never ends by itself: if the analyzer dies, users' jobs
//! still stay off the node.

use super::hostlist;
use super::job::{self, Job};
use super::node::{self, Node};
use super::partition;
use super::reservation::{self, Reservation};
use super::tools::{Tools, unreadable};
use crate::PROBE_PEERS;
use crate::command::plain_name;
use laggard_cases_core::outside::{ActionError, Placement, ProbeJob};

/// `MAINT` keeps off the jobs of other reservations too. `FLEX` lets the job add sound nodes from
/// outside, so that none of those has to be set aside.
const FLAGS: &str = "Flags=MAINT,FLEX,IGNORE_JOBS";
/// A node that is frozen would keep `srun` waiting after the others have finished.
const SRUN: [&str; 3] = ["srun", "--kill-on-bad-exit=0", "--wait=60"];
/// So many ids fit in one argument.
const JOBS_AT_ONCE: usize = 1000;

/// Of its job and its reservation.
fn name(probe: &ProbeJob) -> Result<String, ActionError> {
    Ok(format!("laggard-probe-{}", plain_name(&probe.run)?))
}

/// Anyone can give a job any name, so only the analyzer's own count.
async fn find(tools: &Tools, name: &str) -> Result<Option<Job>, ActionError> {
    match job::list(tools, &["--me", "--name", name]).await?.first() {
        Some(id) => Job::read(tools, id).await,
        None => Ok(None),
    }
}

/// Each step is skipped, or does no harm, if it has been done.
pub(super) async fn start(tools: &Tools, probe: &ProbeJob) -> Result<(), ActionError> {
    let (name, host) = (name(probe)?, plain_name(&probe.host)?);
    let node = Node::read(tools, host).await?;
    let node = node.ok_or_else(|| ActionError::Refused(format!("Slurm has no node {host}")))?;
    if let Some(reason) = node.reason.as_ref().filter(|_| !node.is_marked()) {
        return Err(ActionError::Refused(format!(
            "someone else keeps {host} out of service: {reason}"
        )));
    }
    let mut reservations = Reservation::list(tools).await?;
    reservations.retain(|it| it.begins_within(probe.timeout_s));
    // Its jobs could start on the resumed node.
    let is_rival =
        |it: &&Reservation| it.name != name && it.has_flag("MAINT") && it.nodes.contains(host);
    if let Some(rival) = reservations.iter().find(is_rival) {
        return Err(ActionError::NoSpare(format!(
            "{host} is in the maintenance reservation {}",
            rival.name
        )));
    }
    let job = match find(tools, &name).await? {
        Some(job) => job,
        None => submit(tools, probe, &node, &reservations).await?,
    };
    if !job.is_queued() {
        return Ok(());
    }
    let reservation = format!("ReservationName={name}");
    if reservations.iter().all(|it| it.name != name) {
        let (user, nodes) = (format!("Users={}", job.user_id), format!("Nodes={host}"));
        let settings = [&*reservation, &user, &nodes, "StartTime=now", "Duration=UNLIMITED", FLAGS];
        tools.scontrol(&[&["create", "reservation"][..], &settings].concat()).await?;
    }
    job.update(tools, &[&reservation]).await?;
    node::resume(tools, host).await?;
    tools.scontrol(&["release", &job.target]).await
}

/// Queues the job, held. Slurm chooses the sound nodes, so the job gets some on a busy cluster too.
async fn submit(
    tools: &Tools,
    probe: &ProbeJob,
    node: &Node,
    reservations: &[Reservation],
) -> Result<Job, ActionError> {
    let (name, host) = (name(probe)?, &probe.host);
    let is_fit = |peer: &String| {
        peer != host
            && !probe.unfit_peers.contains(peer)
            && reservations.iter().all(|it| it.nodes.contains(host) || !it.nodes.contains(peer))
    };
    for partition in node.partitions() {
        let members = partition::members(tools, partition).await?;
        let Some(suspect) = members.get(host) else { continue };
        let (peers, others): (Vec<_>, Vec<_>) =
            members.iter().partition(|(peer, member)| is_fit(peer) && member.is_like(suspect));
        if peers.iter().all(|(_, peer)| peer.reason.is_some()) {
            continue;
        }
        // Where none is free, one comes sooner than two.
        let peers = peers.iter().filter(|(_, peer)| peer.is_free()).count().clamp(1, PROBE_PEERS);
        let excluded =
            Vec::from_iter(others.into_iter().map(|it| it.0.clone()).filter(|it| it != host));
        let words = SRUN.into_iter().chain(probe.command.iter().map(String::as_str));
        let script = shlex::try_join(words)
            .map_err(|error| ActionError::Refused(format!("cases.probe_command: {error}")))?;
        let mut options = vec![
            format!("--job-name={name}"),
            format!("--partition={partition}"),
            format!("--nodelist={host}"),
            format!("--nodes={}", 1 + peers),
            format!("--time={}", (probe.timeout_s / 60.0).ceil()),
            format!("--wrap=exec {script}"),
        ];
        options.extend(
            (!excluded.is_empty()).then(|| format!("--exclude={}", hostlist::compress(&excluded))),
        );
        options.extend(suspect.gpu_count().map(|count| format!("--gres=gpu:{count}")));
        let fixed = [
            "--parsable",
            "--hold",
            "--ntasks-per-node=1",
            "--exclusive",
            "--mem=0",
            "--no-requeue",
            "--chdir=/",
            "--output=/dev/null",
        ];
        let printed =
            tools.sbatch(fixed.into_iter().chain(options.iter().map(String::as_str))).await?;
        // The cluster's name may follow the id.
        let id = printed.trim().split(';').next().unwrap_or_default();
        return Job::read(tools, id).await?.ok_or_else(|| unreadable("sbatch", &printed));
    }
    Err(ActionError::NoSpare(format!("no partition of {host} has a healthy node like it")))
}

pub(super) async fn watch(tools: &Tools, probe: &ProbeJob) -> Result<Placement, ActionError> {
    Ok(Job::placement(find(tools, &name(probe)?).await?))
}

/// The drain is back before the reservation goes.
pub(super) async fn end(tools: &Tools, probe: &ProbeJob) -> Result<(), ActionError> {
    let name = name(probe)?;
    let is_reserved = Reservation::list(tools).await?.iter().any(|it| it.name == name);
    if is_reserved && Node::read(tools, &probe.host).await?.is_some() {
        node::drain(tools, &probe.host, probe.case).await?;
    }
    if let Some(job) = find(tools, &name).await? {
        tools.ask("scancel", &[&job.target]).await?;
    }
    reservation::delete(tools, None, |it| it == name).await?;
    release_shut_out_jobs(tools, &probe.host).await
}

/// Slurm holds a queued job for `BadConstraints` if the probe took a node that it needs out of its
/// reservation, and leaves it so. It holds again any that cannot run for another reason.
async fn release_shut_out_jobs(tools: &Tools, host: &str) -> Result<(), ActionError> {
    for reservation in Reservation::list(tools).await?.iter().filter(|it| it.nodes.contains(host)) {
        let own = format!("--reservation={}", reservation.name);
        let listing = tools
            .ask(
                "squeue",
                &["--noheader", "--all", "--array", "--states=PENDING", &own, "--format=%i|%r"],
            )
            .await?;
        let held = Vec::from_iter(
            listing.lines().filter_map(|line| line.trim().strip_suffix("|BadConstraints")),
        );
        for ids in held.chunks(JOBS_AT_ONCE) {
            tools.scontrol(&["release", &ids.join(",")]).await?;
        }
    }
    Ok(())
}
