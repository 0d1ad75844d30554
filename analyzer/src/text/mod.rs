//! Results as a person reads them in a terminal. Names are untrusted, and stay text.

pub mod history;
mod late_ranks;

pub use crate::cases::cli::plain;
use crate::clock;
use laggard_cases_core::timestamp;
use laggard_detect::result::{JobResult, NotNamed, PhaseTime, RankStack, StuckCall, Suspect};
use std::fmt::{self, Write};

/// The most names in one list.
const MAX_LISTED: usize = 12;
/// The most frames of a stack. Each layer of a model adds three.
const MAX_FRAMES: usize = 40;
/// From this far into a job, the time of day tells a reader more than the seconds do.
const LONG_AFTER_S: f64 = 3600.0;

/// One word of a command, or `blank` for a text that is empty or could pass for a flag.
fn word(text: &str, blank: &str) -> String {
    if text.is_empty() || text.starts_with('-') || plain(text) != text {
        blank.into()
    } else if text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:".contains(c)) {
        text.into()
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}

/// The `gcloud` command that files a suspect's proposed report.
///
/// An unknown zone is left for the reader to fill in: the default zone may hold a namesake.
pub fn report_command(suspect: &Suspect, project: &str, zone: &str) -> Option<String> {
    let report = suspect.proposed_report.as_ref()?;
    let mut command = format!(
        "gcloud compute instances report-host-as-faulty {} --zone={}",
        word(&suspect.host, "INSTANCE_NAME"),
        word(zone, "ZONE")
    );
    if !project.is_empty() {
        command += &format!(" --project={}", word(project, "PROJECT"));
    }
    command += &format!(" --async --disruption-schedule={}", word(&report.disruption_schedule, ""));
    for reason in &report.fault_reasons {
        let (behavior, description) = (word(&reason.behavior, ""), word(&reason.description, "''"));
        command += &format!(" --fault-reasons=behavior={behavior},description={description}");
    }
    Some(command)
}

/// Whether a migration can confirm the job's suspects. A job on one host has no other hosts to
/// keep, so a faster run elsewhere would say nothing against that one.
pub fn can_be_migrated(job: &JobResult) -> bool {
    job.host_count != 1
}

