//! Answers as lines for a terminal.

use laggard_cases_core::bundle::Replayed;
use laggard_cases_core::case::{Case, CaseDetail, OtherJob};
use laggard_cases_core::config::Mode;
use laggard_cases_core::preview::Preview;
use laggard_cases_core::probe::ProbeRecord;
use laggard_cases_core::status::{Status, Stop};
use laggard_cases_core::timestamp;
pub use laggard_telemetry::text::plain;

/// The flags by which a command that is pasted later is refused if things have changed.
fn unchanged(version: Option<u64>, mode: Option<Mode>) -> String {
    let version = version.map(|version| format!(" --if-version {version}"));
    version.into_iter().chain(mode.map(|mode| format!(" --if-mode {}", mode.name()))).collect()
}

fn next_step(case: &Case, mode: Option<Mode>) -> String {
    ["test", "probe", "approve", "dismiss"].iter().fold(case.next_step.clone(), |text, verb| {
        let command = format!("`laggard cases {verb} {}", case.id);
        text.replace(&command, &(command.clone() + &unchanged(Some(case.version), mode)))
    })
}

/// `order` says how to give the order, and is followed by the flags that tie it to this preview.
pub(super) fn preview(preview: &Preview, order: &str) -> Vec<String> {
    if preview.refusal.is_some() {
        return Vec::new();
    }
    let mut lines = vec![format!("{}, which has not been done:", preview.title)];
    lines.extend(preview.effects.iter().map(|effect| format!("  {effect}")));
    if let Some(plan) = &preview.plan {
        section(&mut lines, "How the job is moved".into(), plan.steps.clone());
        section(&mut lines, "Spare hosts".into(), plan.spares.clone());
        let consent =
            plan.needs_consent.iter().map(|why| format!("Ask its owner first, because {why}."));
        section(
            &mut lines,
            "What else the job loses or risks".into(),
            plan.losses.iter().cloned().chain(consent).collect(),
        );
    }
    if let Some(problem) = &preview.problem {
        let title =
            if problem.given_up { "Laggard cannot move the job" } else { "The test would wait" };
        section(
            &mut lines,
            title.into(),
            [&problem.reason].into_iter().chain(&problem.manual_step).cloned().collect(),
        );
    }
    if let Some(request) = &preview.request {
        let items = vec![format!("{} {}", request.method, request.url), request.body.to_string()];
        section(&mut lines, "Request".into(), items);
    }
    if preview.problem.as_ref().is_none_or(|it| !it.given_up) {
        let seen = &preview.seen;
        let mut order = order.to_owned() + &unchanged(seen.version, seen.mode);
        order.extend(seen.digest.iter().map(|digest| format!(" --if-digest {digest}")));
        order.extend(seen.if_safe.then_some(" --if-safe"));
        section(&mut lines, "To do it".into(), vec![order]);
    }
    lines
}

fn section(lines: &mut Vec<String>, title: String, items: Vec<String>) {
    if !items.is_empty() {
        lines.extend([String::new(), title]);
        lines.extend(items.iter().map(|item| format!("  {item}")));
    }
}

pub(super) fn list(cases: &[Case], mode: Option<Mode>) -> Vec<String> {
    if cases.is_empty() {
        return vec!["No cases.".into()];
    }
    let row = |case: &Case| {
        let cost =
            case.suspect.job_slowdown.map_or("-".into(), |cost| format!("{:.0}%", 100.0 * cost));
        let next = case
            .problem
            .as_ref()
            .map_or(next_step(case, mode), |it| format!("Problem: {}", it.reason));
        let (state, cause) = (case.state.name().into(), case.suspect.cause.name().into());
        [
            case.id.to_string(),
            state,
            case.host.clone(),
            case.job.id.clone(),
            cause,
            cost,
            timestamp(case.changed_s),
            next,
        ]
    };
    let header =
        ["CASE", "STATE", "HOST", "JOB", "CAUSE", "COST", "SINCE", "NEXT"].map(String::from);
    columns(&Vec::from_iter([header].into_iter().chain(cases.iter().map(row)).map(Vec::from)))
}

/// Lines up the cells of rows that are equally long.
pub fn columns(rows: &[Vec<String>]) -> Vec<String> {
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let widths = Vec::from_iter((0..rows.first().map_or(0, Vec::len)).map(width));
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  "));
        cells.collect::<String>().trim_end().into()
    };
    rows.iter().map(line).collect()
}

pub(super) fn brief(case: &Case, mode: Option<Mode>) -> Vec<String> {
    let mut lines = vec![
        format!(
            "Case {}, {}: {} (version {})",
            case.id,
            case.host,
            case.state.name(),
            case.version
        ),
        format!("  {}", case.summary),
    ];
    lines.extend(case.warnings.iter().map(|warning| format!("  Warning: {warning}")));
    lines.extend(case.problem.iter().map(|problem| {
        let outlook = if problem.given_up { "given up" } else { "will be tried again" };
        format!("  Problem ({}, {outlook}): {}", problem.task.name(), problem.reason)
    }));
    lines.push(format!("  Next step: {}", next_step(case, mode)));
    lines
}

