//! Every way from one stage to another. `docs/cases.md` draws them.

use super::probe::ProbeInput;
use super::stage::*;
use crate::outside::Progress;

/// What can happen to a case.
#[derive(Clone, Debug)]
pub(crate) enum Input {
    /// The host holds a job up again, after the case closed or a test proved nothing.
    SlowAgain,
    /// With the cordon that an earlier test has left, if it has not been lifted yet.
    BeginTest(Test, Cordon),
    Planned(serde_json::Value),
    AskingForCordon,
    Cordoned(Cordon),
    AllCordoned,
    Moved,
    /// The job runs without the hosts, and this is what is known of it so far.
    Measured(Measurement),
    /// With no outcome, the test is called off.
    EndTest(Option<Outcome>),
    /// Changes the probe, and leaves the stage as it is.
    Probe(ProbeInput),
    /// With the cordon that the probe has left.
    FailedProbe(Cordon),
    /// Writes a report that is not to be sent yet, and takes back any approval.
    Propose(Draft),
    RecordDryRun(Draft),
    Approve(Draft),
    /// The report is about a machine that the host no longer is.
    Withdraw,
    Send,
    /// The only try at sending certainly had no effect.
    TurnedAway,
    Answered(Progress),
    GiveUpSending(String),
    /// A person has found out what became of a report in doubt, and has seen to the host.
    SettleDoubt,
    /// The node has been deleted, and its cordon with it.
    NodeGone,
    Close,
    Dismiss,
    Repaired,
}

impl Stage {
    /// The stage that an input leads to. `None` if it cannot happen in this one.
    pub(super) fn after(self, input: Input, now_s: f64) -> Option<Stage> {
        match (self, input) {
            (stage, Input::NodeGone) => stage.without_cordon(),
            (stage, Input::FailedProbe(cordon)) => stage.confirmed_by_probe(cordon),
            (stage, Input::SettleDoubt) => stage.with_doubt_settled(),
            (Stage::Waiting { finding, report }, input) => waiting(finding, report, input),
            (Stage::Testing { test, phase, cordon, report }, input) => {
                testing((test, phase, cordon), report, input, now_s)
            }
            (Stage::Approved { finding, report, doubted_s }, input) => {
                approved(finding, report, doubted_s, input, now_s)
            }
            (Stage::Sending { finding, report, sent_s }, input) => {
                sending(finding, report, sent_s, input, now_s)
            }
            (Stage::Reported { finding, report }, input) => reported(finding, report, input),
            (Stage::Ended(Ending::Closed { test, report }), Input::SlowAgain) => {
                let report = report.map(Unfiled::withdrawn);
                Some(Stage::Waiting { finding: Finding::Suspected(test), report })
            }
            (Stage::Ended(_), _) => None,
        }
    }

    fn finding_mut(&mut self) -> Option<&mut Finding> {
        match self {
            Stage::Waiting { finding, .. }
            | Stage::Approved { finding, .. }
            | Stage::Sending { finding, .. }
            | Stage::Reported { finding, .. } => Some(finding),
            Stage::Testing { .. } | Stage::Ended(_) => None,
        }
    }

    fn without_cordon(mut self) -> Option<Stage> {
        let (Finding::Confirmed(_, cordon) | Finding::Probed(_, cordon)) = self.finding_mut()?
        else {
            return None;
        };
        *cordon = Cordon::Absent;
        Some(self)
    }

    fn confirmed_by_probe(mut self, cordon: Cordon) -> Option<Stage> {
        let finding = self.finding_mut()?;
        *finding = match &*finding {
            Finding::Confirmed(test, _) => Finding::Confirmed(test.clone(), cordon),
            other => Finding::Probed(other.test().cloned(), cordon),
        };
        Some(self)
    }

