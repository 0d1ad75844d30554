//! One GPU: what is read from it and when, and where that goes.

use super::query::{self, Value};
use crate::board::{Panel, Reading};
use crate::clock::{self, Every};
use crate::metrics::{self, Metric};
use crate::reason::{Fault, Reason};
use crate::sampler::HUNG_AFTER_S;
use crate::{Agent, lock};
use laggard_telemetry::sample::{GpuHealth, GpuIdentity, GpuSample};
use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::enums::gpm::GpmMetricId;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, EventSet, GpmSample, Nvml, gpm};
use std::cmp::Reverse;
use std::collections::BTreeMap;

const MIN_GPM_GAP_S: f64 = 0.1;
const MAX_EVENTS_AT_ONCE: usize = 64;
const MAX_XID_KINDS: usize = 32;
const MAX_PROCESSES: usize = 64;
/// What the kernel calls the first PID namespace.
const HOST_PID_NAMESPACE: &str = "pid:[4026531836]";
/// From this driver on, NVML gives PIDs in its caller's namespace.
const TRANSLATES_PIDS: u32 = 560;

/// What is held while a GPU works.
struct Open<'a> {
    device: Device<'a>,
    /// Each GPU has its own set, since a failed registration frees the whole set.
    events: Result<EventSet<'a>, Reason>,
    has_gpm: bool,
    last_gpm: Option<(GpmSample<'a>, f64)>,
    activity: [Value; 2],
}

pub struct Gpu<'a> {
    pub fault: Option<Fault>,
    agent: &'a Agent,
    nvml: &'a Nvml,
    index: u32,
    driver: String,
    pids_are_ours: bool,
    panel: Panel,
    open: Option<Open<'a>>,
    identity: GpuIdentity,
    slow: Every,
    /// Listing processes holds the driver's lock for milliseconds, so it is the rarest query.
    listing: Every,
    slow_readings: Vec<Reading>,
    processes: Value,
    xids: BTreeMap<u32, f64>,
    query_s: f64,
}

impl<'a> Gpu<'a> {
    pub fn new(agent: &'a Agent, nvml: &'a Nvml, index: u32, driver: &str) -> Self {
        let major = driver.split('.').next().and_then(|major| major.parse().ok()).unwrap_or(0);
        let namespace = std::fs::read_link(agent.args.procfs.join("1/ns/pid"));
        Gpu {
            fault: None,
            agent,
            nvml,
            index,
            driver: driver.into(),
            pids_are_ours: major >= TRANSLATES_PIDS
                || !namespace.is_ok_and(|name| name.as_os_str() != HOST_PID_NAMESPACE),
            panel: agent.board.panel("gpu", &index.to_string(), HUNG_AFTER_S),
            open: None,
            identity: GpuIdentity::default(),
            slow: Every::new(agent.args.slow_period_s()),
            listing: Every::new(agent.args.report_interval),
            slow_readings: Vec::new(),
            processes: Err(Reason::Starting),
            xids: BTreeMap::new(),
            query_s: 0.0,
        }
    }

    /// One tick. A GPU that has failed is tried again at the slow rate.
    pub fn read(&mut self) {
        let now_s = clock::now_s();
        let slow = self.slow.is_due(now_s);
        if self.open.is_some() || slow {
            let open = self.open.take().map_or_else(|| self.connect().map_err(query::fault), Ok);
            match open.and_then(|mut open| self.sample(&mut open, slow, now_s).map(|()| open)) {
                Ok(open) => (self.open, self.fault) = (Some(open), None),
                Err(fault) => self.fault = Some(fault),
            }
        }
        if let Some(fault) = &self.fault {
            self.panel.fail(fault.clone());
        }
    }

    /// Takes the GPU out of its job.
    pub fn release(&mut self) {
        (self.identity.job, self.identity.process) = (None, None);
        self.publish_identity();
    }

