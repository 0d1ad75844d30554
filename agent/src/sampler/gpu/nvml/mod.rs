//! NVIDIA GPUs, through NVML.

mod fields;
mod links;

use super::vendor::{Fast, Handle, Library, Quantity, Value};
use crate::clock;
use crate::reason::{Fault, Reason};
use laggard_telemetry::sample::Throttling;
use links::LinkErrors;
use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enum_wrappers::device::{Clock, TemperatureSensor};
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::enums::gpm::GpmMetricId;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::{Device, EventSet, GpmSample, Nvml, gpm};
use std::path::{Path, PathBuf};

/// GPM refuses two samples that are closer than this.
const MIN_GPM_GAP_S: f64 = 0.1;
const MAX_EVENTS_AT_ONCE: usize = 64;
/// From this driver on, NVML gives PIDs in its caller's namespace.
const TRANSLATES_PIDS: u32 = 560;
/// NVML's marker for "no value". Counts near 2^63 are others.
const NO_VALUE: f64 = u32::MAX as f64;
const MAX_POWER_W: f64 = 5000.0;

struct Nvidia {
    nvml: Nvml,
    driver: String,
    /// The driver's branch, such as 580. Zero if unknown.
    branch: u32,
}

/// Where distributions keep the library, under a root.
fn installed_under(root: &Path) -> [PathBuf; 3] {
    let multiarch = format!("usr/lib/{}-linux-gnu", std::env::consts::ARCH);
    [&multiarch, "usr/lib64", "usr/lib"].map(|folder| root.join(folder).join("libnvidia-ml.so.1"))
}

pub fn start(path: &Path, roots: &[PathBuf]) -> Result<Box<dyn Library>, Fault> {
    let load = |path: &Path| Nvml::builder().lib_path(path.as_os_str()).init().map_err(fault);
    let others = roots.iter().flat_map(|root| installed_under(root)).filter(|path| path.exists());
    let nvml = others.fold(load(path), |loaded, other| loaded.or_else(|_| load(&other)))?;
    let driver = nvml.sys_driver_version().unwrap_or_default();
    let branch = driver.split('.').next().and_then(|major| major.parse().ok()).unwrap_or(0);
    Ok(Box::new(Nvidia { nvml, driver, branch }))
}

impl Library for Nvidia {
    fn gpu_count(&self) -> Result<u32, Fault> {
        self.nvml.device_count().map_err(fault)
    }

    fn driver_version(&self) -> &str {
        &self.driver
    }

    fn translates_pids(&self) -> bool {
        self.branch >= TRANSLATES_PIDS
    }

    fn open(&self, index: u32) -> Result<Box<dyn Handle + '_>, Fault> {
        let device = self.nvml.device_by_index(index).map_err(fault)?;
        let uuid = device.uuid().map_err(fault)?;
        let events = self.nvml.create_event_set().and_then(|set| {
            device.register_events(EventTypes::CRITICAL_XID_ERROR, set).map_err(|e| e.error)
        });
        Ok(Box::new(Gpu {
            library: self,
            uuid,
            events: events.map_err(|error| reason(&error)),
            has_gpm: device.gpm_support().unwrap_or(false),
            last_gpm: None,
            link_errors: LinkErrors::default(),
            device,
        }))
    }
}

struct Gpu<'a> {
    library: &'a Nvidia,
    device: Device<'a>,
    uuid: String,
    /// Each GPU has its own set, since a failed registration frees the whole set.
    events: Result<EventSet<'a>, Reason>,
    has_gpm: bool,
    last_gpm: Option<(GpmSample<'a>, f64)>,
    link_errors: LinkErrors,
}

