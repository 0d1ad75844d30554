//! Gives every host the reports of a template, under its own names and numbers.

use super::template::{DEVICES, REPORT_S, TENSOR_GROUP, Template};
use laggard_telemetry::report::{Batch, Host, Report};
use laggard_telemetry::wire::{self, Encoder, MAX_REPORTS, WireError};
use std::ops::Range;

const HEALTHY_TEMPLATES: usize = 32;
const SLOW_TEMPLATES: usize = 4;
/// The hosts for each straggler.
const STRAGGLER_EVERY: usize = 256;

pub struct Fleet {
    pub hosts: usize,
    job_hosts: usize,
    templates: Vec<Template>,
}

/// A batch, and the numbers of the reports in it.
pub struct Packed {
    pub body: Vec<u8>,
    pub reports: Range<u64>,
}

pub fn host_name(host: usize) -> String {
    format!("node-{host:05}")
}

/// Spreads a number over 64 bits, as real ids are.
fn scatter(number: usize) -> u64 {
    (number as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

impl Fleet {
    /// Each `job_hosts` hosts in a row form a job.
    pub fn new(hosts: usize, job_hosts: usize) -> Fleet {
        let template = |number: usize| {
            let phase_s = REPORT_S * (number as f64 / HEALTHY_TEMPLATES as f64).fract();
            let slow_rank = number.checked_sub(HEALTHY_TEMPLATES).map(|slow| 2 * slow as u32 + 1);
            Template::new(number as u64, phase_s, slow_rank)
        };
        let templates = (0..HEALTHY_TEMPLATES + SLOW_TEMPLATES).map(template).collect();
        Fleet { hosts, job_hosts, templates }
    }

    /// The last host is one, so all stragglers are named only once the whole fleet has been heard.
    pub fn is_straggler(&self, host: usize) -> bool {
        (self.hosts - 1 - host).is_multiple_of(STRAGGLER_EVERY)
    }

    pub fn job_id(&self, host: usize) -> String {
        (100_000 + host / self.job_hosts).to_string()
    }

    fn template(&self, host: usize) -> usize {
        if self.is_straggler(host) {
            HEALTHY_TEMPLATES + host / STRAGGLER_EVERY % SLOW_TEMPLATES
        } else {
            host % HEALTHY_TEMPLATES
        }
    }

    /// When a host sends a report. The hosts of one template take turns.
    pub fn due_s(&self, host: usize, report: u64) -> f64 {
        let turn = host as f64 / self.hosts as f64 / HEALTHY_TEMPLATES as f64;
        self.templates[self.template(host)].end_s(report) + turn * REPORT_S
    }

    /// The next batch of a host that has delivered the reports before number `from`.
    pub fn pack(&mut self, host: usize, from: u64, now_s: f64) -> Result<Packed, WireError> {
        let number = self.template(host);
        let held = self.templates[number].advance(now_s);
        let first = from.clamp(held.start, held.end);
        let numbers = first..held.end.min(first + MAX_REPORTS as u64);
        let places = (numbers.start - held.start) as usize..(numbers.end - held.start) as usize;
        // The reports are borrowed and put back: a copy would cost as much as the encoding.
        let reports = self.templates[number].reports.range_mut(places.clone()).map(std::mem::take);
        let mut batch = Batch { host: identity(host), sent_s: now_s, reports: reports.collect() };
        self.relabel(host, &mut batch.reports);
        // A fleet's resend would take longer to pack than to read, were it packed as an agent does it.
        let is_resend = batch.reports.len() > 1;
        let body =
            if is_resend { Encoder::new()?.encode(&mut batch) } else { wire::encode(&batch) };
        let slots = self.templates[number].reports.range_mut(places);
        slots.zip(batch.reports).for_each(|(slot, report)| *slot = report);
        Ok(Packed { body: body?, reports: numbers })
    }

    fn relabel(&self, host: usize, reports: &mut [Report]) {
        let (job, place) = (host / self.job_hosts, (host % self.job_hosts) as u32);
        let job_hosts = self.job_hosts.min(self.hosts - job * self.job_hosts) as u32;
        let id = self.job_id(host);
        let uuid = |gpu| {
            let bits = scatter(host * DEVICES as usize + gpu as usize);
            format!("GPU-{bits:016x}-{:019x}", bits.wrapping_mul(bits))
        };
        let uuids: Vec<String> = (0..DEVICES).map(uuid).collect();
        for report in reports {
            report.gpus.iter_mut().zip(&uuids).for_each(|(gpu, uuid)| gpu.uuid.clone_from(uuid));
            for share in &mut report.jobs {
                share.id.clone_from(&id);
                for rank in &mut share.ranks {
                    let local = rank.gpu.unwrap_or(0);
                    rank.number = place * DEVICES + local;
                    // A group keeps its template's number in its lowest byte.
                    let tracks =
                        rank.tracks.iter_mut().map(|it| (&mut it.group, &mut it.group_size));
                    let transfers =
                        rank.transfers.iter_mut().map(|it| (&mut it.group, &mut it.group_size));
                    for (group, group_size) in tracks.chain(transfers) {
                        let kind = *group & 0xff;
                        let (owner, size) =
                            if kind == TENSOR_GROUP { (host, DEVICES) } else { (job, job_hosts) };
                        (*group, *group_size) = (scatter(owner) << 8 | kind, Some(size));
                    }
                }
            }
        }
    }
}

fn identity(host: usize) -> Host {
    Host {
        name: host_name(host),
        instance_id: scatter(host).to_string(),
        project: "training".into(),
        zone: "us-central1-a".into(),
        physical_host: format!("{:032x}", scatter(host)),
        topology: [("block".into(), (host / 256).to_string())].into(),
        ..Host::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use laggard_detect::{Config, Engine};

    #[test]
    fn each_job_is_whole_and_only_the_planted_host_is_named() {
        let (mut fleet, mut engine) = (Fleet::new(16, 8), Engine::new(Config::default()));
        for host in 0..16 {
            let batch = wire::decode(&fleet.pack(host, 0, 120.0).unwrap().body).unwrap();
            let last = batch.reports.last().unwrap();
            assert_eq!((last.gpus.len(), last.ports.len()), (8, 8));
            assert!(last.port_wave.is_some() && last.jobs[0].gpu_wave.is_some());
            assert!(last.jobs[0].ranks.iter().all(|rank| rank.tracks.len() == 2));
            engine.ingest(&batch, 120.0).unwrap();
        }
        let jobs = engine.evaluate(120.0).jobs;
        assert_eq!(jobs.iter().map(|job| job.gpu_count).collect::<Vec<_>>(), [64, 64]);
        assert!(jobs.iter().all(|job| (job.step_time_s.unwrap() - 1.0).abs() < 0.01));
        let named: Vec<_> = jobs.iter().flat_map(|job| &job.suspects).map(|it| &it.host).collect();
        assert_eq!(named, ["node-00015"]);
    }
}
