//! A move as it is stored, and in words.

use super::listed;
use super::suspension::{Field, Suspension};
use laggard_cases_core::outside::MovePlan;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

/// The owner's consent to a move that has a risk, as an annotation on the job.
pub const CONSENT: &str = "laggard/allow-move";

#[derive(Deserialize)]
#[serde(untagged)]
pub enum StoredPlan {
    Current(Box<Plan>),
    /// Earlier releases stored the UIDs of the pods that it would evict.
    Eviction {
        pods: BTreeSet<String>,
    },
}

#[derive(Serialize, Deserialize)]
pub struct Plan {
    pub method: Method,
    pub spares: Vec<String>,
    pub losses: Vec<String>,
    pub needs_consent: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Method {
    Suspend(Suspension),
    /// With the step for a person.
    ByHand(String),
}

impl Plan {
    pub fn describe(self) -> MovePlan {
        let steps = match &self.method {
            Method::Suspend(suspension) => steps(suspension),
            Method::ByHand(step) => vec![format!("A person must move the job. {step}")],
        };
        let Plan { spares, losses, needs_consent, .. } = self;
        MovePlan { steps, spares, losses, needs_consent }
    }
}

fn steps(plan: &Suspension) -> Vec<String> {
    let mut parts = plan.path.rsplit('/');
    let (name, kinds) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
    let object = format!("{}/{name}", kinds.trim_end_matches('s'));
    let (stop, start) = match plan.field {
        Field::Active => ("Deactivate Kueue's", "Activate"),
        Field::Suspend | Field::RunPolicySuspend => ("Suspend", "Resume"),
    };
    let mut steps = vec![
        "Keep the job's nodes and the spares from being scaled down until the test ends.".into(),
        format!("{stop} {object}, and wait for all {} of the job's pods to go.", plan.size),
    ];
    if !plan.fenced.is_empty() {
        steps.push(format!(
            "Taint the other free nodes ({}) {} until the new pods are placed, so that the job \
             keeps its nodes.",
            listed(&plan.fenced),
            plan.fence_effect
        ));
    }
    steps.push(format!("{start} {object}."));
    steps
}
