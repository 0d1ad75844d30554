//! Takes a pod's service account token as that of its node's agent.
//!
//! The API server is asked once for each token, and again from time to time while no push waits. So
//! detection goes on through an outage of the control plane.

use super::problem::Problem;
use super::tokens::Holder;
use anyhow::{Result, anyhow};
use axum::http::StatusCode;
use laggard_integrations::{ConfigError, PodTokenSettings, TokenReviewer};
use ring::digest::{SHA256, digest};
use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use tokio::sync::Semaphore;
use tokio::time::Instant;

/// With 16,384 hosts that is 27 reviews a second.
const REVIEW_EVERY: Duration = Duration::from_secs(600);
/// How long a token stays good with no word from the API server: the usual life of a pod's token.
const TRUSTED_FOR: Duration = Duration::from_secs(3600);
/// How long a refusal stands, and the wait after a review that could not be had.
const ASK_AGAIN: Duration = Duration::from_secs(60);
const REVIEWS_AT_ONCE: usize = 16;
const LONGEST_WAIT: Duration = Duration::from_secs(8);
/// Four for each of `detect.max_hosts`. Refusals may take half, so they cannot crowd out good tokens.
const MAX_KNOWN: usize = 1 << 18;

pub struct PodTokens {
    reviewer: TokenReviewer,
    cluster: String,
    turns: Semaphore,
    known: Mutex<Known>,
}

type Outcome = Result<Arc<Holder>, String>;

struct Review {
    outcome: Outcome,
    due: Instant,
    expires: Instant,
}

/// By each token's SHA-256.
#[derive(Default)]
struct Known {
    reviews: HashMap<Vec<u8>, Review>,
    swept: Option<Instant>,
}

impl Known {
    /// What was last said of a token, and whether the caller is to ask again.
    fn recall(&mut self, hash: &[u8], now: Instant) -> Option<(Outcome, bool)> {
        let review = self.reviews.get_mut(hash).filter(|review| now < review.expires)?;
        let is_due = now >= review.due;
        if is_due {
            review.due = now + ASK_AGAIN;
        }
        Some((review.outcome.clone(), is_due))
    }

    fn note(&mut self, hash: Vec<u8>, outcome: Outcome, now: Instant) {
        if self.swept.is_none_or(|swept| now >= swept + ASK_AGAIN) {
            self.reviews.retain(|_, review| now < review.expires);
            self.swept = Some(now);
        }
        let (life, room) =
            if outcome.is_ok() { (TRUSTED_FOR, MAX_KNOWN) } else { (ASK_AGAIN, MAX_KNOWN / 2) };
        self.reviews.remove(&hash);
        if self.reviews.len() < room {
            let review = Review { outcome, due: now + REVIEW_EVERY, expires: now + life };
            self.reviews.insert(hash, review);
        }
    }
}

/// Whether it is shaped like a JSON web token. Nothing else is sent to the API server.
pub fn may_be_a_pods(token: &str) -> bool {
    token.starts_with("eyJ") && token.matches('.').count() == 2
}

fn hash(token: &str) -> Vec<u8> {
    digest(&SHA256, token.as_bytes()).as_ref().to_vec()
}

impl PodTokens {
    pub fn new(settings: &PodTokenSettings) -> Result<Arc<PodTokens>> {
        let reviewer = TokenReviewer::new(settings).map_err(|error| match error {
            ConfigError::Setting(fault) => anyhow!("access.{fault}"),
            other => other.into(),
        })?;
        let (cluster, turns) = (settings.cluster.clone(), Semaphore::new(REVIEWS_AT_ONCE));
        Ok(Arc::new(PodTokens { reviewer, cluster, turns, known: Mutex::default() }))
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub async fn holder(self: &Arc<Self>, token: &str) -> Result<Arc<Holder>, Problem> {
        let recalled = self.known().recall(&hash(token), Instant::now());
        let outcome = match recalled {
            Some((outcome, is_due)) => {
                if is_due {
                    let (this, token) = (self.clone(), token.to_string());
                    tokio::spawn(async move { this.review(&token).await });
                }
                outcome
            }
            None => self.review(token).await.map_err(|error| {
                let why = format!("the token cannot be checked with Kubernetes: {error}");
                Problem::new(StatusCode::SERVICE_UNAVAILABLE, why)
            })?,
        };
        outcome.map_err(|why| Problem::new(StatusCode::UNAUTHORIZED, why))
    }

    async fn review(&self, token: &str) -> Result<Outcome> {
        let _turn = tokio::time::timeout(LONGEST_WAIT, self.turns.acquire())
            .await
            .map_err(|_| anyhow!("too many are waiting"))?;
        let agent_of = |host| Arc::new(Holder::AgentOf { host, cluster: self.cluster.clone() });
        let outcome = self.reviewer.node_of(token).await?.map(agent_of);
        self.known().note(hash(token), outcome.clone(), Instant::now());
        Ok(outcome)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_outlasts_an_hour_of_silence_from_the_api_server_and_no_refusal() {
        let (mut known, start) = (Known::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        known.note(hash("a"), Ok(Arc::new(Holder::AnyAgent)), start);
        let mut ask =
            |seconds| known.recall(&hash("a"), at(seconds)).map(|(it, due)| (it.is_ok(), due));
        let (good, due) = (Some((true, false)), Some((true, true)));
        assert_eq!(
            [599, 600, 659, 660, 3599, 3600].map(&mut ask),
            [good, due, good, due, due, None]
        );

        known.note(hash("b"), Ok(Arc::new(Holder::AnyAgent)), at(4000));
        known.note(hash("b"), Err("its pod is gone".into()), at(4600));
        assert!(known.recall(&hash("b"), at(4659)).unwrap().0.is_err());
        assert!(known.recall(&hash("b"), at(4660)).is_none());
        assert_eq!(known.reviews.len(), 1);
    }
}
