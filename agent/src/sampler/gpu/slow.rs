//! Where a GPU's slow readings go: which metric each is, and what the analyzer hears of them.

use super::vendor::{Quantity, Value};
use crate::board::Reading;
use crate::metrics;
use crate::reason::Reason;
use laggard_telemetry::sample::GpuHealth;

pub fn reading(&(quantity, value): &(Quantity, Value)) -> Reading {
    let (metric, kind) = match quantity {
        Quantity::Temperature => (&metrics::GPU_TEMPERATURE, ""),
        Quantity::PcieGeneration => (&metrics::GPU_PCIE_GENERATION, ""),
        Quantity::PcieWidth => (&metrics::GPU_PCIE_WIDTH, ""),
        Quantity::PcieReplays => (&metrics::GPU_PCIE_REPLAYS, ""),
        Quantity::PowerCapTime => (&metrics::GPU_THROTTLED, "power_cap"),
        Quantity::ThermalTime(kind) => (&metrics::GPU_THROTTLED, kind),
        Quantity::PowerBrakeTime => (&metrics::GPU_THROTTLED, "power_brake"),
        Quantity::LinkErrors(kind) => (&metrics::GPU_NVLINK_ERRORS, kind),
        Quantity::LinkBytes(direction) => (&metrics::GPU_NVLINK_BYTES, direction),
        Quantity::MemoryErrors(kind) => (&metrics::GPU_ECC, kind),
        Quantity::RemappedRows(kind) => (&metrics::GPU_REMAPPED, kind),
    };
    Reading::new(metric, kind, value)
}

pub fn health(values: &[(Quantity, Value)], time_s: f64) -> GpuHealth {
    // A part that failed just now would make the sum jump when it returns.
    let sum = |is_part: fn(Quantity) -> bool| {
        let parts = values.iter().filter(|it| is_part(it.0) && it.1 != Err(Reason::Unsupported));
        parts.map(|it| it.1).reduce(|a, b| Ok(a? + b?))?.ok()
    };
    GpuHealth {
        time_s,
        temperature_c: sum(|it| it == Quantity::Temperature).map(|celsius| celsius as f32),
        thermal_throttle_s: sum(|it| matches!(it, Quantity::ThermalTime(_))),
        power_brake_s: sum(|it| it == Quantity::PowerBrakeTime),
        pcie_generation: sum(|it| it == Quantity::PcieGeneration).map(|n| n as u32),
        pcie_width: sum(|it| it == Quantity::PcieWidth).map(|n| n as u32),
        pcie_replays: sum(|it| it == Quantity::PcieReplays).map(|n| n as u64),
        nvlink_errors: sum(|it| matches!(it, Quantity::LinkErrors(_))).map(|n| n as u64),
        ecc_errors: sum(|it| matches!(it, Quantity::MemoryErrors(_))).map(|n| n as u64),
    }
}
