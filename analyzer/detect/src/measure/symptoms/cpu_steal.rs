//! Processor time that the hypervisor gives to other guests.

use super::kind::{Effect, Kind, Reader, Threshold, Unit};
use crate::result::Cause;
use crate::window::devices::cpu;

pub const KIND: Kind = Kind {
    label: "has its processors stolen {} of the time",
    unit: Unit::Share,
    cause: Cause::Cpu,
    effect: Effect::SlowsWork,
    reader: Reader::Host(|host, bucket| host.cpu.reading(bucket, cpu::STEAL)),
    // Margins. The floor is the least slowdown for which a host is named by default.
    threshold: Threshold::Above { floor: 0.03, times: 3.0 },
};
