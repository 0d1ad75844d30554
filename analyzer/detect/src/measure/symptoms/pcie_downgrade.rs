//! A PCIe link that has trained down to fewer lanes or an earlier generation.

use super::Symptom;
use super::kind::{Effect, Kind, Load, Reader, Threshold, Unit};
use crate::measure::ports::Traffic;
use crate::result::Cause;
use crate::window::devices::{GpuWindow, gpu};

pub const KIND: Kind = Kind {
    label: "has a PCIe link of {}",
    unit: Unit::BytesPerS,
    cause: Cause::Gpu,
    effect: Effect::NarrowPath(load),
    reader: Reader::Gpu(bytes_per_s),
    // Any downgrade halves the rate, so this only has to be clear of rounding.
    threshold: Threshold::Below(0.9),
};

/// A lane of the third generation makes 8 GT/s with 128b/130b coding. Each later one doubles that.
const GENERATION: f32 = 3.0;
const LANE_BYTES_PER_S: f32 = 0.985e9;

fn bytes_per_s(gpu: &GpuWindow, bucket: i64) -> Option<f32> {
    let generation = gpu.series.reading(bucket, gpu::PCIE_GENERATION)?;
    let lanes = gpu.series.reading(bucket, gpu::PCIE_WIDTH)?;
    Some(lanes * LANE_BYTES_PER_S * (generation - GENERATION).exp2())
}

/// The share of that which is payload. NCCL's topology model takes 12 GB/s for 16 such lanes.
const PAYLOAD_SHARE: f32 = 12e9 / (16.0 * LANE_BYTES_PER_S);

/// A port's traffic crosses one GPU's PCIe link, so the slower of the two sets its pace.
fn load(symptom: &Symptom, traffic: Traffic) -> Option<Load> {
    let link = traffic.link_bytes_per_s?;
    let through = |pcie: f32| traffic.bytes_per_s / (PAYLOAD_SHARE * pcie).min(link);
    Some(Load { narrow: through(symptom.value), sound: through(symptom.usual) })
}
