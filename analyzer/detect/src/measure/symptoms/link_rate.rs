//! A port whose link has come up at a lower rate than the same port on other hosts.

use super::Symptom;
use super::kind::{Effect, Kind, Load, Reader, Threshold, Unit};
use crate::measure::ports::Traffic;
use crate::result::Cause;
use crate::window::MemberWindow;
use crate::window::devices::{PortWindow, port};

pub const KIND: Kind = Kind {
    label: "has a link of {}",
    unit: Unit::BitsPerS,
    cause: Cause::Network,
    effect: Effect::NarrowPath(load),
    reader: Reader::Port(rate_if_up),
    // A fallback takes off a fifth of the rate or more, so this only has to be clear of rounding.
    threshold: Threshold::Below(0.9),
};

fn rate_if_up(_: &MemberWindow, port: &PortWindow, bucket: i64) -> Option<f32> {
    port.series.reading(bucket, port::LINK_RATE).filter(|&rate| rate > 0.0)
}

fn load(symptom: &Symptom, traffic: Traffic) -> Option<Load> {
    let narrow = traffic.load()?;
    Some(Load { narrow, sound: narrow * symptom.value / symptom.usual })
}
