//! What a probe found on one host. It is stored, so a new field needs a default.

use crate::log::{Device, Rate, Setup, Test, Trouble};
use laggard_detect::named;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

named! {
    #[derive(Default)]
    #[non_exhaustive]
    Outcome {
        /// It is within 10% of what it was compared with.
        Pass = "pass",
        /// It is 10% slower or more, twice over, or it computes wrongly.
        Slow = "slow",
        /// Too noisy, nothing to compare with, or not finished.
        #[default]
        Unknown = "unknown",
    }
}

/// One test of one device.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
#[schema(as = ProbeMeasurement)]
pub struct Measurement {
    pub test: Test,
    /// Its number on the host. The collective has only 0, which stands for them all.
    pub device: usize,
    pub outcome: Outcome,
    /// Its best round.
    pub rate: Option<Rate>,
    /// The median of its peers.
    pub peers_per_s: Option<f64>,
    /// The median of its own earlier results.
    pub earlier_per_s: Option<f64>,
    /// The share by which it falls short of the one of those that decided.
    pub shortfall: Option<f64>,
}

/// One host in one run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
#[schema(as = ProbeResult)]
pub struct HostResult {
    pub run: String,
    /// When the run ended, in Unix seconds.
    pub time_s: f64,
    pub host: String,
    pub result: Outcome,
    /// Whether jobs should be kept off it: it is slow, or it alone did not finish.
    pub is_named: bool,
    pub trouble: Option<Trouble>,
    /// Why it did not pass, as sentences.
    pub findings: Vec<String>,
    /// The tests for which there was nothing to compare it with.
    pub not_compared: Vec<Test>,
    pub setup: Setup,
    pub devices: Vec<Device>,
    pub measurements: Vec<Measurement>,
}

impl HostResult {
    /// The tests in which some device was slow, each once.
    pub fn slow_tests(&self) -> Vec<Test> {
        let is_slow = |test: &Test| {
            self.measurements.iter().any(|it| it.test == *test && it.outcome == Outcome::Slow)
        };
        Test::ALL.iter().copied().filter(is_slow).collect()
    }

    /// Whether a test ran, and every device passed it.
    pub fn has_passed(&self, test: Test) -> bool {
        let mut of_test = self.measurements.iter().filter(|it| it.test == test).peekable();
        of_test.peek().is_some() && of_test.all(|it| it.outcome == Outcome::Pass)
    }
}