pub fn list(items: impl IntoIterator<Item = impl fmt::Display>) -> String {
    let mut items = items.into_iter();
    let shown: Vec<_> =
        items.by_ref().take(MAX_LISTED).map(|item| plain(&item.to_string())).collect();
    match items.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// A job's id, with its cluster and attempt where those say something.
fn key_name(key: &laggard_detect::result::JobKey) -> String {
    let mut name = plain(&key.id);
    if key.cluster != "default" {
        name += &format!(" in {}", plain(&key.cluster));
    }
    if key.attempt > 0 {
        name += &format!(" (attempt {})", key.attempt);
    }
    name
}

pub fn job_name(job: &JobResult) -> String {
    key_name(&job.key)
}

/// The verdict, its evidence and the next step.
pub fn answer(out: &mut String, job: &JobResult) -> fmt::Result {
    writeln!(out, "Job {}: {}", job_name(job), job.verdict.name())?;
    writeln!(out, "  {}", plain(&job.summary))?;
    write!(out, "  {}", count(job.host_count, "host"))?;
    if let Some(step_s) = job.step_time_s {
        write!(out, ", {step_s:.3} s a step")?;
    }
    if !job.signals.is_empty() {
        write!(out, ", judged from {}", list(job.signals.iter().map(|signal| signal.name())))?;
    }
    writeln!(out, ".")?;
    if !job.hosts_without_data.is_empty() {
        writeln!(out, "  No data from {}.", list(&job.hosts_without_data))?;
    }
    if !job.missing_ranks.is_empty() {
        let ranks = job.missing_ranks.iter().map(|it| process(&it.host, it.rank, it.pid));
        let differs = job.stuck_in.iter().any(|call| call.is_mismatch);
        let heading = if differs { "Not in the others' call" } else { "Never arrived" };
        writeln!(out, "  {heading}: {}.", list(ranks))?;
    }
    job.suspects.iter().try_for_each(|suspect| describe(out, suspect, job.first_data_s))?;
    stacks(out, job)?;
    let stuck = job.stuck_in.iter().map(stuck_call);
    section(out, "Ranks wait in", stuck, MAX_LISTED)?;
    late_ranks::table(out, &job.late_ranks)?;
    let phases = Vec::from_iter(job.phases.iter().filter(|it| it.most_s > 0.0).map(phase_time));
    section(out, "On the host, in the mean step", phases.into_iter(), MAX_LISTED)?;
    let findings = job.findings.iter().map(|it| format!("{}: {}", it.host, it.text));
    section(out, "Noted, and not accused", findings, MAX_LISTED)?;
    section(out, "Warnings", job.warnings.iter().cloned(), MAX_LISTED)?;
    if !job.next_step.is_empty() {
        writeln!(out, "\n  Next step: {}", plain(&job.next_step))?;
    }
    Ok(())
}

/// Where the ranks are that a hung job waits for.
pub fn stacks(out: &mut String, job: &JobResult) -> fmt::Result {
    job.stacks.iter().try_for_each(|RankStack { host, rank, frames, .. }| {
        let heading = format!("Rank {rank} on {} is at, innermost first", plain(host));
        section(out, &heading, frames.iter().cloned(), MAX_FRAMES)
    })
}

/// How to report the job's suspects to Compute Engine, for those whose names are its instances'.
pub fn report_commands(
    out: &mut String,
    job: &JobResult,
    is_instance: impl Fn(&str) -> bool,
) -> fmt::Result {
    let reportable = job.suspects.iter().filter(|it| can_be_migrated(job) && is_instance(&it.host));
    let commands: Vec<_> = reportable.filter_map(|it| report_command(it, "", "")).collect();
    if !commands.is_empty() {
        let consequence = laggard_integrations::COMPUTE_ENGINE_CONSEQUENCE;
        writeln!(out, "  Report only once a migration confirms it. {consequence}")?;
    }
    commands.iter().try_for_each(|command| writeln!(out, "    {command}"))
}

/// The answer to "why was this host not named?"
pub fn why(out: &mut String, why: &NotNamed) -> fmt::Result {
    writeln!(out, "\n  Why {} (rule {}):", plain(&why.host), plain(&why.rule))?;
    writeln!(out, "    {}", plain(&why.text))
}

/// A heading and the first `most` of its lines, if it has any.
fn section(
    out: &mut String,
    heading: &str,
    mut lines: impl ExactSizeIterator<Item = String>,
    most: usize,
) -> fmt::Result {
    if lines.len() > 0 {
        writeln!(out, "\n  {heading}:")?;
    }
    lines.by_ref().take(most).try_for_each(|line| writeln!(out, "    - {}", plain(&line)))?;
    match lines.len() {
        0 => Ok(()),
        more => writeln!(out, "    and {more} more; --json has them all."),
    }
}

fn process(host: &str, rank: Option<u32>, pid: Option<u32>) -> String {
    match (rank, pid) {
        (Some(rank), _) => format!("rank {rank} on {host}"),
        (None, Some(pid)) => format!("process {pid} on {host}"),
        (None, None) => host.into(),
    }
}

fn phase_time(PhaseTime { phase, median_s, most_s, rank, .. }: &PhaseTime) -> String {
    let (name, median, most) = (phase.replace('_', " "), 1e3 * median_s, 1e3 * most_s);
    format!("{name}: {median:.1} ms on the median rank; the most is {most:.1} ms, on rank {rank}")
}

fn stuck_call(StuckCall { op, seq, group, ranks, bytes, source, .. }: &StuckCall) -> String {
    let size = bytes.map_or(String::new(), |bytes| format!(", {bytes} bytes"));
    let at = source.as_ref().map_or(String::new(), |source| format!(", at {source}"));
    format!("{op} number {seq} of group {group}{size}: {}{at}", count(*ranks, "rank"))
}

fn describe(out: &mut String, suspect: &Suspect, first_data_s: f64) -> fmt::Result {
    write!(out, "\n  Suspect {}", plain(&suspect.host))?;
    for (noun, numbers) in [("rank", &suspect.ranks), ("GPU", &suspect.gpus)] {
        if !numbers.is_empty() {
            write!(out, "; {noun} {}", list(numbers))?;
        }
    }
    write!(out, "; cause: {}", suspect.cause.name())?;
    if let Some(slowdown) = suspect.job_slowdown {
        write!(out, "; slows the job by {:.0}%", slowdown * 100.0)?;
    }
    match suspect.flagged_after_s {
        after_s if after_s >= LONG_AFTER_S && clock::UNIX_TIMES_S.contains(&first_data_s) => {
            writeln!(out, "; named at {}", timestamp(first_data_s + after_s))?
        }
        after_s => writeln!(out, "; named {after_s:.0} s into the job")?,
    }
    suspect.evidence.iter().try_for_each(|line| writeln!(out, "    - {}", plain(line)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use laggard_detect::result::{LateRank, ProposedReport};

    fn suspect(host: &str) -> Suspect {
        let proposed_report = Some(ProposedReport::straggler());
        Suspect {
            host: host.into(),
            evidence: vec![host.into()],
            proposed_report,
            ..Default::default()
        }
    }

    /// The arguments that a real shell would give to `gcloud`.
    fn arguments(host: &str) -> Vec<String> {
        let command = report_command(&suspect(host), "p", "z").unwrap();
        let script = command.replacen("gcloud", r"printf '%s\n'", 1);
        let output = std::process::Command::new("sh").args(["-c", &script]).output().unwrap();
        String::from_utf8(output.stdout).unwrap().lines().map(Into::into).collect()
    }

    #[test]
    fn a_shell_reads_any_host_name_as_one_word() {
        for host in
            ["node-5", "a b", "it's", "$(echo x)", "`echo x`", "a;echo x", "*", "~", "\\'", "é"]
        {
            let expected = [
                "compute",
                "instances",
                "report-host-as-faulty",
                host,
                "--zone=z",
                "--project=p",
                "--async",
                "--disruption-schedule=IMMEDIATE",
                "--fault-reasons=behavior=PERFORMANCE,description=straggler node",
            ];
            assert_eq!(arguments(host), expected);
        }
    }

    #[test]
    fn a_name_that_could_be_a_flag_or_hide_text_is_left_blank() {
        for host in ["--project=other", "a\nb", "a\u{202e}b"] {
            assert_eq!(arguments(host)[3], "INSTANCE_NAME");
        }
    }

    fn late(host: &str) -> LateRank {
        LateRank {
            rank: Some(5),
            pid: None,
            host: host.into(),
            late_s: 0.037,
            last_share: 0.97,
            ..Default::default()
        }
    }

    fn printed(job: &JobResult) -> String {
        let mut out = String::new();
        answer(&mut out, job).unwrap();
        report_commands(&mut out, job, |_| true).unwrap();
        out
    }

    #[test]
    fn the_worst_late_ranks_are_shown_and_the_rest_counted() {
        let text = printed(&JobResult { late_ranks: vec![late("n5"); 10], ..Default::default() });
        let line = "    5     n5    37.0  97%\n";
        assert_eq!(text.matches(line).count(), 8, "{text}");
        assert!(text.contains("and 2 more"), "{text}");
    }

    #[test]
    fn a_suspect_late_in_a_long_job_has_the_time_of_day_if_the_data_does() {
        for (first_data_s, flagged_after_s, expected) in [
            (1.8e9, 10_860.0, "named at 2027-01-15T11:01:00Z"),
            (1.8e9, 40.0, "named 40 s into the job"),
            (12.0, 10_860.0, "named 10860 s into the job"),
        ] {
            let suspects = vec![Suspect { flagged_after_s, ..suspect("n") }];
            let text = printed(&JobResult { first_data_s, suspects, ..Default::default() });
            assert!(text.contains(expected), "{text}");
        }
    }

    #[test]
    fn a_job_on_one_host_gets_no_command_that_rests_on_a_migration() {
        for (host_count, offered) in [(1, false), (2, true)] {
            let job = JobResult { host_count, suspects: vec![suspect("n")], ..Default::default() };
            assert_eq!(["gcloud", "migration"].map(|it| printed(&job).contains(it)), [offered; 2]);
        }
    }

    #[test]
    fn no_name_reaches_the_terminal_as_a_control_sequence() {
        let name = "\x1b[2J\u{9b}\r\u{202e}";
        let mut job =
            JobResult { summary: name.into(), suspects: vec![suspect(name)], ..Default::default() };
        (job.key.id, job.key.cluster, job.hosts_without_data) =
            (name.into(), name.into(), vec![name.into()]);
        (job.late_ranks, job.warnings) = (vec![late(name)], vec![name.into()]);
        let mut out = String::new();
        answer(&mut out, &job).unwrap();
        why(&mut out, &NotNamed { host: name.into(), rule: name.into(), text: name.into() })
            .unwrap();
        assert_eq!(out.matches(r"\u{1b}[2J").count(), 11);
        assert!(!out.replace('\n', "").contains(|c: char| !c.is_ascii() || c.is_control()));
    }
}
