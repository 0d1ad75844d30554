//! InfiniBand's `port_xmit_wait`: ticks in which a port had data and no credit to send it.
//!
//! The cause lies further along the path, as often at a slow receiver as at this port, so the
//! sender is never named for it.

use super::kind::{Effect, Kind, Reader, Threshold, Unit};
use crate::result::Cause;
use crate::window::devices::port;

pub const KIND: Kind = Kind {
    label: "waits to send for {} ticks a second",
    unit: Unit::Count,
    cause: Cause::Network,
    effect: Effect::BackPressure,
    reader: Reader::Port(|_, port, bucket| port.series.reading(bucket, port::TRANSMIT_WAIT)),
    // A tick's length is not given, so it is the comparison that counts. The floor is a margin for
    // peers that read zero: even with ticks of a microsecond, it is a hundredth of the time.
    threshold: Threshold::count_above(10_000.0),
};
