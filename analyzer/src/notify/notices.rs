//! What needs a person, in Slack's markup.

use crate::snapshot::Snapshot;
use crate::text::{job_name, plain};
use laggard_cases_core::Status;
use laggard_cases_core::case::{Case, ReportStatus, State};
use laggard_cases_core::notices::Notice;
use laggard_cases_core::probe::ProbePhase;
use laggard_detect::result::{JobResult, Verdict};
use reqwest::Url;
use serde_json::json;

/// The most that are taken of each evaluation. Jobs come in order of name.
const MAX_NOTICES: usize = 256;
const MAX_CHARACTERS: usize = 300;

/// Text that may hold names, as code, in which a chat formats and links nothing. The characters that
/// would end that, or mention someone, give way to ones that look like them.
fn quoted(untrusted: &str) -> String {
    let text = plain(untrusted);
    let harmless = |c| match c {
        '`' => '\'',
        '<' => '‹',
        '>' => '›',
        '@' => '＠',
        c => c,
    };
    let cut = if text.chars().count() > MAX_CHARACTERS { "…" } else { "" };
    let text: String = text.chars().take(MAX_CHARACTERS).map(harmless).collect();
    format!("`{}{cut}`", text.replace('&', "&amp;"))
}

fn link(page: &Url, view: &str, query: &[(&str, &str)], label: &str) -> String {
    let mut encoded = page.clone();
    encoded.query_pairs_mut().clear().extend_pairs(query);
    format!("<{page}#{view}?{}|{label}>", encoded.query().unwrap_or_default().replace('&', "&amp;"))
}

fn of_job(page: &Url, job: &JobResult) -> Vec<Notice> {
    let (key, name) = (&job.key, quoted(&job_name(job)));
    let query =
        [("cluster", &*key.cluster), ("id", &key.id), ("attempt", &key.attempt.to_string())];
    let link = link(page, "job", &query, "Open the job");
    let hang = (job.verdict == Verdict::Hung).then(|| Notice {
        subject: json!(["hang", key]).to_string(),
        line: format!("*Hung job:* {name}. {} {link}", quoted(&job.summary)),
    });
    let suspects = job.suspects.iter().map(|suspect| {
        let by = suspect
            .job_slowdown
            .map(|share| format!(" by {:.0}%", share * 100.0))
            .unwrap_or_default();
        Notice {
            subject: json!(["suspect", key.cluster, key.id, suspect.host]).to_string(),
            line: format!(
                "*Suspected straggler:* {} slows job {name}{by}. {link}",
                quoted(&suspect.host)
            ),
        }
    });
    hang.into_iter().chain(suspects).collect()
}

/// Why a case goes no further by itself. A new suspect has been told of as such.
fn need(case: &Case) -> Option<&'static str> {
    let report = case.report.as_ref().map(|report| report.status);
    let probe = case.probing.as_ref().map(|probe| probe.phase);
    if report == Some(ReportStatus::Failed) {
        Some("its report has failed")
    } else if case.problem.as_ref().is_some_and(|it| it.given_up || it.manual_step.is_some()) {
        Some("Laggard cannot do its next step")
    } else if probe == Some(ProbePhase::ByHand) {
        Some("its probe must be run by hand")
    } else if case.state == State::Inconclusive && probe.is_none() {
        Some("its test proved nothing")
    } else {
        let waits = matches!(report, Some(ReportStatus::Proposed | ReportStatus::DryRun));
        (case.state == State::Confirmed && waits).then_some("it is confirmed, and its report waits")
    }
}

fn of_case(page: &Url, case: &Case) -> Option<Notice> {
    let (need, id) = (need(case)?, case.id);
    let link = link(page, "case", &[("id", &id.to_string())], "Open the case");
    Some(Notice {
        subject: json!(["case", id, need]).to_string(),
        line: format!(
            "*Case {id} needs a person:* {need}. Host {}. {} {link}",
            quoted(&case.host),
            quoted(&case.next_step)
        ),
    })
}

pub fn all(page: &Url, snapshot: &Snapshot, cases: &[Case], status: &Status) -> Vec<Notice> {
    let breakers = status.breakers.iter().map(|(cluster, stop)| Notice {
        subject: json!(["breaker", stop.id]).to_string(),
        line: format!(
            "*The breaker has stopped automation* in {}. {} <{page}|Open Laggard>",
            quoted(cluster),
            quoted(&stop.reason)
        ),
    });
    let jobs = snapshot
        .document
        .jobs
        .iter()
        .filter(|job| matches!(job.verdict, Verdict::Hung | Verdict::Straggler));
    let cases = cases.iter().filter_map(|case| of_case(page, case)).take(MAX_NOTICES);
    breakers.chain(cases).chain(jobs.flat_map(|job| of_job(page, job)).take(MAX_NOTICES)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use laggard_cases_core::case::{Problem, Report};
    use laggard_detect::result::{JobKey, Suspect};

    #[test]
    fn a_name_can_mention_nobody_link_nowhere_and_end_no_quote() {
        let name = format!("`<!channel> @here <@U1> <http://evil|x>\n&lt;*{}", "x".repeat(500));
        let job = JobResult {
            key: JobKey { cluster: "a|b>".into(), id: name.clone(), attempt: 0 },
            verdict: Verdict::Hung,
            summary: name.clone(),
            suspects: vec![Suspect { host: name, ..Suspect::default() }],
            ..JobResult::default()
        };
        let notices = of_job(&"https://laggard.example/".parse().unwrap(), &job);
        assert_eq!(notices.len(), 2);
        for Notice { line, .. } in notices {
            let count = |c| line.matches(c).count();
            assert_eq!(['<', '>', '@', '\n', '`'].map(count), [1, 1, 0, 0, 4], "{line}");
            let link = line.split_once('<').unwrap().1;
            assert!(
                link.starts_with("https://laggard.example/#job?cluster=a%7Cb%3E&amp;id=%60%3C"),
                "{link}"
            );
            assert!(link.matches('|').count() == 1 && !line.contains("&lt;") && line.len() < 1600);
        }
    }

    #[test]
    fn a_case_needs_a_person_only_where_it_goes_no_further_by_itself() {
        let case = |state, status: Option<_>| Case {
            state,
            report: status.map(|status| Report { status, ..Report::default() }),
            ..Case::default()
        };
        let retrying = Case { problem: Some(Problem::default()), ..case(State::Testing, None) };
        let given_up = Case {
            problem: Some(Problem { given_up: true, ..Problem::default() }),
            ..retrying.clone()
        };
        for (case, needs) in [
            (case(State::Suspected, None), false),
            (case(State::Confirmed, Some(ReportStatus::Approved)), false),
            (case(State::Reported, Some(ReportStatus::Done)), false),
            (retrying, false),
            (given_up, true),
            (case(State::Inconclusive, None), true),
            (case(State::Confirmed, Some(ReportStatus::Proposed)), true),
            (case(State::Confirmed, Some(ReportStatus::DryRun)), true),
            (case(State::Suspected, Some(ReportStatus::Failed)), true),
        ] {
            assert_eq!(need(&case).is_some(), needs, "{case:?}");
        }
    }
}
