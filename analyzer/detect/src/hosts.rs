//! What is known of each host apart from its jobs: its clock, its hardware and what it has sent.

use crate::Config;
use crate::result::JobKey;
use crate::view::HostInfo;
use laggard_telemetry::report::{Batch, Host, Report};
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

const XID_MEMORY_S: f64 = 86_400.0;
const MAX_XIDS: usize = 32;
/// The most reports of one host in a window.
const MAX_REPORTS: usize = 4096;
/// A larger change in a host's clock offset is a step of its clock, not a batch that was slow.
const CLOCK_STEP_S: f64 = 30.0;
/// A host's offset may rise by this many seconds a second: twenty times NTP's greatest slew.
const MAX_DRIFT: f64 = 0.01;

pub fn cluster_of(host: &Host) -> &str {
    if host.cluster.is_empty() { "default" } else { &host.cluster }
}

#[derive(Default)]
pub struct HostRecord {
    pub info: HostInfo,
    pub identity: Arc<Host>,
    /// Added to the host's times to give the analyzer's.
    pub offset_s: f64,
    /// The latest `sent_s`, and when it came.
    latest: Option<(f64, f64)>,
    /// The ends of its reports in the window, on its own clock, in order.
    ends_s: VecDeque<f64>,
    xids: BTreeMap<u32, f64>,
}

impl HostRecord {
    /// Takes the host's identity and clock from a batch, unless a later one has been seen.
    pub fn hear(&mut self, batch: &Batch, now_s: f64, config: &Config) {
        let offset_s = now_s - batch.sent_s;
        let stepped_back =
            |heard_s: f64| now_s - heard_s > config.stale_after_s && !self.has_seen(batch);
        match self.latest {
            Some((sent_s, heard_s)) if batch.sent_s <= sent_s && !stepped_back(heard_s) => return,
            // The quickest batch tells the offset best. The allowance follows a clock that drifts.
            Some((_, heard_s)) if (offset_s - self.offset_s).abs() < CLOCK_STEP_S => {
                self.offset_s = offset_s.min(self.offset_s + MAX_DRIFT * (now_s - heard_s));
            }
            _ => self.offset_s = offset_s,
        }
        self.latest = Some((batch.sent_s, now_s));
        if *self.identity != batch.host {
            self.identity = Arc::new(batch.host.clone());
            self.info.identity =
                Host { cluster: cluster_of(&batch.host).into(), ..batch.host.clone() };
        }
    }

    fn place(&self, report: &Report) -> Result<usize, usize> {
        match self.ends_s.back() {
            Some(&last_s) if last_s < report.end_s => Err(self.ends_s.len()),
            _ => self.ends_s.binary_search_by(|end_s| end_s.total_cmp(&report.end_s)),
        }
    }

    fn has_seen(&self, batch: &Batch) -> bool {
        batch.reports.iter().all(|report| self.place(report).is_ok())
    }

    /// Notes a report. False if it has been seen before or lies outside the window.
    pub fn admit(&mut self, report: &Report, now_s: f64, config: &Config) -> bool {
        let end_s = report.end_s + self.offset_s;
        let in_window = (now_s - config.window_s..now_s + CLOCK_STEP_S).contains(&end_s);
        let Some(place) =
            self.place(report).err().filter(|_| in_window && self.ends_s.len() < MAX_REPORTS)
        else {
            return false;
        };
        self.ends_s.insert(place, report.end_s);
        for &xid in report.gpus.iter().flat_map(|gpu| &gpu.xids) {
            if self.xids.len() < MAX_XIDS || self.xids.contains_key(&xid) {
                self.xids.insert(xid, end_s);
                self.info.xids = self.xids.keys().copied().collect();
            }
        }
        if end_s >= self.info.last_report_s || self.ends_s.len() == 1 {
            self.describe(report, end_s);
        }
        true
    }

    fn describe(&mut self, report: &Report, end_s: f64) {
        let info = &mut self.info;
        info.last_report_s = end_s;
        let uuids = || report.gpus.iter().map(|gpu| &gpu.uuid).filter(|uuid| !uuid.is_empty());
        // A GPU that has fallen silent is still part of the hardware.
        if !uuids().eq(&info.gpu_uuids) && uuids().any(|uuid| !info.gpu_uuids.contains(uuid)) {
            info.gpu_uuids = uuids().cloned().collect();
        }
        let jobs = || report.jobs.iter().map(|job| (&job.id, job.attempt));
        if !jobs().eq(info.jobs.iter().map(|key| (&key.id, key.attempt))) {
            let key = |(id, attempt): (&String, u32)| JobKey {
                cluster: info.identity.cluster.clone(),
                id: id.clone(),
                attempt,
            };
            info.jobs = jobs().map(key).collect();
        }
    }

    /// Forgets what has left the window. False if nothing is left.
    pub fn expire(&mut self, now_s: f64, config: &Config) -> bool {
        let held = now_s - config.window_s - self.offset_s..now_s + CLOCK_STEP_S - self.offset_s;
        self.ends_s.retain(|end_s| held.contains(end_s));
        self.xids.retain(|_, seen_s| now_s - *seen_s < XID_MEMORY_S);
        self.info.xids.retain(|xid| self.xids.contains_key(xid));
        self.latest.is_some_and(|(_, heard_s)| now_s - heard_s < config.window_s)
    }
}
