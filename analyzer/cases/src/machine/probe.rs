//! A case's probe. It runs beside the case's stage, since it may wait for days for a job to end,
//! and the case can be tested or approved meanwhile.

use super::stage::{Cordon, Stage, Starter};
use crate::probe::{ProbePhase, ProbePurpose};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Probe {
    pub run: String,
    pub purpose: ProbePurpose,
    pub started_by: Starter,
    pub phase: ProbePhase,
    pub phase_s: f64,
    pub cordon: Cordon,
}

/// What can happen to it.
#[derive(Clone, Debug)]
pub(crate) enum ProbeInput {
    Begin(Probe),
    AskingForCordon,
    Cordoned(Cordon),
    /// The host has no job. Says whether the scheduler can run the probe.
    Idle {
        is_scheduled: bool,
    },
    Started,
    End,
}

impl Probe {
    /// Whether the scheduler may have something of it: a job, a pod or a reservation.
    pub fn is_launched(&self) -> bool {
        matches!(self.phase, ProbePhase::Starting | ProbePhase::Running)
    }

    /// The probe that an input leaves. The outer `None` if the input cannot happen now.
    pub(super) fn after(
        probe: Option<Probe>,
        input: ProbeInput,
        now_s: f64,
    ) -> Option<Option<Probe>> {
        use ProbePhase::*;
        let Some(probe) = probe else {
            return if let ProbeInput::Begin(probe) = input { Some(Some(probe)) } else { None };
        };
        let (phase, cordon) = match (probe.phase, input, probe.cordon) {
            (_, ProbeInput::End, _) => return Some(None),
            (Cordoning, ProbeInput::AskingForCordon, _) => (Cordoning, Cordon::Ours),
            (Cordoning, ProbeInput::Cordoned(whose), _) => (Waiting, whose),
            (Waiting, ProbeInput::Idle { is_scheduled: true }, Cordon::Ours) => {
                (Starting, Cordon::Ours)
            }
            // Laggard starts nothing on a host that someone else keeps out of service.
            (Waiting, ProbeInput::Idle { .. }, cordon) => (ByHand, cordon),
            (Starting, ProbeInput::Started, cordon) => (Running, cordon),
            _ => return None,
        };
        let phase_s = if phase == probe.phase { probe.phase_s } else { now_s };
        Some(Some(Probe { phase, phase_s, cordon, ..probe }))
    }
}

impl Stage {
    /// What a probe would be for in this stage. One for anything else ends as the case enters it.
    pub fn probe_purpose(&self) -> Option<ProbePurpose> {
        match self {
            stage if stage.can_end() => Some(ProbePurpose::Suspect),
            stage if stage.is_dealt_with() => Some(ProbePurpose::Repair),
            _ => None,
        }
    }
}
