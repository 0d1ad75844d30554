//! Answers as lines for a terminal.

use laggard_cases_core::bundle::Replayed;
use laggard_cases_core::case::{Case, CaseDetail};
use laggard_cases_core::status::{Status, Stop};
use laggard_cases_core::timestamp;

/// Spells out the characters that a terminal would obey, or that reorder text.
pub fn plain(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '\0'..='\x1f'
            | '\x7f'..='\u{9f}'
            | '\u{2028}'..='\u{202e}'
            | '\u{2066}'..='\u{2069}' => {
                out.extend(c.escape_default());
            }
            c => out.push(c),
        }
    }
    out
}

pub(super) fn list(cases: &[Case]) -> Vec<String> {
    if cases.is_empty() {
        return vec!["No cases.".into()];
    }
    let row = |case: &Case| {
        let cost =
            case.suspect.job_slowdown.map_or("-".into(), |cost| format!("{:.0}%", 100.0 * cost));
        let next = case
            .problem
            .as_ref()
            .map_or(case.next_step.clone(), |it| format!("Problem: {}", it.reason));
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
    let rows: Vec<_> = [header].into_iter().chain(cases.iter().map(row)).collect();
    let widths = rows
        .iter()
        .fold([0; 8], |widths, row| std::array::from_fn(|n| row[n].len().max(widths[n])));
    let line = |row: &[String; 8]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        cells.collect::<String>().trim_end().into()
    };
    rows.iter().map(line).collect()
}

pub(super) fn brief(case: &Case) -> Vec<String> {
    let mut lines = vec![
        format!("Case {}, {}: {}", case.id, case.host, case.state.name()),
        format!("  {}", case.summary),
    ];
    lines.extend(case.warnings.iter().map(|warning| format!("  Warning: {warning}")));
    lines.extend(case.problem.iter().map(|problem| {
        let outlook = if problem.given_up { "given up" } else { "will be tried again" };
        format!("  Problem ({}, {outlook}): {}", problem.task.name(), problem.reason)
    }));
    lines.push(format!("  Next step: {}", case.next_step));
    lines
}

pub(super) fn detail(CaseDetail { case, timeline, history, .. }: &CaseDetail) -> Vec<String> {
    let mut lines = brief(case);
    let mut section = |title: String, items: Vec<String>| {
        if !items.is_empty() {
            lines.extend(
                [String::new(), title]
                    .into_iter()
                    .chain(items.iter().map(|item| format!("  {item}"))),
            );
        }
    };
    let (job, cause) = (&case.job, case.suspect.cause.name());
    let title = format!(
        "Evidence (cluster {}, job {}, attempt {}, cause {cause})",
        case.cluster, job.id, job.attempt
    );
    section(title, case.suspect.evidence.clone());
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
            format!("Test ({})", test.outcome.map_or(test.phase.name(), |state| state.name())),
            items,
        );
    }
    if let Some(report) = &case.report {
        let request = &report.request;
        let mut items =
            vec![format!("{} {}", request.method, request.url), request.body.to_string()];
        items.extend(report.operation.iter().map(|operation| format!("Operation: {operation}")));
        items.extend(report.error.iter().map(|error| format!("Error: {error}")));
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
    let why = |Stop { by, since_s, reason }: &Stop| {
        format!(
            "by {by} at {}{}{reason}",
            timestamp(*since_s),
            if reason.is_empty() { "" } else { ": " }
        )
    };
    let running =
        status.paused.as_ref().map_or("not paused".into(), |stop| format!("paused {}", why(stop)));
    let mut lines = vec![format!("Mode {}, {running}", status.mode.name())];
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
