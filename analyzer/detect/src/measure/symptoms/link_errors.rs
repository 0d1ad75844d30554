//! Symbol errors, retransmissions and the like on a port.

use super::kind::{Effect, Kind, Reader, Threshold, Unit};
use crate::result::Cause;
use crate::window::devices::port;

pub const KIND: Kind = Kind {
    label: "has {} link errors a second",
    unit: Unit::Count,
    cause: Cause::Network,
    effect: Effect::SlowsTransfers,
    reader: Reader::Port(|_, port, bucket| port.series.reading(bucket, port::ERRORS)),
    // A margin: a sound link has next to none.
    threshold: Threshold::count_above(1.0),
};
