//! A storm of corrected memory errors.

use super::kind::{Effect, Kind, Reader, Threshold, Unit};
use crate::result::Cause;
use crate::window::devices::gpu;

pub const KIND: Kind = Kind {
    label: "has {} ECC errors a second",
    unit: Unit::Count,
    cause: Cause::Gpu,
    effect: Effect::SlowsWork,
    reader: Reader::Gpu(|gpu, bucket| gpu.series.reading(bucket, gpu::ECC_ERRORS)),
    // A margin, far under the 17,700 a second of the failing GPU in NVIDIA/DCGM issue 313.
    threshold: Threshold::count_above(100.0),
};
