//! The stages of a case. Each holds only what can be true in it: an ended case has no cordon, a
//! confirmed one has a test or a probe, and only an approved report can be sent.

use crate::case::{Speedup, State, StepTime};
use crate::outside::{Instance, Migration, Request};
use laggard_detect::result::JobKey;
use serde::{Deserialize, Serialize};

/// Declares types that are stored. A later release reads them, so a new field needs a default.
macro_rules! stored {
    ($($item:item)*) => {$(
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        $item
    )*};
}

stored! {
    pub(crate) enum Stage {
        /// Nothing is under way: it waits for more evidence, a test or a person.
        Waiting { finding: Finding, report: Option<Unfiled> },
        Testing { test: Test, phase: TestPhase, cordon: Cordon, report: Option<Unfiled> },
        /// `doubted_s` is when the report was last sent, if that try may have arrived.
        Approved { finding: Finding, report: Draft, doubted_s: Option<f64> },
        /// The provider may have the report, so nobody can end the case.
        Sending { finding: Finding, report: Draft, sent_s: f64 },
        Reported { finding: Finding, report: Filed },
        Ended(Ending),
    }

    /// What the last test has shown against the host.
    pub(crate) enum Finding {
        /// Nothing. A test here was called off, or came before the host was slow again.
        Suspected(Option<EndedTest>),
        Inconclusive(EndedTest),
        Confirmed(EndedTest, Cordon),
        /// A probe has confirmed it, and no test has.
        Probed(Option<EndedTest>, Cordon),
    }

    pub(crate) enum Ending {
        Cleared { test: EndedTest, report: Option<Unfiled> },
        Closed { test: Option<EndedTest>, report: Option<Unfiled> },
        Dismissed { test: Option<EndedTest>, report: Option<Unfiled> },
        Repaired { test: Option<EndedTest>, report: Filed },
    }

    #[derive(Copy)]
    pub(crate) enum Cordon {
        /// The host has none, or someone else's.
        Absent,
        /// Laggard has asked for one. It counts from before the answer, in case none comes.
        Ours,
    }

    /// A move of a job off its suspects.
    pub(crate) struct Test {
        pub started_by: Starter,
        pub started_s: f64,
        /// When its present phase began, or when it ended.
        pub phase_s: f64,
        /// The cases that are tested together. The first leads.
        pub cases: Vec<i64>,
        pub migration: Migration,
        /// Whether it is called off if the job may not survive the move.
        #[serde(default)]
        pub if_safe: bool,
    }

    pub(crate) enum Starter {
        Policy,
        Operator(String),
        /// Someone moved the job without Laggard.
        Hand,
    }

    pub(crate) enum TestPhase {
        Planning,
        Cordoning { is_done: bool },
        Moving,
        /// Until the job runs again.
        Waiting,
        Measuring(Measurement),
    }

    #[derive(Default)]
    pub(crate) struct Measurement {
        /// The attempt that runs without the hosts.
        pub moved_job: JobKey,
        pub replacements: Vec<String>,
        pub before: Option<StepTime>,
        pub after: Option<StepTime>,
        pub speedup: Option<Speedup>,
    }

    pub(crate) struct EndedTest {
        pub test: Test,
        pub measurement: Option<Measurement>,
        /// `None` if it was called off.
        pub outcome: Option<Outcome>,
    }

    #[derive(Copy)]
    pub(crate) enum Outcome {
        Confirmed,
        Cleared,
        Inconclusive,
    }

    /// The text of a report. Until the provider has found the machine, it has only its id.
    #[derive(Default)]
    pub(crate) struct Draft {
        pub request_id: String,
        pub provider: String,
        pub instance: Instance,
        pub request: Request,
        /// `None` if nobody has, or `auto` mode did.
        pub approved_by: Option<String>,
    }

    /// A report that is not on its way, and that the provider is not known to have.
    pub(crate) struct Unfiled {
        pub draft: Draft,
        pub why: WhyUnfiled,
    }

    pub(crate) enum WhyUnfiled {
        Proposed,
        DryRun,
        /// The case ended, or turned out to be about another machine.
        Withdrawn,
        /// It had no effect. `sent_s` is known if the provider took it first.
        Failed { error: Option<String>, sent_s: Option<f64>, operation: Option<String> },
        /// It was sent, and no answer came. Until a person has `settled` that, it counts as filed.
        InDoubt { error: Option<String>, sent_s: f64, settled: bool },
    }

    /// A report that the provider has.
    pub(crate) struct Filed {
        pub draft: Draft,
        pub sent_s: f64,
        pub progress: Repair,
    }

    pub(crate) enum Repair {
        /// With the provider's name for its work on the report.
        Accepted(String),
        Done(Option<String>),
    }
}

impl Test {
    /// Whether this case does the steps that concern the job.
    pub fn is_led_by(&self, case: i64) -> bool {
        self.cases.first() == Some(&case)
    }
}

impl Draft {
    pub fn is_written(&self) -> bool {
        !self.provider.is_empty()
    }
}

impl Unfiled {
    /// Whether it is kept up to date, and may yet be sent as it is.
    pub fn is_live(&self) -> bool {
        matches!(self.why, WhyUnfiled::Proposed | WhyUnfiled::DryRun)
    }

    pub fn is_in_doubt(&self) -> bool {
        matches!(self.why, WhyUnfiled::InDoubt { settled: false, .. })
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.why, WhyUnfiled::Failed { .. } | WhyUnfiled::InDoubt { .. })
    }
}

