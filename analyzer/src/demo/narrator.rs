//! Tells on standard output what the analyzer finds.

use crate::commands::print;
use crate::text::plain;
use anyhow::Result;
use laggard_cases_core::case::{CaseFilter, ReportStatus, State};
use laggard_cases_core::outside::Request;
use laggard_cases_core::{Cases, LogEntry};
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::path::Path;

#[derive(Clone, Copy)]
pub struct Narrator {
    pub start_s: f64,
    pub json: bool,
}

impl Narrator {
    /// The demo goes on if nobody reads.
    fn say(&self, text: Option<String>, mut entry: Value) {
        entry["simulated"] = true.into();
        if let Some(line) = if self.json { Some(entry.to_string()) } else { text } {
            let _ = print(&(line + "\n"));
        }
    }

    pub fn introduce(&self, url: &str, token_file: &Path, speed: u16) {
        let text = format!(
            "A SIMULATED fleet, at up to {speed} times real speed. The analyzer is the real one.\n\
             Open {url}. Its buttons take the token in {}.\n\
             Ctrl-C ends the demo, and nothing is kept.\n",
            token_file.display()
        );
        let entry =
            json!({"message": "listening", "url": url, "operator_token_file": token_file.to_str()});
        self.say(Some(text), entry);
    }

    pub fn tell(&self, entry: &LogEntry) {
        let fields: Value = serde_json::from_str(&entry.json).unwrap_or_default();
        let subject = match (&*entry.kind, fields["verdict"].as_str()) {
            ("detection", _) | ("verdict", None | Some("unknown")) => None,
            ("verdict", Some(verdict)) => Some(format!("job {}: {verdict}", entry.job_id)),
            ("case", _) => Some(format!("case {}", fields["case"])),
            (kind, _) => Some(kind.into()),
        };
        let text = subject.map(|subject| {
            let since_s = (entry.time_s - self.start_s) as u64;
            let message = fields["message"].as_str().unwrap_or_default();
            plain(&format!("{:3}:{:02}  {subject}. {message}", since_s / 60, since_s % 60))
        });
        self.say(text, fields);
    }

    /// Shows each dry-run report that is not in `told` yet, and what the reader can try next.
    pub async fn conclude(
        &self,
        cases: &Cases,
        (url, token_file): (&str, &Path),
        told: &mut BTreeSet<i64>,
    ) -> Result<()> {
        let recorded = *cases.status().reports.get(&ReportStatus::DryRun).unwrap_or(&0);
        if recorded <= told.len() as u64 {
            return Ok(());
        }
        let open = cases.list(&CaseFilter::default()).await?;
        for case in &open {
            let is_news = |_: &_| case.probing.is_none() && told.insert(case.id);
            let Some(report) = case.report.as_ref().filter(is_news) else {
                continue;
            };
            let Request { method, url: target, body } = &report.request;
            let mut text = format!(
                "\nThe dry-run report on {}, which was not sent:\n  {method} {target}\n  {body}\n\
                 The whole case: {url}/#case?id={}\n",
                case.host, case.id
            );
            if let Some(other) = open.iter().find(|it| it.state == State::Suspected) {
                text += &format!(
                    "\nThe fleet runs on. {} is yours to test, on the page or with:\n  \
                     laggard cases test {} --analyzer {url} --token-file {}\n",
                    other.host,
                    other.id,
                    token_file.display()
                );
            }
            let entry =
                json!({"message": "dry-run report", "case": case.id, "request": report.request});
            self.say(Some(text), entry);
        }
        Ok(())
    }
}