    fn connect(&mut self) -> Result<Open<'a>, NvmlError> {
        let device = self.nvml.device_by_index(self.index)?;
        let uuid = device.uuid()?;
        if self.identity.uuid.as_ref() != Some(&uuid) {
            self.xids.clear();
        }
        self.panel.set_labels(vec![self.index.to_string(), uuid.clone()]);
        (self.identity.uuid, self.identity.model) = (Some(uuid), device.name().ok());
        let events = self.nvml.create_event_set().and_then(|set| {
            device.register_events(EventTypes::CRITICAL_XID_ERROR, set).map_err(|e| e.error)
        });
        Ok(Open {
            events: events.map_err(|error| query::reason(&error)),
            has_gpm: device.gpm_support().unwrap_or(false),
            last_gpm: None,
            activity: [Err(Reason::Starting); 2],
            device,
        })
    }

    fn sample(&mut self, open: &mut Open<'a>, slow: bool, from_s: f64) -> Result<(), Fault> {
        let [sm, tensor] = open.activity(self.nvml);
        let time_s = clock::now_s();
        let fast = query::fast(&open.device);
        let fault = whole_fault(&fast);
        // The XID that explains a lost GPU must be read before its events are let go.
        if slow || fault.is_some() {
            self.read_xids(open);
        }
        if let Some(fault) = fault {
            self.release();
            return Err(fault);
        }
        if slow {
            if self.listing.is_due(time_s) {
                self.find_job(&open.device, time_s);
            }
            self.publish_identity();
            self.slow_readings = query::slow(&open.device);
            lock(&self.agent.summariser).gpu_health(self.index, &self.health());
        }
        let scaled = |value: Value, scale: f64| value.ok().map(|value| (value * scale) as f32);
        let [power, utilization, clock_hz, mask] = fast.map(|reading| reading.value);
        let sample = GpuSample {
            time_s,
            power_w: scaled(power, 1.0),
            sm_clock_mhz: scaled(clock_hz, 1e-6),
            utilization: scaled(utilization, 1.0),
            sm_active: scaled(sm, 1.0),
            tensor_active: scaled(tensor, 1.0),
            throttle_reasons: mask.ok().map(|mask| mask as u64),
        };
        lock(&self.agent.summariser).gpu(self.index, &sample);

        self.query_s += clock::now_s() - from_s;
        let others = [
            Reading::new(&metrics::GPU_SM_ACTIVE, "", open.activity[0]),
            Reading::new(&metrics::GPU_TENSOR_ACTIVE, "", open.activity[1]),
            Reading::new(&metrics::GPU_PROCESSES, "", self.processes),
            Reading::new(&metrics::GPU_QUERY, "", Ok(self.query_s)),
        ];
        let deaf =
            open.events.as_ref().err().map(|&why| Reading::new(&metrics::GPU_XIDS, "", Err(why)));
        self.panel.show(
            fast.into_iter().chain(others).chain(deaf).chain(self.slow_readings.iter().copied()),
        );
        Ok(())
    }

    fn read_xids(&mut self, open: &Open) {
        let Ok(events) = &open.events else { return };
        for event in std::iter::from_fn(|| events.wait(0).ok()).take(MAX_EVENTS_AT_ONCE) {
            let Some(XidError::Value(xid)) = event.event_data else { continue };
            let xid = u32::try_from(xid).unwrap_or(u32::MAX);
            lock(&self.agent.summariser).xid(self.index, xid);
            if self.xids.len() < MAX_XID_KINDS || self.xids.contains_key(&xid) {
                *self.xids.entry(xid).or_default() += 1.0;
            }
        }
    }

    /// A shared GPU belongs to the process with the most of its memory that has a job.
    fn find_job(&mut self, device: &Device, now_s: f64) {
        let listed = match self.pids_are_ours {
            true => device.running_compute_processes().map_err(|error| query::reason(&error)),
            false => Err(Reason::OtherPidNamespace),
        };
        self.processes = listed.as_ref().map(|listed| listed.len() as f64).map_err(|&why| why);
        let mut listed = listed.unwrap_or_default();
        listed.sort_by_key(|process| match process.used_gpu_memory {
            UsedGpuMemory::Used(bytes) => (Reverse(bytes), process.pid),
            UsedGpuMemory::Unavailable => (Reverse(0), process.pid),
        });
        let mut pids = listed.iter().take(MAX_PROCESSES).map(|process| process.pid);
        let user = pids.find_map(|pid| self.agent.jobs.gpu_user(pid, now_s));
        (self.identity.job, self.identity.process) = user.map(|user| (user.job, user.id)).unzip();
    }

    fn publish_identity(&self) {
        let GpuIdentity { uuid: Some(_), model, job, .. } = &self.identity else { return };
        lock(&self.agent.summariser).identify_gpu(self.index, self.identity.clone());
        let model = model.clone().unwrap_or_default();
        let mut series = vec![(&metrics::GPU_INFO, vec![model, self.driver.clone()], 1.0)];
        if let Some(job) = job {
            series.push((
                &metrics::GPU_JOB,
                vec![job.id.to_string(), job.attempt.to_string()],
                1.0,
            ));
        }
        series.extend(
            self.xids.iter().map(|(xid, &n)| (&metrics::GPU_XIDS, vec![xid.to_string()], n)),
        );
        self.panel.set_series(series);
    }

    fn health(&self) -> GpuHealth {
        // A part that failed just now would make the sum jump when it returns.
        let sum = |metric: &Metric, kinds: &[&str]| {
            let parts = self.slow_readings.iter().filter(|reading| {
                reading.metric.name == metric.name
                    && (kinds.is_empty() || kinds.contains(&reading.kind))
                    && reading.value != Err(Reason::Unsupported)
            });
            parts.map(|reading| reading.value).reduce(|a, b| Ok(a? + b?))?.ok()
        };
        GpuHealth {
            time_s: clock::now_s(),
            temperature_c: sum(&metrics::GPU_TEMPERATURE, &[]).map(|celsius| celsius as f32),
            thermal_throttle_s: sum(&metrics::GPU_THROTTLED, &["sw_thermal", "hw_thermal"]),
            power_brake_s: sum(&metrics::GPU_THROTTLED, &["power_brake"]),
            pcie_generation: sum(&metrics::GPU_PCIE_GENERATION, &[]).map(|n| n as u32),
            pcie_width: sum(&metrics::GPU_PCIE_WIDTH, &[]).map(|n| n as u32),
            pcie_replays: sum(&metrics::GPU_PCIE_REPLAYS, &[]).map(|n| n as u64),
            nvlink_errors: sum(&metrics::GPU_NVLINK_ERRORS, &[]).map(|n| n as u64),
            ecc_errors: sum(&metrics::GPU_ECC, &[]).map(|n| n as u64),
        }
    }
}

