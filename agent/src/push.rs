//! Delivers the history to one analyzer, and again when that restarts.

use crate::board::Panel;
use crate::reason::{Fault, Reason};
use crate::{Agent, client, clock, lock, metrics};
use laggard_telemetry::report::{Batch, Report};
use laggard_telemetry::wire;
use reqwest::header::{CONTENT_TYPE, HeaderValue, RETRY_AFTER};
use reqwest::{Client, StatusCode, Url};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;

/// Changes when the analyzer has lost its windows.
const EPOCH: &str = "laggard-epoch";
/// Short enough that suspects are back within 30 s of the analyzer's return.
const MAX_BACK_OFF_S: f64 = 10.0;
const MAX_RETRY_AFTER_S: u64 = 120;

enum Outcome {
    Accepted { epoch: Option<HeaderValue> },
    Retry { fault: Fault, after_s: f64 },
    Refused(Fault),
}

pub struct Pusher {
    agent: Arc<Agent>,
    client: Client,
    url: Url,
    panel: Panel,
}

impl Pusher {
    pub fn new(agent: &Arc<Agent>, url: &Url) -> anyhow::Result<Self> {
        Ok(Pusher {
            agent: agent.clone(),
            client: client::build(url, agent.args.ca_file.as_deref())?,
            url: url.clone(),
            panel: agent.board.panel("analyzer", url.as_str(), f64::INFINITY),
        })
    }

    /// Pushes after each of `cuts`, and returns once they have ended and all is sent.
    pub async fn run(self, mut cuts: watch::Receiver<()>) {
        let (board, name) = (&self.agent.board, self.url.as_str());
        let interval_s = self.agent.args.report_interval;
        let (mut next, mut failures) = (0, 0);
        let (mut known_epoch, mut in_doubt) = (None, false);
        loop {
            let (held, reports) = {
                let history = lock(&self.agent.history);
                // After a failure an empty batch goes first. It costs neither side anything, and
                // its answer says where to start, so that nothing is sent twice.
                (history.held(), if in_doubt { Vec::new() } else { history.batch(next) })
            };
            board.count_dropped("push", "expired", held.start.saturating_sub(next) as usize);
            next = next.max(held.start);
            board.set(&metrics::UNSENT, &[name], (held.end - next) as f64);
            let count = reports.len();
            let probing = std::mem::take(&mut in_doubt);
            if count == 0 && !probing {
                match cuts.changed().await {
                    Ok(()) => continue,
                    Err(_) => return,
                }
            }
            let wait_s = match self.push(reports).await {
                Outcome::Accepted { epoch } => {
                    if !probing {
                        (next, failures) = (next + count as u64, 0);
                    }
                    let before = epoch.clone().and_then(|epoch| known_epoch.replace(epoch));
                    if before.is_none() || before == epoch {
                        continue;
                    }
                    tracing::info!(analyzer = name, "the analyzer restarted; sending all again");
                    // The whole fleet learns of a restart within one interval, so spread the load,
                    // unless a back-off has done so.
                    if !probing {
                        sleep(rand::random_range(0.0..interval_s)).await;
                    }
                    next = lock(&self.agent.history).held().start;
                    continue;
                }
                Outcome::Refused(_) => {
                    board.count_dropped("push", "refused", count);
                    next += count as u64;
                    continue;
                }
                Outcome::Retry { after_s, .. } => after_s + back_off_s(failures, interval_s),
            };
            (failures, in_doubt) = (failures.saturating_add(1), true);
            sleep(wait_s).await;
        }
    }

    /// Pushes a batch with no reports, which shows whether real ones would be accepted.
    pub async fn probe(&self) {
        self.push(Vec::new()).await;
    }

    async fn push(&self, reports: Vec<Report>) -> Outcome {
        let outcome = self.post(reports).await;
        let (label, fault) = match &outcome {
            Outcome::Accepted { .. } => ("accepted", None),
            Outcome::Retry { fault, .. } => ("retried", Some(fault)),
            Outcome::Refused(fault) => ("refused", Some(fault)),
        };
        self.agent.board.add(&metrics::PUSHES, &[self.url.as_str(), label], 1);
        match fault {
            Some(fault) => self.panel.fail(fault.clone()),
            None => self.panel.show([]),
        }
        outcome
    }

    async fn post(&self, reports: Vec<Report>) -> Outcome {
        let batch = Batch { host: lock(&self.agent.host).clone(), sent_s: clock::now_s(), reports };
        let body = match wire::encode(&batch) {
            Ok(body) => body,
            Err(error) => return Outcome::Refused(Fault::new(Reason::Failed, error)),
        };
        let bytes = body.len();
        let request = self.client.post(client::below(&self.url, wire::PATH));
        let request = request.header(CONTENT_TYPE, wire::CONTENT_TYPE).body(body);
        let response = match client::send(request, self.agent.args.token_file.as_deref()).await {
            Ok(response) => response,
            Err(fault) => return Outcome::Retry { fault, after_s: 0.0 },
        };
        let (status, headers) = (response.status(), response.headers());
        // Any other refusal is the analyzer's state or a setting, which can be mended.
        let about_the_batch = [StatusCode::BAD_REQUEST, StatusCode::PAYLOAD_TOO_LARGE];
        if status.is_success() {
            self.agent.board.add(&metrics::PUSHED_BYTES, &[self.url.as_str()], bytes);
            Outcome::Accepted { epoch: headers.get(EPOCH).cloned() }
        } else if about_the_batch.contains(&status) {
            Outcome::Refused(client::analyzers_fault(response).await)
        } else {
            let after_s = headers.get(RETRY_AFTER).and_then(|s| s.to_str().ok()?.parse().ok());
            let after_s = after_s.unwrap_or(0).min(MAX_RETRY_AFTER_S) as f64;
            let mut fault = client::analyzers_fault(response).await;
            if status == StatusCode::NOT_FOUND {
                fault.reason = Reason::Unreachable;
            }
            Outcome::Retry { fault, after_s }
        }
    }
}

/// Doubles up to two intervals, and is drawn from a wide range so that agents fall out of step.
fn back_off_s(failures: u32, interval_s: f64) -> f64 {
    let longest_s = interval_s / 4.0 * f64::from(1 << failures.min(3));
    rand::random_range(0.2..=1.0) * longest_s.min(MAX_BACK_OFF_S)
}

async fn sleep(seconds: f64) {
    tokio::time::sleep(Duration::from_secs_f64(seconds)).await;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fleet_cut_off_for_five_minutes_comes_back_spread_over_ten_seconds() {
        let mut arrivals = [0; 10];
        for _ in 0..16_384 {
            let (mut now_s, mut failures) = (0.0, 0);
            while now_s < 300.0 {
                now_s += back_off_s(failures, 5.0);
                failures += 1;
            }
            arrivals[(now_s - 300.0) as usize] += 1;
        }
        // In steady state a fifth of the fleet arrives in each second.
        assert!(arrivals.iter().all(|&agents| agents < 16_384 / 5), "{arrivals:?}");
    }
}
