//! Puts the collected rows in order, and gives each its host and job.

use super::{Builder, Device, GpuRows};
use crate::error::Warnings;
use crate::recording::series::{self, CallRow, Job, Timed};
use crate::recording::{Calls, Gpu, Host, Port, Recording, clocks, lifetimes, runs};
use crate::supplement::Supplement;
use foldhash::HashMap;
use laggard_telemetry::sample::{GpuIdentity, JobRef, Process};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

/// The id of the job where the files give none.
pub const UNNAMED_JOB: &str = "recording";

impl Builder {
    pub fn finish(
        self,
        supplement: Supplement,
        mut warnings: Warnings,
    ) -> Result<Recording, String> {
        let jobs = self.processes.places.keys().map(|key| &key.1);
        let naming = JobNames::new(jobs.chain(self.claims.places.keys().map(|key| &key.1)));
        let mut hosts: BTreeMap<Arc<str>, Host> = BTreeMap::new();
        let mut strays = 0;

        let mut processes: BTreeMap<_, Vec<CallRow>> = BTreeMap::new();
        for (_, (host, job, id), mut rows) in self.processes.into_places() {
            let known = processes.entry((host, Process { job: naming.complete(&job), id }));
            let known = known.or_default();
            rows.append(known);
            *known = rows;
        }
        for ((host, process), mut rows) in processes.into_iter().filter(|it| !it.1.is_empty()) {
            series::sort_calls(&mut rows);
            strays += series::drop_strays(&mut rows);
            hosts.entry(host).or_default().processes.push(Calls { process, rows });
        }

        for (host, names) in self.group_names {
            hosts.entry(host).and_modify(|host| host.group_names = names.into_iter().collect());
        }

        let mut claims: HashMap<Device, Vec<(f64, Job)>> = HashMap::default();
        for (_, (device, job), first_s) in self.claims.into_places() {
            claims.entry(device).or_default().extend(first_s.map(|first_s| (first_s, job)));
        }
        // Each job that the device's rows name, from no earlier than the rows that are kept.
        let mut owners = |device, host: &Host, from_s: f64| {
            let named = claims.remove(&device).into_iter().flatten();
            let named = named.map(|(first_s, job)| (first_s.max(from_s), naming.owner(&job, host)));
            let mut named: Vec<_> = named.collect();
            named.sort_by(|a, b| a.0.total_cmp(&b.0).then_with(|| a.1.cmp(&b.1)));
            named
        };
        for (place, (host, name), mut rows) in self.ports.into_places() {
            series::sort_samples(&mut rows);
            strays += series::drop_strays(&mut rows);
            let Some(first) = rows.first() else { continue };
            let host = hosts.entry(host).or_default();
            let owners = owners(Device::Port(place), host, first.time_s);
            host.jobs.extend(owners.into_iter().filter_map(|(from_s, job)| Some((from_s, job?))));
            host.ports.push(Port { name, rows });
        }
        let mut gpus: Vec<_> = self.gpus.into_places().collect();
        gpus.sort_by(|a, b| a.1.cmp(&b.1));
        let mut scraped_owners = gpus.iter().flat_map(|(.., gpu)| &gpu.owners);
        let labels_name_jobs = scraped_owners.any(|(_, job)| job.id.is_some());
        for (place, (host, label), gpu) in gpus {
            let GpuRows { uuid, model, local_time, mut rows, errors, owners: labelled } = gpu;
            series::sort_samples(&mut rows);
            strays += series::drop_strays(&mut rows);
            let Some(first) = rows.first() else { continue };
            let host = hosts.entry(host).or_default();
            let identity = |(from_s, job)| {
                (
                    from_s,
                    GpuIdentity { uuid: uuid.clone(), model: model.clone(), job, process: None },
                )
            };
            let mut owners = owners(Device::Gpu(place), host, first.time_s());
            host.is_scraped |= !labelled.is_empty();
            for (from_s, job) in labelled {
                let job = job.id.is_some().then(|| naming.complete(&job));
                owners.push((from_s.max(first.time_s()), job));
            }
            owners.sort_by(|a, b| a.0.total_cmp(&b.0));
            let identities = owners.into_iter().map(identity).collect();
            let index = gpu_index(&label, host);
            host.gpus.push(Gpu { index, identities, local_time, rows, errors });
        }
        if strays > 0 {
            warnings.add(format!("skipped {strays} row(s) with times far from all the others"));
        }

        let mut streams: Vec<_> = self.streams.places.into_iter().collect();
        streams.sort_by_key(|&(_, place)| place);
        let streams: Vec<_> = streams.into_iter().map(|(stream, _)| stream).collect();
        let (names, mut hosts): (Vec<_>, Vec<_>) = hosts.into_iter().unzip();
        runs::check(&hosts, &streams, &names)?;
        warn_of_look_alikes("hosts", &names, &mut warnings);
        warn_of_look_alikes("jobs", naming.attempts.keys(), &mut warnings);
        for host in &mut hosts {
            host.ports.sort_by(|a, b| a.name.cmp(&b.name));
            clocks::find_time_zone(host);
            // Where exporters label the GPUs that are in use, one with no label is in no job.
            if !(host.is_scraped && labels_name_jobs && host.processes.is_empty()) {
                lifetimes::give_counters_jobs(host, &naming.complete(&Job::default()));
            }
        }
        clocks::align(&mut hosts, &streams, &names, &mut warnings);
        lifetimes::end_processes(&mut hosts, &streams, &names, &mut warnings);
        Ok(Recording { names, hosts, streams, warnings: warnings.finish(), supplement })
    }
}

