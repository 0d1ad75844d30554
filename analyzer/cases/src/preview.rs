//! What an order would do, and what its sender had seen when they gave it.

use crate::case::Problem;
use crate::config::Mode;
use crate::outside::{MovePlan, Request};
use serde::{Deserialize, Serialize};
use std::hash::{DefaultHasher, Hash, Hasher};
use utoipa::ToSchema;

/// What the sender of an order saw. The order is refused if any part that it gives has changed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Seen {
    /// The case's.
    pub version: Option<u64>,
    pub mode: Option<Mode>,
    /// Stands for the `effects` of a preview, which also depend on other cases and on the guards.
    pub digest: Option<String>,
    /// The sender was not warned that the job may not survive its move. If the plan turns out to
    /// need the owner's consent, the test is called off.
    pub if_safe: bool,
}

/// All that an order would do now.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Preview {
    /// The order in a few words, such as `Declare repaired`.
    pub title: String,
    /// To be sent with the order.
    pub seen: Seen,
    /// Why the order would be refused. It then has no effects.
    pub refusal: Option<String>,
    /// As sentences.
    pub effects: Vec<String>,
    /// What an approval would send or record. Figures in it follow the evidence until then.
    pub request: Option<Request>,
    /// How the scheduler would move the job, if it was asked.
    pub plan: Option<MovePlan>,
    /// Why it has no plan. Unless that is `given_up`, a test would wait and ask again.
    pub problem: Option<Problem>,
}

/// It needs to agree only between analyzers of one build: any other refuses the order as stale.
pub(crate) fn digest(effects: &[String]) -> String {
    let mut hasher = DefaultHasher::new();
    effects.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

/// An order that concerns no one case.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Control {
    /// Stops all action on a host, or with no host on all. The same name and reason as an earlier
    /// stop's make it a repeat of that, unless it is `another`.
    Stop { host: Option<String>, another: bool },
    /// Ends one hold on a host, or with no host one pause or breaker. With no `id`, that is the only
    /// one or else the sender's oldest, and every breaker is reset along with a pause.
    Lift { host: Option<String>, id: Option<u64> },
}
