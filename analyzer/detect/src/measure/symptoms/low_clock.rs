//! An SM clock that is held low while the GPU computes.

use super::kind::{Beside, Effect, Kind, Reader, Strength, Threshold, Unit};
use crate::result::Cause;
use crate::window::devices::gpu;

pub const KIND: Kind = Kind {
    label: "runs at {} under load",
    unit: Unit::Megahertz,
    cause: Cause::Gpu,
    effect: Effect::LowClock,
    reader: Reader::GpuChecked(
        |gpu, bucket| gpu.series.reading(bucket, gpu::CLOCK),
        unless_it_works_harder,
    ),
    // A margin of more than twice the 3% by which the GPUs of an old fleet differ.
    threshold: Threshold::Below(0.92),
};

/// The power cap is not taken to explain a clock under this share of its peers'. A margin.
const LEAST_AT_THE_CAP: f32 = 0.82;
/// A GPU with this share of its peers' power draws as much as they do. A margin: Amazon's Guard
/// reports 10 to 15% less where power delivery is faulty.
const SAME_POWER: f32 = 0.97;
/// A slow GPU completes as many tensor cycles as the peers that wait for it. Outside these shares of
/// theirs it has other work: far more, at its power limit, or next to none. Margins.
const SAME_WORK: std::ops::Range<f32> = 0.25..1.4;
/// Without tensor cycles, this share of its peers' power shows more work. A margin.
const FAR_MORE_POWER: f32 = 1.4;
/// A clock over this share of its peers' is within the 3% of an old fleet, and a point more.
const NORMAL_CLOCK: f32 = 0.96;

/// A GPU with more work than its peers gives up some clock to stay within its power limit.
fn unless_it_works_harder(gpu: &Beside) -> Strength {
    let is_far_lower = gpu.clock.is_some_and(|clock| clock <= LEAST_AT_THE_CAP);
    let draws_less = gpu.power.is_some_and(|power| power < SAME_POWER);
    let has_other_work = match gpu.work {
        Some(work) => !SAME_WORK.contains(&work),
        None => gpu.power.is_some_and(|power| power > FAR_MORE_POWER),
    };
    if (is_far_lower || draws_less) && !has_other_work { Strength::Full } else { Strength::Absent }
}

/// Throttling that leaves the clock as it was slows nothing.
pub fn mild_at_a_normal_clock(gpu: &Beside) -> Strength {
    if gpu.clock.is_some_and(|clock| clock > NORMAL_CLOCK) {
        Strength::Mild
    } else {
        Strength::Full
    }
}
