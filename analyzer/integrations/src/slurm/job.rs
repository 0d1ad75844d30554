//! A job as `squeue` lists it.

use super::hostlist;
use super::tools::{Tools, set, unreadable};
use jiff::SignedDuration;
use jiff::civil::DateTime;
use laggard_cases_core::outside::{ActionError, Placement};

/// No field is text that a job's owner chose.
const FIELDS: &str = "JobID:|,ArrayJobID:|,ArrayTaskID:|,HetJobID:|,State:|,RestartCnt:|,\
    Requeue:|,BatchFlag:|,Deadline:|,UserID:|,EndTime:|,TimeUsed:|,Partition:|,Reservation:|,\
    NodeList:|,ReqNodes:|,Reason:";
/// `--Format` has no name for the excluded nodes in Slurm 22.05. A constraint may hold a `|`.
const MORE_FIELDS: &str = "%A|%x|%f";

pub(super) struct Job {
    /// The name for `scontrol`. One task of an array has the array's own id, which names them all.
    pub target: String,
    pub state: String,
    pub restarts: u32,
    /// Why a requeue would not bring it back.
    pub immovable: Option<&'static str>,
    pub user_id: u32,
    /// When its time limit would end if it started again now, in the tools' time zone.
    pub end_if_restarted: Option<DateTime>,
    pub partition: String,
    pub reservation: Option<String>,
    pub nodes: Vec<String>,
    pub required: Vec<String>,
    pub excluded: Vec<String>,
    /// Its `--constraint`.
    pub constraint: String,
    pub reason: String,
}

impl Job {
    /// A job that has not ended.
    pub async fn read(tools: &Tools, id: &str) -> Result<Option<Job>, ActionError> {
        if id.is_empty() || !id.bytes().all(|byte| byte.is_ascii_digit()) {
            return Err(ActionError::Refused(format!("{id:?} is not a Slurm job id")));
        }
        let Some(fields) = line(tools, id, ["--Format", FIELDS]).await? else { return Ok(None) };
        let Some(more) = line(tools, id, ["--format", MORE_FIELDS]).await? else { return Ok(None) };
        let job = Job::parse(&fields, &more).ok_or_else(|| unreadable("squeue", &fields))?;
        Ok(Some(job).filter(Job::is_live))
    }

    /// Takes the [`FIELDS`] and [`MORE_FIELDS`] that follow the id.
    fn parse(fields: &str, more: &str) -> Option<Job> {
        let mut fields = fields.splitn(FIELDS.matches(',').count(), '|').map(str::trim);
        let mut next = || fields.next();
        let hosts = |list: &str| hostlist::expand(set(list).unwrap_or_default());
        let (excluded, constraint) = more.split_once('|')?;
        let (array, task, het) = (next()?, next()?, next()?);
        Some(Job {
            target: if task == "N/A" { array.into() } else { format!("{array}_{task}") },
            state: next()?.into(),
            restarts: next()?.parse().ok()?,
            immovable: match (next()?, next()?, set(next()?), het) {
                (_, "0", _, _) => Some("it is not a batch job"),
                ("0", _, _, _) => Some("it was submitted with --no-requeue"),
                (_, _, Some(_), _) => Some("Slurm cancels it if a new start misses its --deadline"),
                (_, _, _, "0" | "N/A") => None,
                _ => Some("it is a heterogeneous job"),
            },
            user_id: next()?.parse().ok()?,
            end_if_restarted: (next()?.parse::<DateTime>().ok().zip(duration(next()?)))
                .and_then(|(end, used)| end.checked_add(used).ok()),
            partition: next()?.into(),
            reservation: set(next()?).map(Into::into),
            nodes: hosts(next()?)?,
            required: hosts(next()?)?,
            excluded: hosts(excluded)?,
            constraint: set(constraint).unwrap_or_default().into(),
            reason: next()?.into(),
        })
    }

