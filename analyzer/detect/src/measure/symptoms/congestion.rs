//! Congestion notifications and discards on a port.

use super::kind::{Effect, Kind, Reader, Threshold, Unit};
use crate::result::Cause;
use crate::window::devices::port;

pub const KIND: Kind = Kind {
    label: "has {} congestion events a second",
    unit: Unit::Count,
    cause: Cause::Network,
    effect: Effect::Congestion,
    reader: Reader::Port(|_, port, bucket| port.series.reading(bucket, port::CONGESTION)),
    // A margin: congestion control marks some packets on any busy fabric.
    threshold: Threshold::count_above(100.0),
};
