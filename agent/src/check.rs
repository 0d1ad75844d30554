//! `laggard-agent check`: runs the samplers for a moment, and says what they see.

use crate::board::View;
use crate::reason::Reason;
use crate::{Agent, clock, timings};
use laggard_telemetry::text::plain;
use std::collections::BTreeMap;
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

const STEP: Duration = Duration::from_millis(500);
/// Longer than any source may take to start.
const MAX_STEPS: usize = 24;

pub async fn run(agent: Arc<Agent>) -> anyhow::Result<()> {
    let pushers = agent.start()?;
    let _panels = timings::check(&agent);
    for pusher in &pushers {
        pusher.probe().await;
    }
    let starting = |view: &View| view.fault.as_ref().is_some_and(|f| f.reason == Reason::Starting);
    for _ in 0..MAX_STEPS {
        tokio::time::sleep(STEP).await;
        if !agent.board.views(clock::now_s()).iter().any(starting) {
            break;
        }
    }
    let views = agent.board.views(clock::now_s());
    let mut out = std::io::stdout();
    writeln!(out, "Host {}", plain(&agent.name))?;
    for line in views.iter().flat_map(describe) {
        writeln!(out, "{}", plain(&line))?;
    }
    if pushers.is_empty() {
        writeln!(out, "No --analyzer was given, so none was tried.")?;
    }
    let cut_off = views.iter().any(|view| view.source == "analyzer" && view.fault.is_some());
    anyhow::ensure!(!cut_off, "an analyzer does not take this host's reports");
    Ok(())
}

fn describe(view: &View) -> Vec<String> {
    let words = [view.source, &view.device].into_iter();
    let words = words.chain(view.labels.iter().skip(1).map(String::as_str));
    let place = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ");
    if let Some(fault) = &view.fault {
        let (label, remedy) = fault.reason.describe();
        return vec![
            format!("BLIND {place}: {label}: {}", fault.detail),
            format!("      {remedy}"),
        ];
    }
    let mut by_reason: BTreeMap<Option<Reason>, Vec<String>> = BTreeMap::new();
    for reading in &view.readings {
        by_reason.entry(reading.value.err()).or_default().push(reading.signal());
    }
    let mut lines = vec![match by_reason.remove(&None) {
        Some(seen) => format!("ok    {place}: {} of {} values", seen.len(), view.readings.len()),
        None => format!("ok    {place}"),
    }];
    for (metric, labels, _) in &view.series {
        let pairs = metric.labels.iter().skip(view.labels.len()).zip(labels);
        let pairs: Vec<_> = pairs.map(|(name, value)| format!("{name} {value}")).collect();
        lines.push(format!("      {}", pairs.join(", ")));
    }
    for (reason, signals) in by_reason {
        let Some((label, remedy)) = reason.map(Reason::describe) else { continue };
        lines.push(format!("      {label}: {}. {remedy}", signals.join(", ")));
    }
    lines
}