    fn with_doubt_settled(mut self) -> Option<Stage> {
        let Stage::Ended(
            Ending::Cleared { report, .. }
            | Ending::Closed { report, .. }
            | Ending::Dismissed { report, .. },
        ) = &mut self
        else {
            return None;
        };
        let WhyUnfiled::InDoubt { settled, .. } = &mut report.as_mut()?.why else { return None };
        *settled = true;
        Some(self)
    }
}

impl Unfiled {
    fn withdrawn(self) -> Unfiled {
        if self.is_live() { Unfiled { why: WhyUnfiled::Withdrawn, ..self } } else { self }
    }

    /// As an ended case keeps it. A dry run stays on record.
    fn ended(self) -> Unfiled {
        if self.why == WhyUnfiled::DryRun { self } else { self.withdrawn() }
    }
}

fn waiting(finding: Finding, report: Option<Unfiled>, input: Input) -> Option<Stage> {
    let doubted_s = match report {
        Some(Unfiled { why: WhyUnfiled::InDoubt { sent_s, settled: false, .. }, .. }) => {
            Some(sent_s)
        }
        _ => None,
    };
    let written = |finding, draft, why| {
        let report = Some(Unfiled { draft, why });
        // A report that may have arrived is never written over.
        doubted_s.is_none().then_some(Stage::Waiting { finding, report })
    };
    let test = finding.test().cloned();
    Some(match (finding, input) {
        (Finding::Inconclusive(_), Input::SlowAgain) => {
            Stage::Waiting { finding: Finding::Suspected(test), report }
        }
        (Finding::Suspected(_) | Finding::Inconclusive(_), Input::BeginTest(test, cordon)) => {
            let by_hand = test.started_by == Starter::Hand;
            let phase = if by_hand { TestPhase::Waiting } else { TestPhase::Planning };
            Stage::Testing { test, phase, cordon, report }
        }
        (finding, Input::Propose(draft)) => written(finding, draft, WhyUnfiled::Proposed)?,
        (finding, Input::RecordDryRun(draft)) => written(finding, draft, WhyUnfiled::DryRun)?,
        (finding, Input::Approve(draft)) => {
            // It also keeps its request id, by which the provider can find it.
            let is_same = report.is_some_and(|old| old.draft.request_id == draft.request_id);
            let approved = Stage::Approved { finding, report: draft, doubted_s };
            (doubted_s.is_none() || is_same).then_some(approved)?
        }
        (finding, Input::Withdraw) => {
            Stage::Waiting { finding, report: report.map(Unfiled::withdrawn) }
        }
        (_, Input::Close) => {
            Stage::Ended(Ending::Closed { test, report: report.map(Unfiled::ended) })
        }
        (_, Input::Dismiss) => {
            Stage::Ended(Ending::Dismissed { test, report: report.map(Unfiled::ended) })
        }
        _ => return None,
    })
}

fn testing(
    (mut test, phase, mut cordon): (Test, TestPhase, Cordon),
    mut report: Option<Unfiled>,
    input: Input,
    now_s: f64,
) -> Option<Stage> {
    use TestPhase::*;
    let was = std::mem::discriminant(&phase);
    let phase = match (phase, input) {
        (Planning, Input::Planned(plan)) => {
            test.migration.plan = plan;
            Cordoning { is_done: false }
        }
        (Cordoning { is_done: false }, Input::AskingForCordon) => {
            cordon = Cordon::Ours;
            Cordoning { is_done: false }
        }
        (Cordoning { is_done: false }, Input::Cordoned(whose)) => {
            cordon = whose;
            Cordoning { is_done: true }
        }
        (Cordoning { is_done: true }, Input::AllCordoned) => Moving,
        (Moving, Input::Moved) => Waiting,
        (Waiting | Measuring(_), Input::Measured(measurement)) => Measuring(measurement),
        (phase, Input::Withdraw) => {
            report = report.map(Unfiled::withdrawn);
            phase
        }
        (phase, Input::EndTest(outcome)) => {
            let measurement = if let Measuring(measured) = phase { Some(measured) } else { None };
            let is_measured = measurement.is_some();
            let test = EndedTest { test: Test { phase_s: now_s, ..test }, measurement, outcome };
            let finding = match outcome {
                None => Finding::Suspected(Some(test)),
                Some(Outcome::Inconclusive) => Finding::Inconclusive(test),
                Some(_) if !is_measured => return None,
                Some(Outcome::Confirmed) => Finding::Confirmed(test, cordon),
                Some(Outcome::Cleared) => {
                    let report = report.map(Unfiled::ended);
                    return Some(Stage::Ended(Ending::Cleared { test, report }));
                }
            };
            return Some(Stage::Waiting { finding, report });
        }
        _ => return None,
    };
    if std::mem::discriminant(&phase) != was {
        test.phase_s = now_s;
    }
    Some(Stage::Testing { test, phase, cordon, report })
}