impl Handle for Gpu<'_> {
    fn uuid(&self) -> &str {
        &self.uuid
    }

    fn model(&self) -> Option<String> {
        self.device.name().ok()
    }

    fn fast(&mut self) -> Fast {
        let activity = self.activity();
        let power_w = match fields::milliwatts(&self.device) {
            // Drivers before 535 have only this, which is a mean over a second on some GPUs.
            Err(Reason::Unsupported) => value(self.device.power_usage(), 1e-3, MAX_POWER_W),
            other => other.and_then(|milliwatts| value(Ok(milliwatts), 1e-3, MAX_POWER_W)),
        };
        let utilization = value(self.device.utilization_rates().map(|rates| rates.gpu), 0.01, 1.0);
        let clock_hz = value(self.device.clock_info(Clock::SM), 1e6, 1e10);
        let throttle_code = value(throttle_mask(&self.device), 1.0, u16::MAX.into());
        let throttling = throttle_code.ok().map(|mask| Throttling::from_nvml(mask as u64));
        Fast { power_w, utilization, clock_hz, throttling, throttle_code, activity }
    }

    fn slow(&mut self) -> Vec<(Quantity, Value)> {
        let device = &self.device;
        let link = |raw, most| {
            value(raw, 1.0, most).and_then(|n| (n > 0.0).then_some(n).ok_or(Reason::Unsupported))
        };
        let mut values = vec![
            (Quantity::Temperature, value(device.temperature(TemperatureSensor::Gpu), 1.0, 150.0)),
            (Quantity::PcieGeneration, link(device.current_pcie_link_gen(), 10.0)),
            (Quantity::PcieWidth, link(device.current_pcie_link_width(), 32.0)),
        ];
        values.extend(fields::counters(device, self.library.branch));
        values.extend(links::bytes(device));
        values.extend(self.link_errors.read(device));
        values
    }

    fn errors(&mut self) -> Result<Vec<u32>, Reason> {
        let events = self.events.as_ref().map_err(|&why| why)?;
        let events = std::iter::from_fn(|| events.wait(0).ok()).take(MAX_EVENTS_AT_ONCE);
        let xids = events.filter_map(|event| match event.event_data? {
            XidError::Value(xid) => Some(u32::try_from(xid).unwrap_or(u32::MAX)),
            XidError::Unknown => None,
        });
        Ok(xids.collect())
    }

    fn processes(&self) -> Result<Vec<(u32, u64)>, Reason> {
        let listed = self.device.running_compute_processes().map_err(|error| reason(&error))?;
        let users = listed.into_iter().map(|process| match process.used_gpu_memory {
            UsedGpuMemory::Used(bytes) => (process.pid, bytes),
            UsedGpuMemory::Unavailable => (process.pid, 0),
        });
        Ok(users.collect())
    }
}

impl Gpu<'_> {
    fn activity(&mut self) -> Option<[Value; 2]> {
        let now_s = clock::now_s();
        if self.last_gpm.as_ref().is_some_and(|(_, then_s)| now_s - then_s <= MIN_GPM_GAP_S) {
            return None;
        }
        let last = self.last_gpm.take();
        let sample =
            if self.has_gpm { self.device.gpm_sample() } else { Err(NvmlError::NotSupported) };
        Some(match sample {
            Ok(sample) => {
                let activity = last.map(|(last, _)| between(&self.library.nvml, &last, &sample));
                self.last_gpm = Some((sample, clock::now_s()));
                activity.unwrap_or([Err(Reason::Starting); 2])
            }
            Err(error) => [Err(reason(&error)); 2],
        })
    }
}

fn between<'a>(nvml: &'a Nvml, first: &GpmSample<'a>, second: &GpmSample<'a>) -> [Value; 2] {
    let ids = [GpmMetricId::SmUtil, GpmMetricId::AnyTensorUtil];
    let mut results = match gpm::gpm_metrics_get(nvml, first, second, &ids) {
        Ok(results) => results.into_iter(),
        Err(error) => return [Err(reason(&error)); 2],
    };
    ids.map(|_| {
        let percent = results.next().unwrap_or(Err(NvmlError::NoData)).map(|result| result.value);
        // Two counters that are read a moment apart can make a little over 100%.
        value(percent, 0.01, 1.05).map(|share| share.min(1.0))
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

fn reason(error: &NvmlError) -> Reason {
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

fn fault(error: NvmlError) -> Fault {
    Fault::new(reason(&error), error)
}

/// `raw × scale`, if that is from 0 to `most`.
fn value(raw: Result<impl Into<f64>, NvmlError>, scale: f64, most: f64) -> Value {
    let raw = raw.map_err(|error| reason(&error))?.into();
    let sound = raw != NO_VALUE && (0.0..=most).contains(&(raw * scale));
    sound.then_some(raw * scale).ok_or(Reason::Implausible)
}
