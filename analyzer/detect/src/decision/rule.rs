//! The reasons for which a host under suspicion is not named.

use crate::result::NotNamed;

/// Why a candidate is not named. `words` has a sentence for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// The measurement leans that way, and chance could still explain it.
    TooLittleEvidence,
    /// It computes less than `min_excess` longer than its peers.
    UnderMinExcess,
    /// It is the slowest, but sound GPUs that differ as its fleet's do would explain that.
    WithinFleetSpread,
    /// It is late every so many steps, as only the job's own code makes it.
    Periodic,
    /// It has rank 0, or by counters alone may have it, which has been late only between steps, from the start.
    FirstRankLogs,
    /// It is late by garbage collection or checkpoints.
    JobPauses,
    /// The same rank was slow on another host.
    FollowsRank,
    /// Another stage of its pipeline has a fault as bad or worse, which changes how much of its
    /// compute runs behind its sends.
    BesideSlowStage,
    /// Its delay may fit in time for which it would wait anyway, such as a pipeline's bubble.
    MayBeHidden,
    /// All GPUs pause now and then, and this one may only have had more than its share.
    PausesByChance,
    /// The job did not slow when the symptom came.
    NoSlowdown,
    /// Another host has the same symptom, and the job's loss is not shown to be this one's.
    SymptomShared,
    /// It costs the job less than `min_job_slowdown`.
    CostsTooLittle,
    /// So many hosts are slow together that they have a cause in common.
    SharedIncident,
    /// The job's collectives have stopped.
    JobStopped,
}

impl Rule {
    /// Its spelling in the result.
    pub fn name(self) -> &'static str {
        match self {
            Rule::TooLittleEvidence => "too_little_evidence",
            Rule::UnderMinExcess => "under_min_excess",
            Rule::WithinFleetSpread => "within_fleet_spread",
            Rule::Periodic => "periodic",
            Rule::FirstRankLogs => "first_rank_logs",
            Rule::JobPauses => "job_pauses",
            Rule::FollowsRank => NotNamed::FOLLOWS_RANK,
            Rule::BesideSlowStage => "beside_slow_stage",
            Rule::MayBeHidden => "may_be_hidden",
            Rule::PausesByChance => "pauses_by_chance",
            Rule::NoSlowdown => "no_slowdown",
            Rule::SymptomShared => "symptom_shared",
            Rule::CostsTooLittle => "costs_too_little",
            Rule::SharedIncident => "shared_incident",
            Rule::JobStopped => "job_stopped",
        }
    }

    /// Whether the host's cost is the job's own doing.
    pub fn blames_the_job(self) -> bool {
        matches!(self, Rule::FirstRankLogs | Rule::JobPauses | Rule::FollowsRank)
    }

    /// Whether the host is taken to be sound, whatever its lateness costs.
    pub fn acquits(self) -> bool {
        self.blames_the_job()
            || matches!(
                self,
                Rule::UnderMinExcess
                    | Rule::WithinFleetSpread
                    | Rule::Periodic
                    | Rule::BesideSlowStage
            )
    }

    /// Whether the host is known to be slow, and only goes unnamed.
    pub fn grants_slowness(self) -> bool {
        matches!(self, Rule::CostsTooLittle | Rule::SharedIncident | Rule::JobStopped)
    }
}
