//! What matching the ranks' calls one by one has shown, and which verdicts that cannot bear.

use super::causes::{self, LOOK_AT_THE_LOADER, MAIN_PART, main_part, milliseconds};
use super::withdraw;
use crate::error::some_of;
use crate::waits::Lateness;
use foldhash::HashMap;
use laggard_detect::result::{Cause, JobResult, LateRank, Verdict};

/// With fewer steps than this, a rank that is always last may not stand out from chance.
pub const ENOUGH_STEPS: usize = 20;
/// Quick steps are judged a few at a time, so they must also fill this long. A margin.
const ENOUGH_S: f64 = 10.0;
/// `healthy` claims that a rank which is late by this share of a step would have been named.
const PLAINLY_LATE: f64 = 0.1;
const MORE_STEPS: &str = "Profile 20 or more steps on every rank, and 10 s or more of them, as with schedule(active=30).";

#[derive(Default)]
pub struct Profile {
    pub lateness: Lateness,
    /// How many steps a profiler marked.
    pub steps: Option<usize>,
    pub step_s: Option<f64>,
    /// The length of a trace that marks no steps. Its lateness is then that of all this time.
    pub unmarked_s: Option<f64>,
    /// Whether the GPUs' own work is seen, so that a call behind which they compute is no wait.
    pub has_kernels: bool,
    pub uneven_kernel: Option<UnevenKernel>,
    /// Whether the calls may not be the same ones on all ranks.
    pub is_unmatched: bool,
    /// Whether different stages of a pipeline may have been taken for peers.
    pub lacks_stages: bool,
    pub lacks_hosts: bool,
    pub lacks_ranks: bool,
}

/// A kernel of no known library that takes far longer on some ranks, as one that waits would.
pub struct UnevenKernel {
    /// By rank, its share of the trace's time, less the least that any rank has.
    pub excess: HashMap<u32, f64>,
}