    pub fn placement(job: Option<Job>) -> Placement {
        match job {
            Some(job) if job.state == "RUNNING" => {
                Placement::Running { attempt: Some(job.restarts), hosts: job.nodes }
            }
            Some(job) => Placement::Waiting(format!("{} ({})", job.state, job.reason)),
            None => Placement::Ended,
        }
    }

    pub async fn update(&self, tools: &Tools, settings: &[&str]) -> Result<(), ActionError> {
        tools.scontrol(&[&["update", &format!("JobId={}", self.target)], settings].concat()).await
    }

    pub fn is_queued(&self) -> bool {
        matches!(&*self.state, "PENDING" | "REQUEUED" | "REQUEUE_HOLD")
    }

    /// Whether it has yet to end.
    fn is_live(&self) -> bool {
        let started = [
            "RUNNING",
            "COMPLETING",
            "CONFIGURING",
            "SUSPENDED",
            "STOPPED",
            "RESIZING",
            "SIGNALING",
        ];
        self.is_queued() || started.contains(&&*self.state)
    }

    /// Whether `requeuehold` holds it. `scontrol hold` gives another reason.
    pub fn is_held_for_requeue(&self) -> bool {
        self.reason.replace('_', " ").contains("requeued in held state")
    }

    /// Whether the scheduler has yet to try to start it.
    pub fn awaits_scheduler(&self) -> bool {
        self.is_queued() && matches!(&*self.reason, "None" | "BeginTime" | "Cleaning")
    }
}

/// Whether a job is known to be one segment under the block topology. Slurm 24.05 and 24.11 have
/// segments, and do not show them.
pub(super) async fn is_one_segment(
    tools: &Tools,
    id: &str,
    nodes: usize,
) -> Result<bool, ActionError> {
    match line(tools, id, ["--Format", "JobID:|,SegmentSize:"]).await {
        Ok(size) => Ok(size.is_some_and(|size| {
            set(&size).is_none_or(|size| size.parse().is_ok_and(|size: usize| size >= nodes))
        })),
        Err(ActionError::Refused(_)) => Ok(false),
        Err(error) => Err(error),
    }
}

/// The ids of the jobs that pass some of `squeue`'s filters.
pub(super) async fn list(tools: &Tools, filters: &[&str]) -> Result<Vec<String>, ActionError> {
    let arguments = [&["--noheader", "--all", "--format", "%A"], filters].concat();
    Ok(tools.ask("squeue", &arguments).await?.split_whitespace().map(Into::into).collect())
}

pub(super) fn ended(id: &str) -> ActionError {
    ActionError::Refused(format!("job {id} has ended"))
}

/// What follows the id in a job's line. Asked for one task of an array, squeue may list all.
async fn line(tools: &Tools, id: &str, format: [&str; 2]) -> Result<Option<String>, ActionError> {
    let arguments = ["--noheader", "--all", "--jobs", id, format[0], format[1]];
    let output = tools.run("squeue", &arguments).await?;
    if output.stderr.contains("Invalid job id") {
        return Ok(None);
    }
    // It may leave a field that it does not know empty, and succeed.
    if output.stderr.contains("Invalid job format") {
        return Err(ActionError::Refused(format!("{:.300}", output.stderr.trim())));
    }
    let listing = output.checked()?;
    let mut lines = listing.lines().filter_map(|line| line.split_once('|'));
    Ok(lines.find(|(first, _)| first.trim() == id).map(|(_, rest)| rest.into()))
}

/// Reads `[DAYS-][HOURS:]MINUTES:SECONDS`.
fn duration(text: &str) -> Option<SignedDuration> {
    let parts = text.rsplit([':', '-']).zip([1, 60, 3600, 86_400]);
    let seconds = parts.map(|(part, unit_s)| Some(i64::from(part.parse::<u32>().ok()?) * unit_s));
    seconds.sum::<Option<i64>>().map(SignedDuration::from_secs)
}
