//! What one host has measured.

use crate::result::{HostResult, Outcome};
use laggard_detect::named;
use serde::{Deserialize, Serialize};
use statrs::distribution::{ContinuousCDF, StudentsT};
use statrs::statistics::{Data, Median, Statistics};
use utoipa::ToSchema;

/// How many of its hardware's latest results a host is compared with.
pub const MAX_EARLIER: usize = 16;
/// Fewer slices of time give no estimate of the noise.
const MIN_SLICES: usize = 3;
/// A result with a wider margin than this is no baseline for later ones.
const MAX_BASELINE_MARGIN: f64 = 0.1;

named! {
    /// A load.
    #[derive(Default)]
    #[non_exhaustive]
    Test {
        /// Sustained matrix products.
        #[default]
        Matmul = "matmul",
        /// Copies within a device's memory.
        Memory = "memory",
        ToDevice = "to_device",
        FromDevice = "from_device",
        /// An all-reduce among the devices of one host.
        Collective = "collective",
        /// An all-reduce between the devices of one number, a rail, on two hosts.
        Link = "link",
        /// Not a load: whether the products and copies of equal inputs were equal.
        EqualResults = "equal_results",
    }
}

named! {
    /// Why a host did not finish.
    #[non_exhaustive]
    Trouble {
        /// It never joined the run.
        Absent = "absent",
        Hung = "hung",
        Crashed = "crashed",
        /// Its transfers fail with hosts whose others work.
        Unreachable = "unreachable",
        /// It refused, because a device has a job on it.
        Busy = "busy",
        /// The run's time was up before a test could be called hung.
        OutOfTime = "out_of_time",
    }
}

/// Only hosts that are equal in all of this are compared.
#[derive(
    Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema,
)]
#[serde(default)]
#[schema(as = ProbeSetup)]
pub struct Setup {
    pub model: String,
    pub is_gpu: bool,
    pub device_count: usize,
    /// PyTorch's version.
    pub pytorch: String,
    pub is_long: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
#[schema(as = ProbeDevice)]
pub struct Device {
    /// Empty if it is not known.
    pub uuid: String,
    /// The network port that it sends through.
    pub port: Option<String>,
}

/// Operations or bytes a second.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Rate {
    pub per_s: f64,
    /// Half the width of its 95% confidence interval, as a share of it. At most 1.
    pub margin: f64,
}

impl Rate {
    /// The mean of the rates in slices of time, if there are any.
    pub fn of_slices(slices: &[f64]) -> Option<Rate> {
        let (per_s, count) = (slices.mean(), slices.len() as f64);
        let t = StudentsT::new(0.0, 1.0, count - 1.0).ok().filter(|_| slices.len() >= MIN_SLICES);
        let margin =
            t.map_or(1.0, |t| t.inverse_cdf(0.975) * slices.std_dev() / count.sqrt() / per_s);
        (per_s.is_normal() && per_s > 0.0).then_some(Rate { per_s, margin: margin.min(1.0) })
    }
}

/// One device in one step.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reading {
    pub test: Test,
    /// Counts the times that the test has run, from 0.
    pub round: usize,
    pub device: usize,
    /// `None` if it failed.
    pub rate: Option<Rate>,
    /// How many results differed from what they should have been.
    pub wrong: u32,
    /// The number of the other host of a link.
    pub partner: Option<usize>,
}

/// What a device has done in earlier runs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Earlier {
    pub test: Test,
    pub device: usize,
    /// Their median, with half their range as its margin.
    pub rate: Rate,
    pub runs: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HostLog {
    pub host: String,
    pub setup: Setup,
    pub devices: Vec<Device>,
    pub readings: Vec<Reading>,
    pub earlier: Vec<Earlier>,
    /// With what happened, in words that follow the host's name.
    pub trouble: Option<(Trouble, String)>,
}

impl HostLog {
    /// Whether it can run another step.
    pub fn is_live(&self) -> bool {
        self.trouble.is_none()
    }

    /// Takes the baselines from this hardware's earlier results, newest first.
    pub fn remember(&mut self, results: &[HostResult]) {
        let alike = results.iter().filter(|result| result.setup == self.setup).take(MAX_EARLIER);
        let mut rates = std::collections::BTreeMap::<_, Vec<f64>>::new();
        for result in alike {
            for measured in result.measurements.iter().filter(|it| it.outcome != Outcome::Slow) {
                let uuid =
                    |devices: &[Device]| devices.get(measured.device).map(|it| it.uuid.clone());
                let rate =
                    measured.rate.filter(|it| it.margin <= MAX_BASELINE_MARGIN && it.per_s > 0.0);
                if let Some(rate) = rate.filter(|_| uuid(&result.devices) == uuid(&self.devices)) {
                    rates.entry((measured.test, measured.device)).or_default().push(rate.per_s);
                }
            }
        }
        let baseline = |((test, device), rates): (_, Vec<f64>)| {
            let (per_s, runs) = (Data::new(rates.clone()).median(), rates.len());
            let margin = (Statistics::max(&rates) - Statistics::min(&rates)) / 2.0 / per_s;
            Earlier { test, device, rate: Rate { per_s, margin: margin.min(1.0) }, runs }
        };
        self.earlier = rates.into_iter().map(baseline).collect();
    }

    pub(crate) fn earlier(&self, test: Test, device: usize) -> Option<&Earlier> {
        self.earlier.iter().find(|it| (it.test, it.device) == (test, device))
    }

    /// How many rounds of a test there have been, as far as it knows.
    pub(crate) fn rounds(&self, test: Test) -> usize {
        let of_test = self.readings.iter().filter(|reading| reading.test == test);
        of_test.map(|reading| reading.round.saturating_add(1)).max().unwrap_or(0)
    }
}