fn approved(
    finding: Finding,
    draft: Draft,
    doubted_s: Option<f64>,
    input: Input,
    now_s: f64,
) -> Option<Stage> {
    let in_doubt =
        |error| doubted_s.map(|sent_s| WhyUnfiled::InDoubt { error, sent_s, settled: false });
    match (input, doubted_s) {
        (Input::Send, _) if draft.is_written() => {
            Some(Stage::Sending { finding, report: draft, sent_s: now_s })
        }
        // The earlier try has been found.
        (answer @ Input::Answered(_), Some(sent_s)) => {
            sending(finding, draft, sent_s, answer, now_s)
        }
        (Input::GiveUpSending(error), _) => {
            let error = Some(error);
            let failed = WhyUnfiled::Failed { error: error.clone(), sent_s: None, operation: None };
            let why = in_doubt(error).unwrap_or(failed);
            Some(Stage::Waiting { finding, report: Some(Unfiled { draft, why }) })
        }
        (Input::SlowAgain | Input::BeginTest(..), _) => None,
        // All else takes the approval back first.
        (input, _) => {
            let why = in_doubt(None).unwrap_or(WhyUnfiled::Withdrawn);
            waiting(finding, Some(Unfiled { draft, why }), input)
        }
    }
}

fn sending(finding: Finding, draft: Draft, sent_s: f64, input: Input, now_s: f64) -> Option<Stage> {
    Some(match input {
        Input::Send => Stage::Sending { finding, report: draft, sent_s: now_s },
        Input::TurnedAway => Stage::Approved { finding, report: draft, doubted_s: None },
        Input::Answered(progress) => answered(finding, draft, sent_s, None, progress),
        Input::GiveUpSending(error) => {
            let why = WhyUnfiled::InDoubt { error: Some(error), sent_s, settled: false };
            Stage::Waiting { finding, report: Some(Unfiled { draft, why }) }
        }
        _ => return None,
    })
}

fn reported(finding: Finding, report: Filed, input: Input) -> Option<Stage> {
    match (report, input) {
        (Filed { draft, sent_s, progress: Repair::Accepted(operation) }, Input::Answered(now)) => {
            Some(answered(finding, draft, sent_s, Some(operation), now))
        }
        (report, Input::Repaired) => {
            Some(Stage::Ended(Ending::Repaired { test: finding.test().cloned(), report }))
        }
        _ => None,
    }
}

fn answered(
    finding: Finding,
    draft: Draft,
    sent_s: f64,
    operation: Option<String>,
    progress: Progress,
) -> Stage {
    let progress = match progress {
        Progress::Pending(operation) => Repair::Accepted(operation),
        Progress::Done => Repair::Done(operation),
        Progress::Failed(error) => {
            let why = WhyUnfiled::Failed { error: Some(error), sent_s: Some(sent_s), operation };
            return Stage::Waiting { finding, report: Some(Unfiled { draft, why }) };
        }
    };
    Stage::Reported { finding, report: Filed { draft, sent_s, progress } }
}
