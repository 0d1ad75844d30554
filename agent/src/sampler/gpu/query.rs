//! NVML's answers as readings: in base units, and absent unless they can be true.

use crate::board::Reading;
use crate::metrics::{self, Metric};
use crate::reason::{Fault, Reason};
use nvml_wrapper::Device;
use nvml_wrapper::enum_wrappers::device::{Clock, TemperatureSensor};
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper_sys::bindings::field_id::*;
use nvml_wrapper_sys::bindings::nvmlFieldValue_t;

pub type Value = Result<f64, Reason>;

/// Counts near 2^63 are markers for "no value", and so is this one.
const NO_VALUE: f64 = u32::MAX as f64;
const MAX_COUNT: f64 = 1e18;

pub fn reason(error: &NvmlError) -> Reason {
    use NvmlError::*;
    match error {
        LibloadingError(_) | LibraryNotFound => Reason::NoLibrary,
        DriverNotLoaded | Uninitialized => Reason::NoDriver,
        LibRmVersionMismatch => Reason::DriverMismatch,
        NoPermission | OperatingSystem => Reason::NoPermission,
        GpuLost | ResetRequired => Reason::GpuLost,
        NotSupported
        | FailedToLoadSymbol(_)
        | FunctionNotFound
        | InvalidArg
        | NotFound
        | NoData
        | UnexpectedVariant(_) => Reason::Unsupported,
        _ => Reason::Failed,
    }
}

pub fn fault(error: NvmlError) -> Fault {
    Fault::new(reason(&error), error)
}

/// `raw × scale`, if that is from 0 to `most`.
pub fn value(raw: Result<impl Into<f64>, NvmlError>, scale: f64, most: f64) -> Value {
    let raw = raw.map_err(|error| reason(&error))?.into();
    let sound = raw != NO_VALUE && (0.0..=most).contains(&(raw * scale));
    sound.then_some(raw * scale).ok_or(Reason::Implausible)
}

/// Fields through the wrapper, which renumbers them for the driver's version.
fn fields<const N: usize>(device: &Device, ids: [u32; N]) -> [Value; N] {
    let mut samples = match device.field_values_for(&ids.map(FieldId)) {
        Ok(samples) => samples.into_iter(),
        Err(error) => return [Err(reason(&error)); N],
    };
    std::array::from_fn(|_| {
        let sample = samples.next().unwrap_or(Err(NvmlError::NoData));
        let raw = sample.and_then(|sample| sample.value).map(|raw| match raw {
            SampleValue::F64(raw) => raw,
            SampleValue::U32(raw) => raw.into(),
            SampleValue::U64(raw) => raw as f64,
            SampleValue::I64(raw) => raw as f64,
        });
        value(raw, 1.0, MAX_COUNT)
    })
}

/// Fields summed over all NVLinks. The wrapper can ask only about link 0.
fn link_totals<const N: usize>(device: &Device, ids: [u32; N]) -> [Value; N] {
    // SAFETY: this is a C struct of numbers, for which zeros are valid.
    let blank: nvmlFieldValue_t = unsafe { std::mem::zeroed() };
    let mut fields = ids.map(|id| nvmlFieldValue_t { fieldId: id, scopeId: u32::MAX, ..blank });
    let called = nvml_sym(device.nvml().lib().nvmlDeviceGetFieldValues.as_ref()).and_then(|get| {
        // SAFETY: the handle is that of a live device, and `fields` has `N` entries.
        nvml_try(unsafe { get(device.handle(), N as i32, fields.as_mut_ptr()) })
    });
    fields.map(|field| {
        called.as_ref().map_err(reason)?;
        // SAFETY: every member of the union is a number, and it began as zeros, so a narrower
        // unsigned value reads the same.
        let raw = nvml_try(field.nvmlReturn).map(|()| unsafe { field.value.ullVal } as f64);
        value(raw, 1.0, MAX_COUNT)
    })
}

/// The whole mask. The wrapper's drops the bits that it does not know.
fn throttle_mask(device: &Device) -> Result<f64, NvmlError> {
    let library = device.nvml().lib();
    let get = nvml_sym(library.nvmlDeviceGetCurrentClocksEventReasons.as_ref())
        .or_else(|_| nvml_sym(library.nvmlDeviceGetCurrentClocksThrottleReasons.as_ref()))?;
    let mut mask = 0;
    // SAFETY: the handle is that of a live device, and `mask` outlives the call.
    nvml_try(unsafe { get(device.handle(), &mut mask) })?;
    Ok(mask as f64)
}

