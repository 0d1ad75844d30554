//! CRC errors, replays and recoveries on a GPU's NVLinks.

use super::kind::{Effect, Kind, Reader, Threshold, Unit};
use crate::result::Cause;
use crate::window::devices::gpu;

pub const KIND: Kind = Kind {
    label: "has {} NVLink errors a second",
    unit: Unit::Count,
    cause: Cause::Gpu,
    effect: Effect::SlowsTransfers,
    reader: Reader::Gpu(|gpu, bucket| gpu.series.reading(bucket, gpu::NVLINK_ERRORS)),
    // A margin: a sound link has next to none.
    threshold: Threshold::count_above(1.0),
};
