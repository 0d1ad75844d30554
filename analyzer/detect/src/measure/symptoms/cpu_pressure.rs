//! Tasks that wait for a processor, by Linux's pressure stall information.

use super::kind::{Effect, Kind, Reader, Threshold, Unit};
use crate::result::Cause;
use crate::window::devices::cpu;

pub const KIND: Kind = Kind {
    label: "has tasks waiting for a processor {} of the time",
    unit: Unit::Share,
    cause: Cause::Cpu,
    effect: Effect::SlowsWork,
    reader: Reader::Host(|host, bucket| host.cpu.reading(bucket, cpu::PRESSURE)),
    // Margins. NCCL's threads spin, so a healthy host has some pressure.
    threshold: Threshold::Above { floor: 0.1, times: 2.0 },
};