impl<'a> Open<'a> {
    /// SM and tensor activity since the last call that gave any.
    fn activity(&mut self, nvml: &'a Nvml) -> [Value; 2] {
        let now_s = clock::now_s();
        if self.last_gpm.as_ref().is_some_and(|(_, then_s)| now_s - then_s <= MIN_GPM_GAP_S) {
            return [Err(Reason::Starting); 2];
        }
        let last = self.last_gpm.take();
        let sample =
            if self.has_gpm { self.device.gpm_sample() } else { Err(NvmlError::NotSupported) };
        self.activity = match sample {
            Ok(sample) => {
                let activity = last.map(|(last, _)| between(nvml, &last, &sample));
                self.last_gpm = Some((sample, clock::now_s()));
                activity.unwrap_or([Err(Reason::Starting); 2])
            }
            Err(error) => [Err(query::reason(&error)); 2],
        };
        self.activity
    }
}

fn between<'a>(nvml: &'a Nvml, first: &GpmSample<'a>, second: &GpmSample<'a>) -> [Value; 2] {
    let ids = [GpmMetricId::SmUtil, GpmMetricId::AnyTensorUtil];
    let mut results = match gpm::gpm_metrics_get(nvml, first, second, &ids) {
        Ok(results) => results.into_iter(),
        Err(error) => return [Err(query::reason(&error)); 2],
    };
    ids.map(|_| {
        let percent = results.next().unwrap_or(Err(NvmlError::NoData)).map(|result| result.value);
        // Two counters that are read a moment apart can make a little over 100%.
        query::value(percent, 0.01, 1.05).map(|share| share.min(1.0))
    })
}

/// The fault of a GPU that is lost, or that gives nothing for a reason other than its model.
fn whole_fault(fast: &[Reading]) -> Option<Fault> {
    let reasons = || fast.iter().filter_map(|reading| reading.value.err());
    let silent = reasons().count() == fast.len();
    let grave = |reason: &Reason| {
        *reason == Reason::GpuLost
            || silent && ![Reason::Unsupported, Reason::Implausible].contains(reason)
    };
    reasons().find(grave).map(|reason| Fault::new(reason, "the GPU does not answer"))
}
