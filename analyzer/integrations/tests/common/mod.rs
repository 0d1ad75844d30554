//! What the tests share: a loopback server and commands that answer from a script.

#![allow(dead_code, reason = "each test file uses a part")]

use axum::http::{HeaderMap, StatusCode, Uri};
use laggard_cases_core::Scheduler;
use laggard_cases_core::outside::{ActionError, Migration};
use laggard_detect::result::JobKey;
use laggard_integrations::{Config, Outside};
use serde_json::{Value, json};
use std::sync::{Arc, Mutex};

pub type Heard = Arc<Mutex<Vec<(Uri, HeaderMap, String)>>>;

/// Gives each request the next answer, and hands out tokens as a metadata server does. A string
/// is sent as it is.
pub async fn scripted(answers: Vec<(u16, Value)>) -> (String, Heard) {
    let (heard, answers) = (Heard::default(), Arc::new(Mutex::new(answers.into_iter())));
    let record = heard.clone();
    let answer = move |uri: Uri, headers: HeaderMap, body: String| async move {
        if uri.path().starts_with("/computeMetadata/") {
            let token =
                json!({"access_token": "token", "expires_in": 3600, "token_type": "Bearer"});
            return (StatusCode::OK, token.to_string());
        }
        record.lock().unwrap().push((uri, headers, body));
        let (status, body) = answers.lock().unwrap().next().unwrap();
        (
            StatusCode::from_u16(status).unwrap(),
            body.as_str().map_or(body.to_string(), String::from),
        )
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
    (url, heard)
}

#[track_caller]
pub fn assert_says(text: impl ToString, phrase: &str) {
    let text = text.to_string();
    assert!(text.contains(phrase), "{text:?} lacks {phrase:?}");
}

/// Takes the tables under `[cases]`, and those under `[schedulers]`.
pub fn build(cases: Value, schedulers: Value) -> Outside {
    let mut config: Config = serde_json::from_value(schedulers).unwrap();
    config.cases = serde_json::from_value(cases).unwrap();
    config.build().unwrap()
}

/// The planned move of a job's first attempt off the host `n2`.
pub async fn plan(scheduler: &dyn Scheduler, id: &str) -> Result<Migration, ActionError> {
    let (job, hosts) = (JobKey { id: id.into(), ..JobKey::default() }, vec!["n2".into()]);
    Ok(Migration { plan: scheduler.plan(&job, &hosts).await?, job, hosts })
}

/// A `bin_dir` of stand-ins for a scheduler's commands.
pub struct Commands(pub tempfile::TempDir);

impl Commands {
    pub fn new(programs: &[&str]) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/common/command");
        for program in programs {
            std::os::unix::fs::symlink(script, dir.path().join(program)).unwrap();
        }
        Commands(dir)
    }

    /// Has the command lines that hold `phrase` run `script`. The latest rule that matches counts.
    pub fn on(&self, phrase: &str, script: &str) {
        let path = self.0.path().join("rules");
        let earlier = std::fs::read_to_string(&path).unwrap_or_default();
        let rule = format!("case $line in *'{phrase}'*) {script}; exit ;; esac\n");
        std::fs::write(path, rule + &earlier).unwrap();
    }

    pub fn answer(&self, phrase: &str, text: &str) {
        self.on(phrase, &format!("printf %s '{text}'"));
    }

    /// The command lines since the last call that no rule has matched.
    pub fn others(&self) -> Vec<String> {
        let path = self.0.path().join("others");
        let lines = std::fs::read_to_string(&path).unwrap_or_default();
        std::fs::write(path, "").unwrap();
        lines.lines().map(Into::into).collect()
    }
}
