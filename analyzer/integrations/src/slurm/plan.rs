//! The stored plan of a move, and the same in words.

use super::job::Job;
use super::{hostlist, reservation};
use laggard_cases_core::outside::{Migration, MovePlan};
use serde::{Deserialize, Serialize};

/// Its texts are host lists.
#[derive(Serialize, Deserialize)]
pub(super) struct Plan {
    /// As the job's owner gave it, like `excluded`.
    pub required: String,
    pub excluded: String,
    /// The hosts that the job is to keep.
    pub keep: String,
    /// Those that an earlier move made it require, if it still does.
    pub kept: Option<String>,
    /// The fields from here on are absent from the plans of Laggard 0.1.0.
    #[serde(default)]
    pub steering: Steering,
    #[serde(default)]
    pub spares: Vec<String>,
    /// The nodes that Laggard adds to `SuspendExcNodes`.
    #[serde(default)]
    pub powered: String,
    /// Why it cannot add them, where power saving calls for that.
    #[serde(default)]
    pub power_obstacle: Option<String>,
}

/// What brings the job back on the hosts that it keeps. With nothing, Slurm may change them all,
/// which spoils the test.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Steering {
    /// A reservation of Laggard's, which ends by itself. The job's node lists stay its owner's.
    Reservation,
    /// `ReqNodeList`, for a job that has a reservation already.
    RequiredNodes,
    /// The drain alone, for such a job that may have several segments. The block topology refuses
    /// it a part of its nodes as `ReqNodeList`, and before 25.11 all of them (`eval_nodes_block.c`).
    DrainOnly,
    /// As Laggard 0.1.0 did it: a hold, and then both node lists.
    #[default]
    Hold,
}

impl Plan {
    /// The hosts that the job is to run on.
    pub fn destination(&self) -> String {
        join(&self.keep, &self.spares)
    }

    /// `ReqNodeList` and `ExcNodeList` for the restart.
    pub fn lists(&self, suspects: &[String]) -> [String; 2] {
        match self.steering {
            Steering::Hold => [self.keep.clone(), join(&self.excluded, suspects)],
            Steering::RequiredNodes => [self.destination(), self.excluded.clone()],
            Steering::Reservation | Steering::DrainOnly => self.owners_lists(),
        }
    }

    pub fn owners_lists(&self) -> [String; 2] {
        [self.required.clone(), self.excluded.clone()]
    }

    /// Whether the job has node lists that Laggard set, in this move or an earlier one.
    pub fn pins(&self, job: &Job) -> bool {
        let sets_lists = matches!(self.steering, Steering::Hold | Steering::RequiredNodes);
        let [required, _] = self.lists(&[]);
        let mut ours = self.kept.iter().chain(sets_lists.then_some(&required));
        ours.any(|list| hostlist::holds(list, &job.required))
            && !has_lists(job, &self.owners_lists())
    }

    pub fn describe(&self, Migration { job, hosts, .. }: &Migration) -> MovePlan {
        let (id, suspects, spares) = (&job.id, hosts.join(", "), self.spares.join(", "));
        let mut plan = MovePlan { spares: self.spares.clone(), ..MovePlan::default() };
        let (steps, losses) = (&mut plan.steps, &mut plan.losses);
        if !self.powered.is_empty() {
            steps.push(format!(
                "Exclude {:.300} from power saving until the job runs again, and a suspect for as \
                 long as it stays drained.",
                self.powered
            ));
        }
        if self.steering == Steering::Reservation {
            steps.push(format!(
                "Reserve {:.300} for job {id}, as {}, until it runs again or for {} minutes.",
                self.destination(),
                reservation::name(job),
                reservation::MINUTES
            ));
        }
        steps.push(format!("Requeue job {id}, which stops it on all its nodes."));
        steps.push(match self.steering {
            Steering::Reservation | Steering::RequiredNodes => {
                format!("Have Slurm start it at once, with {spares} in place of {suspects}.")
            }
            _ => format!("Have Slurm start it at once, without {suspects}."),
        });
        losses.push(
            "Its batch script starts again from the top, and overwrites its output unless it has \
             --open-mode=append."
                .into(),
        );
        if self.steering != Steering::Reservation {
            losses.push(
                "Its nodes are not kept for it, so a job that is submitted to its reservation \
                 during the restart can take them."
                    .into(),
            );
            losses.push(
                match self.steering {
                    Steering::DrainOnly => {
                        "Slurm may change its other nodes too, which spoils the test."
                    }
                    _ => "It goes on requiring these nodes until Laggard next finds it queued.",
                }
                .into(),
            );
        }
        plan.needs_consent = self.power_obstacle.as_ref().map(|obstacle| {
            format!("power saving may replace the suspect or the job's other nodes, and {obstacle}")
        });
        plan
    }
}

pub(super) fn has_lists(job: &Job, [required, excluded]: &[String; 2]) -> bool {
    hostlist::holds(required, &job.required) && hostlist::holds(excluded, &job.excluded)
}

fn join(list: &str, hosts: &[String]) -> String {
    format!("{list},{}", hosts.join(",")).trim_matches(',').into()
}
