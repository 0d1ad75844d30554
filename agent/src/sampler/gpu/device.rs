//! One GPU: what is read from it and when, and where that goes.

use super::slow;
use super::vendor::{Handle, Library, Value};
use crate::board::{Panel, Reading};
use crate::clock::{self, Every};
use crate::reason::{Fault, Reason};
use crate::sampler::HUNG_AFTER_S;
use crate::{Agent, lock, metrics};
use laggard_telemetry::sample::{GpuIdentity, GpuSample};
use std::cmp::Reverse;
use std::collections::BTreeMap;

const MAX_XID_KINDS: usize = 32;
const MAX_PROCESSES: usize = 64;
/// What the kernel calls the first PID namespace.
const HOST_PID_NAMESPACE: &str = "pid:[4026531836]";

pub struct Gpu<'a> {
    pub fault: Option<Fault>,
    agent: &'a Agent,
    library: &'a dyn Library,
    index: u32,
    pids_are_ours: bool,
    panel: Panel,
    /// Held while the GPU works.
    open: Option<Box<dyn Handle + 'a>>,
    identity: GpuIdentity,
    slow: Every,
    /// Listing processes holds the driver's lock for milliseconds, so it is the rarest query.
    listing: Every,
    slow_readings: Vec<Reading>,
    activity: [Value; 2],
    processes: Value,
    /// Why its XIDs cannot be heard.
    deaf: Option<Reason>,
    xids: BTreeMap<u32, f64>,
    query_s: f64,
}

impl<'a> Gpu<'a> {
    pub fn new(agent: &'a Agent, library: &'a dyn Library, index: u32) -> Self {
        let namespace = std::fs::read_link(agent.args.procfs.join("1/ns/pid"));
        Gpu {
            fault: None,
            agent,
            library,
            index,
            pids_are_ours: library.translates_pids()
                || !namespace.is_ok_and(|name| name.as_os_str() != HOST_PID_NAMESPACE),
            panel: agent.board.panel("gpu", &index.to_string(), HUNG_AFTER_S),
            open: None,
            identity: GpuIdentity::default(),
            slow: Every::new(agent.args.slow_period_s()),
            listing: Every::new(agent.args.report_interval),
            slow_readings: Vec::new(),
            activity: [Err(Reason::Starting); 2],
            processes: Err(Reason::Starting),
            deaf: None,
            xids: BTreeMap::new(),
            query_s: 0.0,
        }
    }

