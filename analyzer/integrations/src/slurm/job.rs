//! A job as `squeue` lists it.

use super::hostlist;

/// No field is text that a job's owner chose.
pub(super) const FIELDS: &str = "JobID:|,ArrayJobID:|,ArrayTaskID:|,HetJobID:|,State:|,RestartCnt:|,\
    Requeue:|,BatchFlag:|,Partition:|,Reservation:|,NodeList:|,ReqNodes:|,Reason:";

pub(super) struct Job {
    /// The name for `scontrol`. One task of an array has the array's own id, which names them all.
    pub target: String,
    pub state: String,
    pub restarts: u32,
    /// Why a requeue would not bring it back.
    pub immovable: Option<&'static str>,
    pub partition: String,
    pub in_reservation: bool,
    pub nodes: Vec<String>,
    pub required: Vec<String>,
    pub excluded: Vec<String>,
    pub reason: String,
}

impl Job {
    /// Takes the [`FIELDS`] that follow the id, and the list of excluded nodes.
    pub fn parse(fields: &str, excluded: &str) -> Option<Job> {
        let mut fields = fields.splitn(12, '|').map(str::trim);
        let mut next = || fields.next();
        let hosts = |list: &str| hostlist::expand(list.trim().trim_start_matches("(null)"));
        let (array, task, het) = (next()?, next()?, next()?);
        Some(Job {
            target: if task == "N/A" { array.into() } else { format!("{array}_{task}") },
            state: next()?.into(),
            restarts: next()?.parse().ok()?,
            immovable: match (next()?, next()?, het) {
                (_, "0", _) => Some("it is not a batch job"),
                ("0", _, _) => Some("it was submitted with --no-requeue"),
                (_, _, "0" | "N/A") => None,
                _ => Some("it is a heterogeneous job"),
            },
            partition: next()?.into(),
            in_reservation: !matches!(next()?, "" | "(null)"),
            nodes: hosts(next()?)?,
            required: hosts(next()?)?,
            excluded: hosts(excluded)?,
            reason: next()?.into(),
        })
    }

    pub fn is_queued(&self) -> bool {
        matches!(&*self.state, "PENDING" | "REQUEUED" | "REQUEUE_HOLD")
    }

    /// Whether it has yet to end.
    pub fn is_live(&self) -> bool {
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
}