pub(super) fn detail(
    CaseDetail { case, timeline, history, probe_results, .. }: &CaseDetail,
    mode: Option<Mode>,
) -> Vec<String> {
    let mut lines = brief(case, mode);
    let mut section = |title, items| section(&mut lines, title, items);
    let (job, cause) = (&case.job, case.suspect.cause.name());
    let title = format!(
        "Evidence (cluster {}, job {}, attempt {}, cause {cause})",
        case.cluster, job.id, job.attempt
    );
    section(title, case.suspect.evidence.clone());
    for OtherJob { job, suspect, .. } in &case.also_slowed {
        let title = format!(
            "Evidence (job {}, attempt {}, cause {})",
            job.id,
            job.attempt,
            suspect.cause.name()
        );
        section(title, suspect.evidence.clone());
    }
    let facts = [
        (
            "Instance",
            case.instance
                .as_ref()
                .map(|it| format!("{} {}", it.resource, it.id))
                .unwrap_or_default(),
        ),
        ("Physical host", case.hardware.physical_host.clone()),
        ("GPUs", case.hardware.gpu_uuids.join(" ")),
        ("Former names", case.former_names.join(" ")),
        ("Cordoned", if case.cordoned { "by Laggard".into() } else { String::new() }),
    ];
    let known = facts.iter().filter(|(_, value)| !value.is_empty());
    section("Host".into(), known.map(|(name, value)| format!("{name}: {value}")).collect());
    if let Some(test) = &case.test {
        let mut items = vec![format!("Off: {}", test.migration.hosts.join(" "))];
        items.extend(
            test.moved_job.as_ref().map(|_| format!("Onto: {}", test.replacements.join(" "))),
        );
        if let (Some(before), Some(after), Some(gain)) = (test.before, test.after, test.speedup) {
            let [estimate, low, high] =
                [gain.estimate, gain.low, gain.high].map(|share| 100.0 * share);
            items.push(format!("Step: {:.3} s before, {:.3} s after", before.mean_s, after.mean_s));
            items.push(format!("Gain: {estimate:.1}% (95% interval {low:.1}% to {high:.1}%)"));
        }
        section(
            format!(
                "Test of job {} ({})",
                test.migration.job.id,
                test.outcome.map_or(test.phase.name(), |state| state.name())
            ),
            items,
        );
    }
    let probe = |ProbeRecord { result, .. }: &ProbeRecord| {
        let title =
            format!("{}  {}: {}", timestamp(result.time_s), result.host, result.result.name());
        Vec::from_iter(
            [title].into_iter().chain(result.findings.iter().map(|it| format!("  {it}"))),
        )
    };
    section("Probes of this hardware".into(), probe_results.iter().flat_map(probe).collect());
    if let Some(report) = &case.report {
        let request = &report.request;
        let mut items =
            vec![format!("{} {}", request.method, request.url), request.body.to_string()];
        items.extend(report.operation.iter().map(|operation| format!("Operation: {operation}")));
        items.extend(report.error.iter().map(|error| format!("Error: {error}")));
        items.extend(case.report_command.iter().map(|command| format!("By hand: {command}")));
        section(format!("Report ({})", report.status.name()), items);
    }
    let other = |it: &Case| {
        format!("{}  case {}, {}: {}", timestamp(it.opened_s), it.id, it.host, it.state.name())
    };
    section("Other cases of this hardware".into(), history.iter().map(other).collect());
    let events = timeline
        .iter()
        .map(|event| format!("{}  {}: {}", timestamp(event.time_s), event.by, event.text));
    section("Timeline".into(), events.collect());
    lines
}

pub(super) fn status(status: &Status) -> Vec<String> {
    let why = |Stop { id, by, since_s, reason }: &Stop| {
        let colon = if reason.is_empty() { "" } else { ": " };
        format!("by {by} at {} (number {id}){colon}{reason}", timestamp(*since_s))
    };
    let running =
        status.paused.as_ref().map_or("not paused".into(), |stop| format!("paused {}", why(stop)));
    let mut lines = vec![format!("Mode {}, {running}", status.mode.name())];
    lines.extend(status.pauses.iter().skip(1).map(|stop| format!("Also paused {}", why(stop))));
    lines.extend(
        status
            .breakers
            .iter()
            .map(|(cluster, stop)| format!("Breaker of {cluster} tripped {}", why(stop))),
    );
    lines.extend(
        status
            .holds
            .iter()
            .map(|hold| format!("{} in {} held {}", hold.host, hold.cluster, why(&hold.stop))),
    );
    lines
}

pub(super) fn logs(entries: &[serde_json::Value]) -> Vec<String> {
    let line = |entry: &serde_json::Value| {
        let text = |key: &str| entry[key].as_str().unwrap_or_default();
        let subject = match text("kind") {
            "case" => format!("case {}, {}, by {}", entry["case"], text("host"), text("by")),
            "verdict" => {
                format!("job {}, {}", text("job_id"), entry["verdict"].as_str().unwrap_or("ended"))
            }
            "automation" => format!("automation, by {}", text("by")),
            kind => kind.into(),
        };
        format!("{}  {subject}: {}", text("time"), text("message"))
    };
    if entries.is_empty() { vec!["No entries.".into()] } else { entries.iter().map(line).collect() }
}

pub(super) fn replayed(Replayed { case, recorded, replayed, .. }: &Replayed) -> Vec<String> {
    vec![
        format!("Case {case}, job {}, attempt {}", recorded.key.id, recorded.key.attempt),
        format!("  Recorded: {}. {}", recorded.verdict.name(), recorded.summary),
        format!("  Replayed: {}. {}", replayed.verdict.name(), replayed.summary),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_move_the_cursor_or_start_a_line() {
        assert_eq!(plain("é\x1b[2J\n\u{9b}\u{202e}"), r"é\u{1b}[2J\n\u{9b}\u{202e}");
    }
}
