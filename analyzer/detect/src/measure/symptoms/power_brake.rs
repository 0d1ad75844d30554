//! NVML's power brake, or another hardware slowdown. The software power cap is no symptom: healthy
//! GPUs sit at it for whole runs.

use super::kind::{Effect, Kind, Reader, Threshold, Unit};
use super::low_clock::mild_at_a_normal_clock;
use crate::result::Cause;
use crate::window::devices::gpu;

pub const KIND: Kind = Kind {
    label: "is under a power brake or hardware slowdown {} of the time",
    unit: Unit::Share,
    cause: Cause::Gpu,
    effect: Effect::SlowsWork,
    reader: Reader::GpuChecked(
        |gpu, bucket| gpu.series.reading(bucket, gpu::BRAKE),
        mild_at_a_normal_clock,
    ),
    threshold: Threshold::Flag,
};
