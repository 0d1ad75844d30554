//! Stands in for an agent on each host that has only exporters.

use super::device::Sample;
use super::{Entry, Scrapes, Taken, Workload};
use crate::recording::gpu_number;
use foldhash::HashMap;
use laggard_telemetry::Summariser;
use laggard_telemetry::report::{Batch, Host, Report};
use laggard_telemetry::sample::{GpuIdentity, JobRef};
use std::sync::Arc;

/// Samples this close together share a report, as the detector keeps them in one bucket.
const REPORT_S: f64 = 10.0;
/// A host is silent once it has not been scraped for this long: Prometheus's default interval of a
/// minute, and a quarter more.
const SILENT_AFTER_S: f64 = 75.0;
/// A GPU that names no job counts as at work for this long after it was last busy: the longest
/// checkpoints that have been seen, and as much again.
const AT_WORK_S: f64 = 240.0;
const BUSY: f32 = 0.5;
/// A host that has been silent for this long is forgotten.
const FORGET_AFTER_S: f64 = 3600.0;

#[derive(Default)]
struct Follower {
    summariser: Summariser,
    cut_s: Option<f64>,
    scraped_s: f64,
    gpu_uuid: Option<String>,
    /// Whether any of its GPUs had a job in their latest samples.
    has_job: bool,
    /// When each GPU was last busy.
    busy_s: HashMap<u32, f64>,
}

/// Turns what is read into `scrapes` into the batches that agents would have sent.
#[derive(Default)]
pub struct Feed {
    pub scrapes: Scrapes,
    hosts: HashMap<Arc<str>, Follower>,
}

impl Feed {
    /// The UUID of one of a host's GPUs.
    pub fn gpu_uuid(&self, host: &str) -> Option<&str> {
        self.hosts.get(host)?.gpu_uuid.as_deref()
    }

    /// Reports up to `until_s`, from every host that is still being scraped.
    ///
    /// `job_of` gives the job of a GPU from its host and its labels. It is not asked about an idle
    /// GPU that has no labels.
    pub fn advance(
        &mut self,
        until_s: f64,
        mut job_of: impl FnMut(&str, Option<&Workload>) -> Option<JobRef>,
    ) -> Vec<Batch> {
        let mut batches = Vec::new();
        let _never_fails = self.scrapes.take(|host, devices, jobs| {
            let gpus = devices.iter().filter(|(entry, _)| !entry.is_port);
            let Some(scraped_s) = gpus.filter_map(|it| it.0.device.scraped_s).reduce(f64::max)
            else {
                return Ok(());
            };
            let follower = self.hosts.entry(host.clone()).or_default();
            follower.scraped_s = scraped_s;
            follower.gpu_uuid = devices.iter().find_map(|(entry, _)| entry.uuid.clone());
            let mut reports = follower.play(&devices, jobs, |workload| job_of(host, workload));
            if until_s - scraped_s <= SILENT_AFTER_S {
                // A report that lost its job for want of samples would say that the host has left it.
                let report = follower.cut(until_s);
                reports.extend(report.filter(|it| !it.jobs.is_empty() || !follower.has_job));
            }
            if !reports.is_empty() {
                let host = Host { name: host.to_string(), ..Host::default() };
                batches.push(Batch { host, sent_s: until_s, reports });
            }
            Ok(())
        });
        self.hosts.retain(|_, follower| until_s - follower.scraped_s < FORGET_AFTER_S);
        self.scrapes.expire(until_s - FORGET_AFTER_S);
        batches
    }
}

impl Follower {
    /// `None` for a time that has been reported. What came late waits for the next report.
    fn cut(&mut self, time_s: f64) -> Option<Report> {
        if Some(time_s) <= self.cut_s {
            return None;
        }
        self.cut_s = Some(time_s);
        Some(self.summariser.cut(time_s))
    }

    fn play(
        &mut self,
        devices: &Taken,
        jobs: &[Workload],
        mut job_of: impl FnMut(Option<&Workload>) -> Option<JobRef>,
    ) -> Vec<Report> {
        let mut samples: Vec<(u32, &Entry, &Sample)> = Vec::new();
        for (place, (entry, own)) in (0..).zip(devices) {
            let index = gpu_number(&entry.name).unwrap_or(place);
            samples.extend(own.iter().map(|sample| (index, *entry, sample)));
        }
        samples.sort_by(|a, b| a.2.time_s.total_cmp(&b.2.time_s));
        let slot = |sample: &Sample| (sample.time_s / REPORT_S).ceil();
        let mut reports = Vec::new();
        for together in samples.chunk_by(|a, b| slot(a.2) == slot(b.2)) {
            self.has_job &= together.iter().all(|(_, entry, _)| entry.is_port);
            for &(index, entry, Sample { time_s, values, job }) in together {
                if entry.is_port {
                    self.summariser.port(&entry.name, &values.port(*time_s));
                    continue;
                }
                let row = values.gpu(*time_s);
                if row.sample.utilization.is_none_or(|share| share >= BUSY) {
                    self.busy_s.insert(index, *time_s);
                }
                let workload = job.map(|place| &jobs[place as usize]);
                let is_at_work = self.busy_s.get(&index).is_some_and(|it| time_s - it < AT_WORK_S);
                let job = (workload.is_some() || is_at_work).then(|| job_of(workload)).flatten();
                self.has_job |= job.is_some();
                let (uuid, model) = (entry.uuid.clone(), entry.model.clone());
                self.summariser
                    .identify_gpu(index, GpuIdentity { uuid, model, job, process: None });
                self.summariser.gpu(index, &row.sample);
                for health in row.health().iter().chain(&values.gpu_errors(*time_s)) {
                    self.summariser.gpu_health(index, health);
                }
            }
            reports.extend(self.cut(together[together.len() - 1].2.time_s));
        }
        reports
    }
}
