//! A port that carries more than its share of its host's traffic, as it does for a dead sibling.

use super::kind::{Effect, Kind, Reader, Threshold, Unit};
use crate::measure::ports::in_use;
use crate::result::Cause;
use crate::window::MemberWindow;
use crate::window::devices::PortWindow;

pub const KIND: Kind = Kind {
    label: "carries {} of its host's traffic",
    unit: Unit::Share,
    cause: Cause::Network,
    effect: Effect::SlowsTransfers,
    reader: Reader::Port(share_of_traffic),
    // A margin under the double that Amazon's Guard reports.
    threshold: Threshold::Above { floor: 0.0, times: 1.6 },
};

fn share_of_traffic(host: &MemberWindow, port: &PortWindow, bucket: i64) -> Option<f32> {
    let (mut total, mut own) = (0.0, None);
    for (used, sent) in in_use(host, bucket) {
        total += sent;
        own = own.or(std::ptr::eq(used, port).then_some(sent));
    }
    Some(own? / total)
}
