//! Sentences for what counters show.

use super::percent;
use crate::impact::busy_gpus::BusyGpu;
use crate::impact::symptoms::{PricedSymptom, Pricing};
use crate::measure::symptoms::{Load, Symptom, Unit};

const GIGA: f32 = 1e9;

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
        Pricing::Traffic(Load { narrow, sound }) => format!(
            "The job's traffic fills that path {} of the time; a healthy one, {}.",
            percent(narrow),
            percent(sound)
        ),
        Pricing::ClockAlone | Pricing::NoSlowdown | Pricing::LikeAnotherHost => return Vec::new(),
    }]
}

pub fn symptom(symptom: &Symptom) -> String {
    let device = match (symptom.gpu, &symptom.port) {
        (Some(index), _) => format!("GPU {index}"),
        (None, Some(name)) => format!("Port {name}"),
        (None, None) => "The host".into(),
    };
    let reading = |value: f32| match symptom.kind.unit {
        Unit::Share => percent(value),
        Unit::Count => format!("{value:.0}"),
        Unit::Megahertz => format!("{value:.0} MHz"),
        Unit::BytesPerS => format!("{:.0} GB/s", value / GIGA),
        Unit::BitsPerS => format!("{:.0} Gb/s", value / GIGA),
    };
    let finding = symptom.kind.label.replace("{}", &reading(symptom.value));
    format!("{device} {finding}; its peers, {}.", reading(symptom.usual))
}
