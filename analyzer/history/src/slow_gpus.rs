//! Finds the GPU that is a little slower than its peers in job after job.
//!
//! It is a sign test, which assumes nothing of the noise but that jobs are independent. Each job
//! counts once, however long it ran and however slow the GPU was in it.

use crate::{median, rounded};
use serde::{Deserialize, Serialize};
use statrs::distribution::{Binomial, DiscreteCDF};
use utoipa::ToSchema;

/// A GPU is slow in a job if its work takes this much longer than its peers': a quarter of the 2% that
/// is to be found.
pub const MARGIN: f64 = 0.005;
/// A job counts if half of its GPUs are within this of their peers. In normal noise that is a standard
/// deviation of 1%, against which 2% shows.
const MOST_SPREAD: f64 = 0.00675;
/// The most that the chance of being listed may be, for a GPU that is within the margin in half of
/// all jobs.
const FALSE_RATE: f64 = 1e-3;
/// Its median must also be this, so that the slower end of a sound fleet is not listed.
const LEAST_SLOWER: f64 = 0.015;
/// The latest jobs that count, so that a GPU that has turned slow, or been mended, shows.
pub const MAX_JOBS: usize = 24;

/// A GPU that is slow across jobs. It is a finding, and opens no case.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct SlowGpu {
    pub machine: i64,
    pub cluster: String,
    pub host: String,
    /// `null` where it is not known which GPU a rank has. It is then the host's ranks together.
    pub gpu_uuid: Option<String>,
    /// The median of how much longer than its peers' its work takes.
    pub slower: f64,
    /// The jobs that were counted, and those in which it was over 0.5% slower.
    pub jobs: usize,
    pub slow_jobs: usize,
    pub text: String,
}

/// Whether a job with these standings counts. Uneven batches, few steps or an old fleet hide 2%.
pub fn counts(standings: impl IntoIterator<Item = f64>) -> bool {
    median(standings.into_iter().map(f64::abs)).is_some_and(|spread| spread <= MOST_SPREAD)
}

/// `standings` has how much slower the GPU was in each job, newest first.
pub fn judge(uuid: &str, standings: &[f64]) -> Option<SlowGpu> {
    let standings = &standings[..standings.len().min(MAX_JOBS)];
    let (jobs, slow_jobs) = (standings.len(), standings.iter().filter(|&&it| it > MARGIN).count());
    let chance = Binomial::new(0.5, jobs as u64).ok()?.sf((slow_jobs as u64).checked_sub(1)?);
    let slower = median(standings.iter().copied())?;
    let subject = if uuid.is_empty() { "The host" } else { uuid };
    (chance <= FALSE_RATE && slower >= LEAST_SLOWER).then(|| SlowGpu {
        gpu_uuid: (!uuid.is_empty()).then(|| uuid.into()),
        slower: rounded(slower),
        jobs,
        slow_jobs,
        text: format!(
            "{subject} was slower than its peers in {slow_jobs} of the last {jobs} jobs that could tell, typically by {:.1}%.",
            slower * 100.0
        ),
        ..SlowGpu::default()
    })
}
