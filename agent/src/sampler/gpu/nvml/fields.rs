//! NVML's numbered fields that are of the whole GPU.

use super::{reason, value};
use crate::reason::Reason;
use crate::sampler::gpu::vendor::{Quantity, Value};
use nvml_wrapper::Device;
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper_sys::bindings::field_id::*;

pub const MAX_COUNT: f64 = 1e18;
const NANOSECOND_S: f64 = 1e-9;
/// The first driver with a time for each reason of throttling. In 570 the same numbers are
/// settings of power smoothing, and before that they are nothing.
const TIMES_EACH_REASON: u32 = 575;

/// What a field is, its number and its scale.
type Field = (Quantity, u32, f64);

const COUNTERS: [Field; 8] = [
    (Quantity::PowerCapTime, NVML_FI_DEV_PERF_POLICY_POWER, NANOSECOND_S),
    (Quantity::PcieReplays, NVML_FI_DEV_PCIE_REPLAY_COUNTER, 1.0),
    (Quantity::MemoryErrors("corrected"), NVML_FI_DEV_ECC_SBE_VOL_TOTAL, 1.0),
    (Quantity::MemoryErrors("uncorrected"), NVML_FI_DEV_ECC_DBE_VOL_TOTAL, 1.0),
    (Quantity::RemappedRows("corrected"), NVML_FI_DEV_REMAPPED_COR, 1.0),
    (Quantity::RemappedRows("uncorrected"), NVML_FI_DEV_REMAPPED_UNC, 1.0),
    (Quantity::RemappedRows("pending"), NVML_FI_DEV_REMAPPED_PENDING, 1.0),
    (Quantity::RemappedRows("failed"), NVML_FI_DEV_REMAPPED_FAILURE, 1.0),
];

const SOFTWARE_THERMAL: Quantity = Quantity::ThermalTime("sw_thermal");
const HARDWARE_THERMAL: Quantity = Quantity::ThermalTime("hw_thermal");

const TIMES_BY_REASON: [Field; 3] = [
    (SOFTWARE_THERMAL, NVML_FI_DEV_CLOCKS_EVENT_REASON_SW_THERM_SLOWDOWN, NANOSECOND_S),
    (HARDWARE_THERMAL, NVML_FI_DEV_CLOCKS_EVENT_REASON_HW_THERM_SLOWDOWN, NANOSECOND_S),
    (
        Quantity::PowerBrakeTime,
        NVML_FI_DEV_CLOCKS_EVENT_REASON_HW_POWER_BRAKE_SLOWDOWN,
        NANOSECOND_S,
    ),
];

/// What older drivers have instead.
const TIMES_BY_POLICY: [Field; 1] =
    [(SOFTWARE_THERMAL, NVML_FI_DEV_PERF_POLICY_THERMAL, NANOSECOND_S)];

pub fn milliwatts(device: &Device) -> Value {
    read(device, &[FieldId(NVML_FI_DEV_POWER_INSTANT)]).pop().unwrap_or(Err(Reason::Unsupported))
}

pub fn counters(device: &Device, driver_branch: u32) -> Vec<(Quantity, Value)> {
    let (times, lacking): (&[Field], &[Quantity]) = match driver_branch {
        TIMES_EACH_REASON.. => (&TIMES_BY_REASON, &[]),
        _ => (&TIMES_BY_POLICY, &[HARDWARE_THERMAL, Quantity::PowerBrakeTime]),
    };
    let fields = || COUNTERS.iter().chain(times);
    let ids: Vec<FieldId> = fields().map(|field| FieldId(field.1)).collect();
    let scaled = |(&(quantity, _, scale), raw): (&Field, Value)| (quantity, raw.map(|n| n * scale));
    let lacking = lacking.iter().map(|&quantity| (quantity, Err(Reason::Unsupported)));
    fields().zip(read(device, &ids)).map(scaled).chain(lacking).collect()
}

/// Through the wrapper, which renumbers the fields that moved in driver 580.82.
fn read(device: &Device, ids: &[FieldId]) -> Vec<Value> {
    let mut samples = match device.field_values_for(ids) {
        Ok(samples) => samples.into_iter(),
        Err(error) => return vec![Err(reason(&error)); ids.len()],
    };
    let next = |_| {
        let sample = samples.next().unwrap_or(Err(NvmlError::NoData));
        let raw = sample.and_then(|sample| sample.value).map(|raw| match raw {
            SampleValue::F64(raw) => raw,
            SampleValue::U32(raw) => raw.into(),
            SampleValue::U64(raw) => raw as f64,
            SampleValue::I64(raw) => raw as f64,
        });
        value(raw, 1.0, MAX_COUNT)
    };
    ids.iter().map(next).collect()
}
