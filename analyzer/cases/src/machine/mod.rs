//! The state machine of one case.
//!
//! [`Machine::apply`] is the only way to change its stage. The steps outside follow from the stage,
//! and whatever a stage had changed outside is owed back as the case leaves it. So no rule can
//! forget to lift a cordon or to free a job.

mod probe;
mod stage;
mod transitions;

pub(crate) use probe::{Probe, ProbeInput};
pub(crate) use stage::*;
pub(crate) use transitions::Input;

use crate::case::{Problem, TaskKind};
use crate::outside::Migration;
use crate::probe::ProbePhase;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Machine {
    stage: Stage,
    probe: Option<Probe>,
    owed: Vec<Undo>,
    steps: BTreeMap<TaskKind, Step>,
}

/// A change outside that is no longer wanted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Undo {
    Uncordon,
    /// The job may be held or suspended.
    Restore(Migration),
    /// The job may be tied to the hosts that it kept.
    Unpin(Migration),
    /// The scheduler may have a job or a reservation for the probe of this name.
    EndProbe(String),
}

impl Undo {
    pub fn kind(&self) -> TaskKind {
        match self {
            Undo::Uncordon => TaskKind::Uncordon,
            Undo::Restore(_) => TaskKind::Restore,
            Undo::Unpin(_) => TaskKind::Unpin,
            Undo::EndProbe(_) => TaskKind::EndProbe,
        }
    }

    pub fn migration(&self) -> Option<&Migration> {
        match self {
            Undo::Uncordon | Undo::EndProbe(_) => None,
            Undo::Restore(migration) | Undo::Unpin(migration) => Some(migration),
        }
    }
}

/// How a step outside is going.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Step {
    /// When it is next tried. `None` once Laggard has given up on it.
    pub due_s: Option<f64>,
    /// Failures in a row.
    pub failures: u32,
    pub failure: Option<Failure>,
}

/// Why a step last failed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Failure {
    pub time_s: f64,
    pub reason: String,
    pub manual_step: Option<String>,
}

impl Step {
    pub fn due_at(due_s: f64) -> Step {
        Step { due_s: Some(due_s), ..Step::default() }
    }

    /// Whether its failure has been handed to a person, with a step to take by hand.
    pub fn needs_a_person(&self) -> bool {
        self.failure.as_ref().is_some_and(|failure| failure.manual_step.is_some())
    }
}

impl TaskKind {
    /// Whether it only asks something. The rules ask when they need to; no stage calls for it.
    pub(crate) fn is_question(self) -> bool {
        matches!(self, TaskKind::Verify | TaskKind::LookUp)
    }

    pub(crate) fn is_undo(self) -> bool {
        matches!(
            self,
            TaskKind::Restore | TaskKind::Unpin | TaskKind::Uncordon | TaskKind::EndProbe
        )
    }

    pub(crate) fn is_of_test(self) -> bool {
        matches!(self, TaskKind::Plan | TaskKind::Cordon | TaskKind::Migrate | TaskKind::Watch)
    }
}

impl Machine {
    pub fn suspected() -> Machine {
        let stage = Stage::Waiting { finding: Finding::Suspected(None), report: None };
        Machine { stage, probe: None, owed: Vec::new(), steps: BTreeMap::new() }
    }

    /// Puts together a case of an earlier release. A step that it needs and lacks is due at once.
    pub fn upgraded(
        id: i64,
        stage: Stage,
        owed: Vec<Undo>,
        steps: BTreeMap<TaskKind, Step>,
    ) -> Self {
        let mut machine = Machine { stage, probe: None, owed, steps };
        machine.schedule(id, &machine.steps.keys().copied().collect(), 0.0);
        machine
    }

    pub fn stage(&self) -> &Stage {
        &self.stage
    }

    pub fn probe(&self) -> Option<&Probe> {
        self.probe.as_ref()
    }