/// What is read on every tick, but for GPM.
pub fn fast(device: &Device) -> [Reading; 4] {
    let [milliwatts] = fields(device, [NVML_FI_DEV_POWER_INSTANT]);
    let power = match milliwatts {
        // Drivers before 535 have only this, which is a mean over a second on some GPUs.
        Err(Reason::Unsupported) => value(device.power_usage(), 1e-3, 5000.0),
        other => other.and_then(|milliwatts| value(Ok(milliwatts), 1e-3, 5000.0)),
    };
    let percent = device.utilization_rates().map(|rates| rates.gpu);
    [
        Reading::new(&metrics::GPU_POWER, "", power),
        Reading::new(&metrics::GPU_UTILIZATION, "", value(percent, 0.01, 1.0)),
        Reading::new(&metrics::GPU_CLOCK, "", value(device.clock_info(Clock::SM), 1e6, 1e10)),
        Reading::new(&metrics::GPU_THROTTLE_MASK, "", value(throttle_mask(device), 1.0, 65535.0)),
    ]
}

/// A field's metric, kind, number and scale.
type Field = (&'static Metric, &'static str, u32, f64);

static FIELDS: [Field; 15] = {
    use metrics::{GPU_ECC, GPU_NVLINK_ERRORS, GPU_PCIE_REPLAYS, GPU_REMAPPED, GPU_THROTTLED};
    [
        (&GPU_THROTTLED, "power_cap", NVML_FI_DEV_CLOCKS_EVENT_REASON_SW_POWER_CAP, 1e-9),
        (&GPU_THROTTLED, "sw_thermal", NVML_FI_DEV_CLOCKS_EVENT_REASON_SW_THERM_SLOWDOWN, 1e-9),
        (&GPU_THROTTLED, "hw_thermal", NVML_FI_DEV_CLOCKS_EVENT_REASON_HW_THERM_SLOWDOWN, 1e-9),
        (
            &GPU_THROTTLED,
            "power_brake",
            NVML_FI_DEV_CLOCKS_EVENT_REASON_HW_POWER_BRAKE_SLOWDOWN,
            1e-9,
        ),
        (&GPU_PCIE_REPLAYS, "", NVML_FI_DEV_PCIE_REPLAY_COUNTER, 1.0),
        (&GPU_NVLINK_ERRORS, "crc_flit", NVML_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL, 1.0),
        (&GPU_NVLINK_ERRORS, "crc_data", NVML_FI_DEV_NVLINK_CRC_DATA_ERROR_COUNT_TOTAL, 1.0),
        (&GPU_NVLINK_ERRORS, "replay", NVML_FI_DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL, 1.0),
        (&GPU_NVLINK_ERRORS, "recovery", NVML_FI_DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL, 1.0),
        (&GPU_ECC, "corrected", NVML_FI_DEV_ECC_SBE_VOL_TOTAL, 1.0),
        (&GPU_ECC, "uncorrected", NVML_FI_DEV_ECC_DBE_VOL_TOTAL, 1.0),
        (&GPU_REMAPPED, "corrected", NVML_FI_DEV_REMAPPED_COR, 1.0),
        (&GPU_REMAPPED, "uncorrected", NVML_FI_DEV_REMAPPED_UNC, 1.0),
        (&GPU_REMAPPED, "pending", NVML_FI_DEV_REMAPPED_PENDING, 1.0),
        (&GPU_REMAPPED, "failed", NVML_FI_DEV_REMAPPED_FAILURE, 1.0),
    ]
};

static LINK_FIELDS: [Field; 3] = [
    (&metrics::GPU_NVLINK_BYTES, "tx", NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX, 1024.0),
    (&metrics::GPU_NVLINK_BYTES, "rx", NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX, 1024.0),
    // NVLink 5 has this in place of the older error counts.
    (&metrics::GPU_NVLINK_ERRORS, "effective", NVML_FI_DEV_NVLINK_COUNT_EFFECTIVE_ERRORS, 1.0),
];

/// What is read every few seconds.
pub fn slow(device: &Device) -> Vec<Reading> {
    let temperature = value(device.temperature(TemperatureSensor::Gpu), 1.0, 150.0);
    let link = |raw, most| {
        value(raw, 1.0, most).and_then(|n| (n > 0.0).then_some(n).ok_or(Reason::Unsupported))
    };
    let mut readings = vec![
        Reading::new(&metrics::GPU_TEMPERATURE, "", temperature),
        Reading::new(&metrics::GPU_PCIE_GENERATION, "", link(device.current_pcie_link_gen(), 10.0)),
        Reading::new(&metrics::GPU_PCIE_WIDTH, "", link(device.current_pcie_link_width(), 32.0)),
    ];
    let values = fields(device, FIELDS.map(|field| field.2)).into_iter();
    let values = values.chain(link_totals(device, LINK_FIELDS.map(|field| field.2)));
    for (&(metric, kind, _, scale), value) in FIELDS.iter().chain(&LINK_FIELDS).zip(values) {
        readings.push(Reading::new(metric, kind, value.map(|raw| raw * scale)));
    }
    readings
}