/// Names are opaque, but two that differ only in case or a stray mark are likely one.
fn warn_of_look_alikes<'a>(
    what: &str,
    names: impl IntoIterator<Item = &'a Arc<str>>,
    warnings: &mut Warnings,
) {
    let mut seen = HashMap::default();
    for name in names.into_iter().collect::<BTreeSet<_>>() {
        let plain = name.trim_matches(|letter: char| !letter.is_alphanumeric()).to_lowercase();
        if let Some(other) = seen.insert(plain, name) {
            warnings.add(format!(
                "\"{other}\" and \"{name}\" count as two {what}; spell them alike if they are one"
            ));
        }
    }
}

/// The number in `3`, `GPU3` or `cuda:3`.
pub fn gpu_number(label: &str) -> Option<u32> {
    let number = label.trim_start_matches(|letter: char| !letter.is_ascii_digit()).parse();
    number.ok().filter(|&index| index < 128)
}

/// The label's number, else the host's first free index.
fn gpu_index(label: &str, host: &Host) -> u32 {
    let free = |index: &u32| host.gpus.iter().take(256).all(|gpu| gpu.index != *index);
    gpu_number(label).into_iter().chain(0..).find(free).unwrap_or(u32::MAX)
}

/// Fills in what rows leave out of their job's name, from the rows that give it.
struct JobNames {
    id: Arc<str>,
    attempts: HashMap<Arc<str>, BTreeSet<u32>>,
}

impl JobNames {
    fn new<'a>(jobs: impl Iterator<Item = &'a Job> + Clone) -> Self {
        let ids: BTreeSet<_> = jobs.clone().filter_map(|job| job.id.clone()).collect();
        let id = ids.first().filter(|_| ids.len() == 1).cloned().unwrap_or(UNNAMED_JOB.into());
        let mut attempts: HashMap<_, BTreeSet<u32>> = HashMap::default();
        for job in jobs {
            attempts.entry(job.id.clone().unwrap_or(id.clone())).or_default().extend(job.attempt);
        }
        JobNames { id, attempts }
    }

    fn complete(&self, job: &Job) -> JobRef {
        let id = job.id.clone().unwrap_or(self.id.clone());
        let first = self.attempts.get(&id).and_then(|attempts| attempts.first().copied());
        JobRef { attempt: job.attempt.or(first).unwrap_or(0), id }
    }

    /// The job of a counter's rows, or `None` where it is whichever makes calls on the host.
    fn owner(&self, job: &Job, host: &Host) -> Option<JobRef> {
        let fits = |calls: &Calls| job.id.as_ref().is_none_or(|id| *id == calls.process.job.id);
        let follows =
            *job == Job::default() || job.attempt.is_none() && host.processes.iter().any(fits);
        (!follows).then(|| self.complete(job))
    }
}