/// A summary and a next step, in place of a verdict.
type Doubt = (String, &'static str);

impl Profile {
    pub(super) fn complete(&self, job: &mut JobResult) {
        job.step_time_s = job.step_time_s.or(self.step_s);
        job.late_ranks = self.late_ranks(job);
        causes::give(job);
        let spared =
            job.late_ranks.first().filter(|it| job.why(&it.host).rule == "first_rank_logs");
        let spared_for = spared.and_then(main_part).map(|(cause, _)| cause);
        if let Some((summary, next_step)) = self.doubt(job, spared_for) {
            withdraw(job, summary, next_step);
        } else if job.verdict == Verdict::Workload && spared_for == Some(Cause::Input) {
            (job.summary, job.next_step) = (self.who_waits(job), LOOK_AT_THE_LOADER.into());
        }
    }

    fn is_short(&self) -> bool {
        self.steps.is_some_and(|steps| steps < ENOUGH_STEPS)
    }

    /// Without kernels, a call that overlaps compute passes for waiting. The detector allows for
    /// that, so its sizes stand once it has seen enough steps.
    fn late_ranks(&self, job: &JobResult) -> Vec<LateRank> {
        let mut own = self.lateness.ranks.clone();
        if let Some((whole_s, step_s)) = self.unmarked_s.zip(job.step_time_s) {
            own.iter_mut().for_each(|late| scale(late, (step_s / whole_s).min(1.0)));
        }
        let is_better = self.steps.is_some() && (self.has_kernels || self.is_short());
        if is_better || job.late_ranks.is_empty() {
            return own;
        }
        let detailed = |late: &LateRank| match own.iter().find(|own| own.rank == late.rank) {
            Some(own) => {
                LateRank { waited_in: own.waited_in.clone(), split: own.split, ..late.clone() }
            }
            None => late.clone(),
        };
        job.late_ranks.iter().map(detailed).collect()
    }

    /// `spared_for` is why rank 0 is late, if the detector has put that down to its logging.
    fn doubt(&self, job: &JobResult, spared_for: Option<Cause>) -> Option<Doubt> {
        let worst = job.late_ranks.first();
        let is_plain = worst.is_some_and(|worst| is_plain(worst.late_s, job));
        let is_brief = self.steps.is_some() && job.last_data_s - job.first_data_s < ENOUGH_S;
        let and = |more: &str| format!("{} {more}", self.who_waits(job));
        Some(match job.verdict {
            _ if self.is_unmatched => (
                "The ranks' calls cannot be matched with one another's.".into(),
                "Profile the same steps on every rank, and fewer.",
            ),
            Verdict::Straggler | Verdict::Healthy if self.may_wait_unseen(job) => (
                "Some ranks may wait in a kernel that passes for compute, so the others' waits do not show who is slow.".into(),
                "Find out whether the kernel in the warning communicates. If it does, the rank on which it is shortest is the late one.",
            ),
            Verdict::Straggler | Verdict::Widespread if self.lacks_stages => (
                and("The traces do not say which ranks are one stage, so that may be a stage with more work."),
                "Compare that rank with those of its own stage, or profile with NCCL and a PyTorch that names each call's group.",
            ),
            Verdict::Widespread if self.lacks_hosts && worst.is_some() => {
                (together(job), "Find the hosts of those ranks. If that is one host, test it.")
            }
            Verdict::Workload if is_plain && spared_for == Some(Cause::Gpu) => (
                and("That is a slow GPU, or work that only rank 0 does."),
                "Give rank 0 another GPU, and see whether the delay moves.",
            ),
            Verdict::Healthy if self.lacks_ranks => (
                "No rank that is recorded holds the job up, but not every rank is.".into(),
                "Give the files of every rank.",
            ),
            Verdict::Healthy if is_plain && !self.is_short() => (
                and("That does not show a slow host."),
                "Look for what that rank does and its peers do not, such as loading data or collecting garbage.",
            ),
            Verdict::Healthy if is_plain => (and(&self.too_few(job)), MORE_STEPS),
            Verdict::Unknown if job.gpu_count < 2 => return None,
            Verdict::Unknown if self.is_short() || is_brief => (and(&self.too_few(job)), MORE_STEPS),
            Verdict::Unknown if self.steps.is_some() && is_plain => (and(&job.summary), MORE_STEPS),
            _ => return None,
        })
    }

    /// Whether an uneven kernel could hide a straggler, or explains a suspect's lateness.
    fn may_wait_unseen(&self, job: &JobResult) -> bool {
        let Some(UnevenKernel { excess, .. }) = &self.uneven_kernel else { return false };
        let is_explained = |late: &LateRank| {
            let share = late.rank.and_then(|rank| excess.get(&rank));
            share
                .zip(job.step_time_s)
                .is_some_and(|(it, step_s)| it * step_s >= MAIN_PART * late.late_s)
        };
        let is_suspect = |late: &&LateRank| job.suspects.iter().any(|it| it.host == late.host);
        job.suspects.is_empty() || job.late_ranks.iter().filter(is_suspect).any(is_explained)
    }

    fn too_few(&self, job: &JobResult) -> String {
        let steps = match self.steps {
            Some(1) => "One step is".into(),
            Some(steps) => format!("{steps} steps are"),
            None => "The steps are".into(),
        };
        let claim = if job.late_ranks.is_empty() { "say more" } else { "accuse its host" };
        format!("{steps} too little to {claim}.")
    }

    fn who_waits(&self, job: &JobResult) -> String {
        let longest = self.lateness.longest_wait.filter(|&(_, wait_s)| is_plain(wait_s, job));
        let worst = job.late_ranks.first();
        match (worst.filter(|worst| longest.is_none() || is_plain(worst.late_s, job)), longest) {
            (Some(worst), _) => {
                let why = main_part(worst).map_or(String::new(), |(_, it)| format!(": {it}"));
                let (late, rank) = (milliseconds(worst.late_s), worst.rank.unwrap_or_default());
                format!("The others wait {late} a step for rank {rank}{why}.")
            }
            (None, Some((rank, wait_s))) => format!(
                "Most ranks are late together, and rank {rank} waits {} a step for them.",
                milliseconds(wait_s)
            ),
            (None, None) => "No rank keeps the others waiting.".into(),
        }
    }
}

fn is_plain(seconds: f64, job: &JobResult) -> bool {
    job.step_time_s.is_some_and(|step_s| seconds >= PLAINLY_LATE * step_s)
}

fn scale(late: &mut LateRank, by: f64) {
    let parts = late.split.iter_mut().flat_map(|split| {
        [split.kernels_s.as_mut(), Some(&mut split.data_loader_s), split.idle_gpu_s.as_mut()]
    });
    let waits = late.waited_in.iter_mut().map(|call| &mut call.wait_s);
    parts.flatten().chain(waits).chain([&mut late.late_s]).for_each(|seconds| *seconds *= by);
}

fn together(job: &JobResult) -> String {
    let worst_s = job.late_ranks.first().map_or(0.0, |worst| worst.late_s);
    let alike = job.late_ranks.iter().filter(|late| late.late_s > worst_s / 2.0);
    let mut ranks: Vec<_> = alike.filter_map(|late| late.rank).collect();
    ranks.sort_unstable();
    let ranks = match ranks[..] {
        [first, .., last] if (last - first) as usize + 1 == ranks.len() => {
            format!("{first} to {last}")
        }
        _ => some_of(ranks),
    };
    format!(
        "Ranks {ranks} are late together, by up to {} a step. The files name no hosts, so that may \
         be one slow machine or several.",
        milliseconds(worst_s)
    )
}