    /// Takes an input, unless it cannot happen in this stage. `id` is the case's own.
    #[must_use]
    pub fn apply(&mut self, id: i64, input: Input, now_s: f64) -> bool {
        let called_for = self.calls_for(id);
        // Whether it makes the failures of earlier steps of each kind a thing of the past.
        let outdates: fn(TaskKind) -> bool = match input {
            Input::BeginTest(..) => |kind| !kind.is_undo() && kind != TaskKind::LookUp,
            Input::Measured(_) | Input::EndTest(_) => TaskKind::is_of_test,
            Input::Approve(_) => |kind| kind == TaskKind::Send,
            Input::Probe(ProbeInput::Begin(_)) => |kind| kind == TaskKind::Probe,
            _ => |_| false,
        };
        // After these the cordon is not Laggard's to lift: it is someone else's, or its node is gone.
        let disowns_cordon = matches!(
            input,
            Input::Cordoned(_) | Input::Probe(ProbeInput::Cordoned(_)) | Input::NodeGone
        );
        let (left, last_probe, held_cordon) =
            (self.stage.clone(), self.probe.clone(), self.holds_cordon());
        let next = match input {
            Input::Probe(input) => {
                Probe::after(last_probe.clone(), input, now_s).map(|it| (left.clone(), it))
            }
            input => left.clone().after(input, now_s).map(|stage| (stage, last_probe.clone())),
        };
        let Some((stage, probe)) = next else { return false };
        self.probe = probe.filter(|probe| stage.probe_purpose() == Some(probe.purpose));
        self.stage = stage;
        if self.holds_cordon() {
            self.owed.retain(|undo| *undo != Undo::Uncordon);
        } else if held_cordon && !disowns_cordon {
            self.owed.push(Undo::Uncordon);
        }
        let stopped = last_probe.filter(|probe| probe.is_launched() && self.probe.is_none());
        self.owed.extend(stopped.map(|probe| Undo::EndProbe(probe.run)));
        self.owe_job_back(id, &left);
        let has_ended = matches!(self.stage, Stage::Ended(_));
        self.steps.retain(|&kind, step| match step.due_s {
            _ if has_ended => kind.is_undo(),
            None => !outdates(kind),
            Some(_) => true,
        });
        self.schedule(id, &called_for, now_s);
        true
    }

    fn owe_job_back(&mut self, id: i64, left: &Stage) {
        let Some((test, phase)) = left.running_test() else { return };
        let moved_it = test.is_led_by(id)
            && test.started_by != Starter::Hand
            && !matches!(phase, TestPhase::Planning | TestPhase::Cordoning { .. });
        if self.stage.running_test().is_none() && moved_it {
            // The later plan knows what the earlier move left on the job.
            let job = &test.migration.job.id;
            self.owed.retain(|undo| undo.migration().is_none_or(|earlier| earlier.job.id != *job));
            if !matches!(phase, TestPhase::Measuring(_)) {
                self.owed.push(Undo::Restore(test.migration.clone()));
            }
            self.owed.push(Undo::Unpin(test.migration.clone()));
        }
    }

    /// The steps that its stage and its debts call for.
    fn calls_for(&self, id: i64) -> BTreeSet<TaskKind> {
        let own = match &self.stage {
            Stage::Testing { test, phase, .. } => {
                let leads = test.is_led_by(id);
                match phase {
                    TestPhase::Planning if leads => Some(TaskKind::Plan),
                    TestPhase::Cordoning { is_done: false } => Some(TaskKind::Cordon),
                    TestPhase::Moving if leads => Some(TaskKind::Migrate),
                    TestPhase::Waiting if leads => Some(TaskKind::Watch),
                    _ => None,
                }
            }
            Stage::Reported { .. } if !self.stage.is_dealt_with() => Some(TaskKind::Follow),
            stage => stage.outgoing().filter(|draft| draft.is_written()).map(|_| TaskKind::Send),
        };
        let inspects = self.stage.holds_cordon() && self.stage.running_test().is_none();
        let owed = self.owed.iter().map(Undo::kind);
        let probes = self.probe.as_ref().is_some_and(|probe| probe.phase != ProbePhase::ByHand);
        let others = [inspects.then_some(TaskKind::Inspect), probes.then_some(TaskKind::Probe)];
        own.into_iter().chain(others.into_iter().flatten()).chain(owed).collect()
    }

    /// Makes due what was not called for `before`, and drops what no longer is. A step that was
    /// given up stays, for its reason.
    fn schedule(&mut self, id: i64, before: &BTreeSet<TaskKind>, now_s: f64) {
        let now = self.calls_for(id);
        self.steps
            .retain(|kind, step| kind.is_question() || step.due_s.is_none() || now.contains(kind));
        for kind in now {
            if !before.contains(&kind) || !self.steps.contains_key(&kind) {
                self.steps.insert(kind, Step::due_at(now_s));
            }
        }
    }

