//! The `proposed_report` of each suspect, which the detector leaves empty.

use laggard_detect::result::{Cause, JobResult, ProposedReport};

/// Gives suspects the report that Compute Engine takes. A wait for input is no fault of a host.
pub fn propose_reports(job: &mut JobResult) {
    for suspect in &mut job.suspects {
        suspect.proposed_report = (suspect.cause != Cause::Input).then(ProposedReport::straggler);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use laggard_detect::result::Suspect;

    #[test]
    fn no_report_is_proposed_for_a_rank_that_waits_for_input() {
        let suspects =
            [Cause::Gpu, Cause::Input].map(|cause| Suspect { cause, ..Suspect::default() });
        let mut job = JobResult { suspects: suspects.into(), ..JobResult::default() };
        propose_reports(&mut job);
        let proposed = job.suspects.iter().map(|it| it.proposed_report.is_some());
        assert_eq!(Vec::from_iter(proposed), [true, false]);
    }
}
