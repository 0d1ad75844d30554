//! Sentences for what counters show.

use super::percent;
use crate::impact::busy_gpus::BusyGpu;
use crate::impact::symptoms::{PricedSymptom, Pricing};
use crate::measure::symptoms::{Kind, Symptom};

pub fn busy_gpu(gpu: &BusyGpu) -> Vec<String> {
    let what =
        if gpu.idles { "sits idle within each step, as if starved of input," } else { "computes" };
    vec![format!(
        "GPU {} {what} for {} of the time while its peers wait.",
        gpu.index,
        percent(gpu.delay)
    )]
}

pub fn pricing(symptom: &PricedSymptom) -> Vec<String> {
    vec![match symptom.pricing {
        Pricing::JobSlowed(by) => {
            format!("The job has been {} slower since that began.", percent(by))
        }
        Pricing::Traffic { on_this, on_sound } => format!(
            "The job's traffic fills that path {} of the time; a sound one, {}.",
            percent(on_this),
            percent(on_sound)
        ),
        Pricing::Storm { achieved } => format!(
            "While it transfers, the job gets only {} of the link's rate.",
            percent(achieved)
        ),
        Pricing::ClockAlone | Pricing::NoSlowdown | Pricing::LikeAnotherHost => return Vec::new(),
    }]
}

pub fn symptom(symptom: &Symptom) -> String {
    let Symptom { kind, value, usual, .. } = *symptom;
    let device = match (symptom.gpu, &symptom.port) {
        (Some(index), _) => format!("GPU {index}"),
        (None, Some(name)) => format!("Port {name}"),
        (None, None) => "The host".into(),
    };
    let shares = |what: &str| {
        format!("{device} {what} {} of the time; its peers, {}.", percent(value), percent(usual))
    };
    let rates =
        |what: &str| format!("{device} has {value:.0} {what} a second; its peers, {usual:.0}.");
    match kind {
        Kind::Thermal => shares("is thermally throttled"),
        Kind::PowerBrake => shares("is under a power brake or hardware slowdown"),
        Kind::Steal => shares("has its processors stolen"),
        Kind::Pressure => shares("has tasks waiting for a processor"),
        Kind::LowClock => {
            format!("{device} runs at {value:.0} MHz under load; its peers, at {usual:.0} MHz.")
        }
        Kind::EccStorm => rates("ECC errors"),
        Kind::PcieReplays => rates("PCIe replays"),
        Kind::NvlinkErrors => rates("NVLink errors"),
        Kind::PortErrors => rates("link errors"),
        Kind::Congestion => rates("congestion events"),
        Kind::PcieDowngrade => {
            format!(
                "{device} has a PCIe link of {:.0} GB/s; its peers, {:.0} GB/s.",
                value / 1e9,
                usual / 1e9
            )
        }
        Kind::LinkRate => {
            format!("{device} has a link of {} of its peers' rate.", percent(value / usual))
        }
        Kind::DeadSibling => {
            format!(
                "{device} carries {} of its host's traffic; its peers, {}.",
                percent(value),
                percent(usual)
            )
        }
    }
}
