//! NVML's thermal slowdown, by software or hardware. Temperature alone is no symptom: healthy GPUs of
//! one host run 14 °C apart.

use super::kind::{Effect, Kind, Reader, Threshold, Unit};
use super::low_clock::mild_at_a_normal_clock;
use crate::result::Cause;
use crate::window::devices::gpu;

pub const KIND: Kind = Kind {
    label: "is thermally throttled {} of the time",
    unit: Unit::Share,
    cause: Cause::Gpu,
    effect: Effect::SlowsWork,
    reader: Reader::GpuChecked(
        |gpu, bucket| gpu.series.reading(bucket, gpu::THERMAL),
        mild_at_a_normal_clock,
    ),
    threshold: Threshold::Flag,
};
