//! The `proposed_report` of each suspect, which the detector leaves empty.

use laggard_detect::result::{Cause, Document, ProposedReport};

/// Gives suspects the report that Compute Engine takes. A wait for input is no fault of a host.
pub fn propose_reports(document: &mut Document) {
    for suspect in document.jobs.iter_mut().flat_map(|job| &mut job.suspects) {
        suspect.proposed_report = (suspect.cause != Cause::Input).then(ProposedReport::straggler);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use laggard_detect::result::{JobResult, Suspect};

    #[test]
    fn no_report_is_proposed_for_a_rank_that_waits_for_input() {
        let suspects =
            [Cause::Gpu, Cause::Input].map(|cause| Suspect { cause, ..Suspect::default() });
        let mut document = Document {
            jobs: vec![JobResult { suspects: suspects.into(), ..JobResult::default() }],
        };
        propose_reports(&mut document);
        let proposed = document.jobs[0].suspects.iter().map(|it| it.proposed_report.is_some());
        assert_eq!(Vec::from_iter(proposed), [true, false]);
    }
}
