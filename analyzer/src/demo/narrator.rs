//! Tells on standard output what the analyzer finds.

use crate::commands::print;
use crate::text::plain;
use anyhow::Result;
use laggard_cases::case::{CaseFilter, ReportStatus};
use laggard_cases::{Cases, LogEntry};
use serde_json::{Value, json};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

pub struct Narrator {
    start_s: f64,
    json: bool,
    concluded: AtomicBool,
}

impl Narrator {
    pub fn new(start_s: f64, json: bool) -> Narrator {
        Narrator { start_s, json, concluded: AtomicBool::new(false) }
    }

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

    /// Shows the first dry-run report, once there is one.
    pub async fn conclude(&self, cases: &Cases, url: &str) -> Result<()> {
        let recorded = cases.status().reports.get(&ReportStatus::DryRun).is_some_and(|&n| n > 0);
        if !recorded || self.concluded.swap(true, Ordering::Relaxed) {
            return Ok(());
        }
        for case in cases.list(&CaseFilter::default()).await? {
            let Some(request) = case.report.map(|report| report.request) else { continue };
            let text = format!(
                "\nThe dry-run report on {}, which was not sent:\n  {} {}\n  {}\n\
                 The whole case: {url}/#case?id={}\n\
                 The fleet runs on, with a milder straggler that is yours to test.\n",
                case.host, request.method, request.url, request.body, case.id
            );
            let entry = json!({"message": "dry-run report", "case": case.id, "request": request});
            self.say(Some(text), entry);
        }
        Ok(())
    }
}