    /// One tick. A GPU that has failed is tried again at the slow rate.
    pub fn read(&mut self) {
        let now_s = clock::now_s();
        let slow = self.slow.is_due(now_s);
        if self.open.is_some() || slow {
            let open = self.open.take().map_or_else(|| self.connect(), Ok);
            match open.and_then(|mut open| self.sample(&mut *open, slow, now_s).map(|()| open)) {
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

    fn connect(&mut self) -> Result<Box<dyn Handle + 'a>, Fault> {
        let gpu = self.library.open(self.index)?;
        if self.identity.uuid.as_deref() != Some(gpu.uuid()) {
            self.xids.clear();
        }
        self.panel.set_labels(vec![self.index.to_string(), gpu.uuid().into()]);
        (self.identity.uuid, self.identity.model) = (Some(gpu.uuid().into()), gpu.model());
        Ok(gpu)
    }

    fn sample(&mut self, gpu: &mut dyn Handle, slow: bool, from_s: f64) -> Result<(), Fault> {
        let fast = gpu.fast();
        let time_s = clock::now_s();
        let levels = [
            Reading::new(&metrics::GPU_POWER, "", fast.power_w),
            Reading::new(&metrics::GPU_UTILIZATION, "", fast.utilization),
            Reading::new(&metrics::GPU_CLOCK, "", fast.clock_hz),
            Reading::new(&metrics::GPU_THROTTLE_MASK, "", fast.throttle_code),
        ];
        let fault = whole_fault(&levels);
        // The XID that explains a lost GPU must be read before its events are let go.
        if slow || fault.is_some() {
            self.read_xids(gpu);
        }
        if let Some(fault) = fault {
            self.release();
            return Err(fault);
        }
        if slow {
            if self.listing.is_due(time_s) {
                self.find_job(gpu, time_s);
            }
            self.publish_identity();
            let values = gpu.slow();
            self.slow_readings = values.iter().map(slow::reading).collect();
            let health = slow::health(&values, clock::now_s());
            lock(&self.agent.summariser).gpu_health(self.index, &health);
        }
        let scaled = |value: Value, scale: f64| value.ok().map(|value| (value * scale) as f32);
        let sample = GpuSample {
            time_s,
            power_w: scaled(fast.power_w, 1.0),
            sm_clock_mhz: scaled(fast.clock_hz, 1e-6),
            utilization: scaled(fast.utilization, 1.0),
            sm_active: fast.activity.and_then(|[sm, _]| scaled(sm, 1.0)),
            tensor_active: fast.activity.and_then(|[_, tensor]| scaled(tensor, 1.0)),
            ..GpuSample::default()
        };
        lock(&self.agent.summariser).gpu_with_throttling(self.index, &sample, fast.throttling);

        self.activity = fast.activity.unwrap_or(self.activity);
        self.query_s += clock::now_s() - from_s;
        let others = [
            Reading::new(&metrics::GPU_SM_ACTIVE, "", self.activity[0]),
            Reading::new(&metrics::GPU_TENSOR_ACTIVE, "", self.activity[1]),
            Reading::new(&metrics::GPU_PROCESSES, "", self.processes),
            Reading::new(&metrics::GPU_QUERY, "", Ok(self.query_s)),
        ];
        let deaf = self.deaf.map(|why| Reading::new(&metrics::GPU_XIDS, "", Err(why)));
        self.panel.show(
            levels.into_iter().chain(others).chain(deaf).chain(self.slow_readings.iter().copied()),
        );
        Ok(())
    }

    fn read_xids(&mut self, gpu: &mut dyn Handle) {
        let xids = gpu.errors();
        self.deaf = xids.as_ref().err().copied();
        for xid in xids.unwrap_or_default() {
            lock(&self.agent.summariser).xid(self.index, xid);
            if self.xids.len() < MAX_XID_KINDS || self.xids.contains_key(&xid) {
                *self.xids.entry(xid).or_default() += 1.0;
            }
        }
    }

    /// A shared GPU belongs to the process with the most of its memory that has a job.
    fn find_job(&mut self, gpu: &dyn Handle, now_s: f64) {
        let listed =
            if self.pids_are_ours { gpu.processes() } else { Err(Reason::OtherPidNamespace) };
        self.processes = listed.as_ref().map(|listed| listed.len() as f64).map_err(|&why| why);
        let mut listed = listed.unwrap_or_default();
        listed.sort_by_key(|&(pid, bytes)| (Reverse(bytes), pid));
        let digits = gpu.uuid().trim_start_matches("GPU-").replace('-', "");
        let uuid = u128::from_str_radix(&digits, 16).ok();
        let mut pids = listed.iter().take(MAX_PROCESSES).map(|&(pid, _)| pid);
        let (job, rank) = pids.find_map(|pid| self.agent.jobs.gpu_user(pid, uuid, now_s)).unzip();
        (self.identity.job, self.identity.process) = (job, rank.flatten());
    }

    fn publish_identity(&self) {
        let GpuIdentity { uuid: Some(_), model, job, .. } = &self.identity else { return };
        lock(&self.agent.summariser).identify_gpu(self.index, self.identity.clone());
        let model = model.clone().unwrap_or_default();
        let driver = self.library.driver_version().into();
        let mut series = vec![(&metrics::GPU_INFO, vec![model, driver], 1.0)];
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