impl Repair {
    pub fn operation(&self) -> Option<&String> {
        match self {
            Repair::Accepted(operation) => Some(operation),
            Repair::Done(operation) => operation.as_ref(),
        }
    }
}

impl Outcome {
    pub fn state(self) -> State {
        match self {
            Outcome::Confirmed => State::Confirmed,
            Outcome::Cleared => State::Cleared,
            Outcome::Inconclusive => State::Inconclusive,
        }
    }
}

impl Finding {
    pub fn test(&self) -> Option<&EndedTest> {
        match self {
            Finding::Suspected(test) | Finding::Probed(test, _) => test.as_ref(),
            Finding::Inconclusive(test) | Finding::Confirmed(test, _) => Some(test),
        }
    }
}

impl Stage {
    /// Its name in the API, which tells findings apart, and not how far a report has got.
    pub fn state(&self) -> State {
        match (self, self.finding()) {
            (Stage::Reported { .. }, _) => State::Reported,
            (Stage::Ended(Ending::Cleared { .. }), _) => State::Cleared,
            (Stage::Ended(Ending::Closed { .. }), _) => State::Closed,
            (Stage::Ended(Ending::Dismissed { .. }), _) => State::Dismissed,
            (Stage::Ended(Ending::Repaired { .. }), _) => State::Repaired,
            (_, None) => State::Testing,
            (_, Some(Finding::Suspected(_))) => State::Suspected,
            (_, Some(Finding::Inconclusive(_))) => State::Inconclusive,
            (_, Some(Finding::Confirmed(..) | Finding::Probed(..))) => State::Confirmed,
        }
    }

    pub fn finding(&self) -> Option<&Finding> {
        match self {
            Stage::Waiting { finding, .. }
            | Stage::Approved { finding, .. }
            | Stage::Sending { finding, .. }
            | Stage::Reported { finding, .. } => Some(finding),
            Stage::Testing { .. } | Stage::Ended(_) => None,
        }
    }

    /// Whether a test of it can begin.
    pub fn awaits_test(&self) -> bool {
        matches!(self, Stage::Waiting { .. }) && self.state() != State::Confirmed
    }

    /// Whether it is open, with no report that the provider has or may be getting.
    pub fn can_end(&self) -> bool {
        matches!(self, Stage::Waiting { .. } | Stage::Testing { .. } | Stage::Approved { .. })
    }

    pub fn running_test(&self) -> Option<(&Test, &TestPhase)> {
        match self {
            Stage::Testing { test, phase, .. } => Some((test, phase)),
            _ => None,
        }
    }

    pub fn ended_test(&self) -> Option<&EndedTest> {
        match self {
            Stage::Ended(Ending::Cleared { test, .. }) => Some(test),
            Stage::Ended(
                Ending::Closed { test, .. }
                | Ending::Dismissed { test, .. }
                | Ending::Repaired { test, .. },
            ) => test.as_ref(),
            open => open.finding()?.test(),
        }
    }

    /// The test that runs, or else the last.
    pub fn test(&self) -> Option<&Test> {
        self.running_test().map(|(test, _)| test).or(self.ended_test().map(|ended| &ended.test))
    }

    pub fn measurement(&self) -> Option<&Measurement> {
        match self.running_test() {
            Some((_, TestPhase::Measuring(measurement))) => Some(measurement),
            _ => self.ended_test()?.measurement.as_ref(),
        }
    }

    /// Whether the case needs its host kept out of service by Laggard's cordon.
    pub fn holds_cordon(&self) -> bool {
        matches!(self, Stage::Testing { cordon: Cordon::Ours, .. })
            || matches!(
                self.finding(),
                Some(Finding::Confirmed(_, Cordon::Ours) | Finding::Probed(_, Cordon::Ours))
            )
    }

    pub fn unfiled(&self) -> Option<&Unfiled> {
        match self {
            Stage::Waiting { report, .. }
            | Stage::Testing { report, .. }
            | Stage::Ended(
                Ending::Cleared { report, .. }
                | Ending::Closed { report, .. }
                | Ending::Dismissed { report, .. },
            ) => report.as_ref(),
            _ => None,
        }
    }

    /// The report that is cleared for sending, or on its way.
    pub fn outgoing(&self) -> Option<&Draft> {
        match self {
            Stage::Approved { report, .. } | Stage::Sending { report, .. } => Some(report),
            _ => None,
        }
    }

    /// Whether a report was sent, and it is not known whether it arrived.
    pub fn is_in_doubt(&self) -> bool {
        matches!(self, Stage::Sending { .. } | Stage::Approved { doubted_s: Some(_), .. })
            || self.unfiled().is_some_and(Unfiled::is_in_doubt)
    }

    /// Whether the provider has a report, or may have, and no repair has followed.
    pub fn awaits_repair(&self) -> bool {
        matches!(self, Stage::Reported { .. }) || self.is_in_doubt()
    }

    /// Whether the provider has ever had a report of it, or may have.
    pub fn was_reported(&self) -> bool {
        let was_in_doubt = |report: &Unfiled| matches!(report.why, WhyUnfiled::InDoubt { .. });
        self.awaits_repair()
            || matches!(self, Stage::Ended(Ending::Repaired { .. }))
            || self.unfiled().is_some_and(was_in_doubt)
    }

    /// Whether the provider has done all that it will with the report.
    pub fn is_dealt_with(&self) -> bool {
        matches!(self, Stage::Reported { report: Filed { progress: Repair::Done(_), .. }, .. })
    }
}
