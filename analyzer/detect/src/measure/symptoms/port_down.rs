//! A port that is down, while the same port on other hosts carries the job's traffic.

use super::Symptom;
use super::kind::{Effect, Kind, Load, Reader, Threshold, Unit};
use crate::measure::ports::Traffic;
use crate::result::Cause;
use crate::window::MemberWindow;
use crate::window::devices::{PortWindow, port};

pub const KIND: Kind = Kind {
    label: "is down {} of the time",
    unit: Unit::Share,
    cause: Cause::Network,
    effect: Effect::NarrowPath(load),
    reader: Reader::Port(is_down),
    threshold: Threshold::Flag,
};

/// One sibling takes over a dead port's traffic and so carries double, as Amazon's Guard reports.
const SIBLING_CARRIES: f32 = 2.0;

fn is_down(_: &MemberWindow, port: &PortWindow, bucket: i64) -> Option<f32> {
    Some(f32::from(port.series.reading(bucket, port::LINK_RATE)? == 0.0))
}

fn load(_: &Symptom, sibling: Traffic) -> Option<Load> {
    let narrow = sibling.load()?;
    Some(Load { narrow, sound: narrow / SIBLING_CARRIES })
}
