//! Whatever weakens an answer, as sentences.

use super::{count, some_of};
use crate::measure::gpu_time::own_share::SAMPLED_GPUS;
use crate::measure::ranks::Timings;
use crate::model::Snapshot;
use crate::model::peers::Work;
use crate::namesakes::shared_name;
use crate::result::JobResult;
use crate::window::MemberWindow;
use crate::window::devices::gpu;
use crate::window::rank::RankWindow;
use laggard_telemetry::report::Untimed;

pub fn list(
    snapshot: &Snapshot,
    timings: &Timings,
    job: &JobResult,
    unseen_ranks: usize,
) -> Vec<String> {
    let hosts_with = |test: &dyn Fn(&RankWindow) -> bool| {
        let passes = |(_, host): &(usize, &MemberWindow)| host.ranks.iter().any(test);
        some_of(snapshot.members().filter(passes).map(|(_, host)| host.host.name.clone()))
    };
    let lacks_places = |rank: &RankWindow| rank.tracks.iter().any(|track| track.layout == 0);
    let is_untimed = snapshot.job.has_untimed_ranks();
    let untimed = |why: Option<Untimed>| {
        hosts_with(&|rank| is_untimed && Untimed::try_from(rank.untimed).ok() == why)
    };
    let by_counters = "so timings are left out, this rests on GPU and network counters alone, \
                       and a hang would not show";
    let names = snapshot.members().map(|(_, host)| &host.host.name);
    let by_hosts = [
        (
            some_of(names.filter(|name| shared_name(name).is_some()).cloned()),
            "Other machines' agents give the same host name as",
            "so they are kept apart by their hardware, under names that no scheduler knows: \
             give each agent its own --host",
        ),
        (untimed(Some(Untimed::StaleTimes)), "NCCL gives untrusted, stale times on", by_counters),
        (untimed(Some(Untimed::UnseenCalls)), "Some calls run unseen on", by_counters),
        (
            untimed(Some(Untimed::SourceOff)),
            "The NCCL plugin or the PyTorch hook has turned itself off on",
            by_counters,
        ),
        (untimed(None), "Calls cannot be timed on", by_counters),
        (
            some_of(job.hosts_without_data.iter().cloned()),
            "No data has come lately from",
            "so a straggler there would not show",
        ),
        (
            hosts_with(&|rank| rank.lossy),
            "Calls were lost on",
            "so some steps there are mended or left out",
        ),
        (
            hosts_with(&lacks_places),
            "Agents do not say where in a step the time goes on",
            "so overlap may overstate lateness there: upgrade them",
        ),
        (
            hosts_with(&|rank| !rank.durations.is_empty()),
            "Calls have no start times on",
            "so there is no step time, and overlap may overstate lateness",
        ),
    ];
    let by_hosts = by_hosts.into_iter().filter(|(hosts, ..)| !hosts.is_empty());
    let mut warnings: Vec<String> =
        by_hosts.map(|(hosts, what, so)| format!("{what} {hosts}, {so}.")).collect();
    if unseen_ranks > 0 {
        warnings.push(format!(
            "The job's groups have at least {} more than send timings.",
            count(unseen_ranks, "rank")
        ));
    }
    warnings.extend(sparse_readings(snapshot));
    if timings.sound().any(|group| group.group.work == Work::Unequal) {
        warnings.push("Some hosts have no replica, so one that was slow from the start would pass for a heavy stage.".into());
    }
    if snapshot
        .job
        .restarted_s
        .is_some_and(|time_s| snapshot.now_s - time_s < snapshot.config.window_s)
    {
        warnings.push("The job's processes restarted within this attempt, and only the time since then is judged.".into());
    }
    warnings
}

/// What readings as far apart as dcgm-exporter's cannot show, and the fields that would help.
fn sparse_readings(snapshot: &Snapshot) -> Option<String> {
    /// Each column, its field, and what that adds.
    const FIELDS: [(usize, &str, &str); 3] = [
        (gpu::SM_ACTIVE, "DCGM_FI_PROF_SM_ACTIVE", "a GPU that is slow at a normal clock"),
        (gpu::THERMAL, "DCGM_FI_DEV_CLOCKS_EVENT_REASONS", "why a clock is low"),
        (gpu::PCIE_WIDTH, "DCGM_FI_DEV_PCIE_LINK_WIDTH", "a narrow PCIe link"),
    ];
    if !snapshot.is_sparse() || snapshot.ranks().next().is_some() {
        return None;
    }
    let is_read = |column| {
        let gpus = snapshot.gpus().take(SAMPLED_GPUS);
        gpus.flat_map(|(_, gpu)| gpu.series.column(&snapshot.buckets, column))
            .any(|it| !it.is_nan())
    };
    let lacking = FIELDS.iter().filter(|(column, ..)| !is_read(*column));
    let lacking = some_of(lacking.map(|(_, field, what)| format!("{field} for {what}")));
    let advice =
        if lacking.is_empty() { lacking } else { format!(" In dcgm-exporter, turn on {lacking}.") };
    Some(format!(
        "The GPUs are read seldom, which shows no steps, no hang and no short fault.{advice}"
    ))
}