    pub fn owed(&self) -> &[Undo] {
        &self.owed
    }

    /// Strikes off a debt that is paid, or that someone else has taken over.
    pub fn discharge(&mut self, undo: &Undo, now_s: f64) {
        self.owed.retain(|owed| owed != undo);
        match self.owed.iter().any(|owed| owed.kind() == undo.kind()) {
            true => self.steps.insert(undo.kind(), Step::due_at(now_s)),
            false => self.steps.remove(&undo.kind()),
        };
    }

    /// Lets other debts of its kind have their turn.
    pub fn postpone(&mut self, undo: &Undo) {
        self.owed.sort_by_key(|owed| owed == undo);
    }

    /// Whether its stage or its probe needs the host kept out of service by Laggard's cordon.
    pub fn holds_cordon(&self) -> bool {
        self.stage.holds_cordon() || self.probe.as_ref().is_some_and(|it| it.cordon == Cordon::Ours)
    }

    /// Whether Laggard has cordoned the host, or may have.
    pub fn is_cordoned(&self) -> bool {
        self.holds_cordon() || self.owed.contains(&Undo::Uncordon)
    }

    /// The cordon that a new stage or probe takes over.
    pub fn cordon(&self) -> Cordon {
        if self.is_cordoned() { Cordon::Ours } else { Cordon::Absent }
    }

    pub fn steps(&self) -> &BTreeMap<TaskKind, Step> {
        &self.steps
    }

    /// Whether a step is still to be done.
    pub fn is_pending(&self, kind: TaskKind) -> bool {
        self.steps.get(&kind).is_some_and(|step| step.due_s.is_some())
    }

    pub fn has_given_up(&self, kind: TaskKind) -> bool {
        self.steps.get(&kind).is_some_and(|step| step.due_s.is_none())
    }

    /// Records how a step is going. One that is not pending can only be recorded as given up.
    pub fn record(&mut self, kind: TaskKind, step: Step) {
        if self.is_pending(kind) || step.due_s.is_none() {
            self.steps.insert(kind, step);
        }
    }

    /// Asks a question, unless it is being asked.
    pub fn ask(&mut self, question: TaskKind, now_s: f64) {
        if question.is_question() && !self.is_pending(question) {
            self.steps.insert(question, Step::due_at(now_s));
        }
    }

    /// Forgets a question, with any failure to answer it.
    pub fn drop_question(&mut self, question: TaskKind) {
        self.steps.retain(|&kind, _| kind != question || !kind.is_question());
    }

    /// Forgets each step that was given up, with its reason.
    pub fn drop_given_up(&mut self) {
        self.steps.retain(|_, step| step.due_s.is_some());
    }

    /// Whether a person has something to do: Laggard has given up, or keeps failing to undo.
    pub fn is_stuck(&self) -> bool {
        self.steps.values().any(|step| step.due_s.is_none() || step.needs_a_person())
    }

    /// The failure to show: that of what cannot be undone, with each step by hand, or else the latest.
    pub fn problem(&self) -> Option<Problem> {
        let mut failures: Vec<_> = (self.steps.iter())
            .filter_map(|(&kind, step)| Some((kind, step, step.failure.as_ref()?)))
            .collect();
        failures.sort_by(|a, b| b.2.time_s.total_cmp(&a.2.time_s));
        let mut overdue: Vec<_> = failures
            .iter()
            .filter(|(kind, step, _)| kind.is_undo() && step.needs_a_person())
            .collect();
        overdue.sort_by_key(|it| it.0);
        let &(task, step, failure) = overdue.first().copied().or(failures.first())?;
        let by_hand: Vec<_> = overdue.iter().filter_map(|it| it.2.manual_step.as_deref()).collect();
        Some(Problem {
            task,
            reason: failure.reason.clone(),
            manual_step: if by_hand.is_empty() {
                failure.manual_step.clone()
            } else {
                Some(by_hand.join(" "))
            },
            given_up: step.due_s.is_none(),
        })
    }
}
