//! The metrics of dcgm-exporter and node_exporter, from Prometheus or from its exports.
//!
//! [`Scrapes`] collects series in any order and turns them into the samples that an agent would
//! have taken. Those go into a recording, or through a [`Feed`] to a running analyzer.

mod device;
mod feed;
mod fields;
mod labels;
mod reply;

pub use feed::Feed;
pub use fields::{is_of_port, metric_names};
pub use labels::Workload;
pub use reply::ReplyError;

pub(crate) use labels::HOST;

use crate::error::{Warnings, some_of};
use crate::recording::{Builder, GpuName, Job};
use crate::supplement::Supplement;
use device::{Device, Reading, Sample};
use fields::Field;
use foldhash::HashMap;
use labels::{GPU, Labels};
use laggard_telemetry::wire::MAX_NAME_BYTES;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub(crate) const NO_METRICS: &str = "it has no metric of dcgm-exporter or node_exporter that \
    Laggard reads, with a host and a device; export DCGM_FI_DEV_SM_CLOCK and the like, unaggregated";
/// What may wait to be made into samples, at 32 bytes each.
const MAX_READINGS: usize = 100_000_000;
/// Eight GPUs and eight ports on 65,536 hosts. There may be as many jobs.
const MAX_DEVICES: usize = 1 << 20;
/// No GPU is replaced in less than this.
const SAME_TIME_S: f64 = 60.0;
/// So many hosts are named in a warning, or counted.
const MAX_NOTED_HOSTS: usize = 1000;

/// Where the values of one series go.
#[derive(Clone, Copy)]
pub struct SeriesPlace {
    device: usize,
    field: Field,
    job: Option<u32>,
}

/// A GPU, or a port.
#[derive(Default)]
struct Entry {
    /// For a port, what node_exporter's labels call its host.
    host: Arc<str>,
    name: String,
    is_port: bool,
    uuid: Option<String>,
    model: Option<String>,
    /// The address at which it was scraped.
    address: Option<String>,
    device: Device,
}

/// What has been read of some exporters' series.
#[derive(Default)]
pub struct Scrapes {
    entries: Vec<Entry>,
    /// By host, name, UUID and whether it is a port.
    places: HashMap<(Arc<str>, String, Option<String>, bool), usize>,
    /// Those of the readings that wait.
    jobs: Vec<Workload>,
    job_places: HashMap<Workload, u32>,
    readings: usize,
    /// What a server has said is missing from its reply.
    partial: Option<String>,
    has_jobs: bool,
    has_guessed_jobs: bool,
    /// Names that several machines have at once.
    namesakes: BTreeSet<String>,
    with_mig: BTreeSet<String>,
    /// Hosts of ports that match no host of GPUs.
    unmatched: BTreeSet<String>,
}

/// The new samples of one host's devices.
type Taken<'a> = Vec<(&'a Entry, Vec<Sample>)>;

fn note(hosts: &mut BTreeSet<String>, host: &str) {
    if hosts.len() < MAX_NOTED_HOSTS {
        hosts.insert(host.into());
    }
}

/// Whether one index has two GPUs at one time. One after the other, they are a repair.
fn are_two_machines(devices: &Taken) -> bool {
    let span = |(entry, samples): &(&'_ Entry, Vec<Sample>)| {
        entry.uuid.as_ref()?;
        Some((entry.name.clone(), samples.first()?.time_s, samples.last()?.time_s))
    };
    let mut spans: Vec<_> = devices.iter().filter_map(span).collect();
    spans.sort_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
    spans.windows(2).any(|two| two[0].0 == two[1].0 && two[1].1 - two[0].2 < SAME_TIME_S)
}

fn short_name(host: &str) -> &str {
    let is_address = host.parse::<std::net::IpAddr>().is_ok();
    host.split('.').next().filter(|_| !is_address).unwrap_or(host)
}

impl Scrapes {
    /// `None` for a series that is of no use.
    pub fn series(
        &mut self,
        metric: &str,
        labels: &[(String, String)],
    ) -> Result<Option<SeriesPlace>, String> {
        let labels = Labels(labels);
        let Some((field, host)) = Field::named(metric).zip(labels.host()) else { return Ok(None) };
        let is_port = field.is_of_port();
        let port = || {
            Some(format!("{}:{}", labels.any(&["device"])?, labels.any(&["port"]).unwrap_or("1")))
        };
        let Some(name) = (if is_port { port() } else { labels.any(GPU).map(Into::into) }) else {
            return Ok(None);
        };
        // The instances of one GPU share its clock and power, and run different jobs.
        if labels.any(&["gpu_i_id"]).is_some() {
            note(&mut self.with_mig, host);
            return Ok(None);
        }
        let (uuid, model) = (labels.any(&["uuid"]), labels.any(&["modelname", "model"]));
        let workload = labels.workload().filter(|_| !is_port);
        let id = workload.as_ref().map(|workload| &*workload.job().id);
        let names = [Some(host), Some(&name), uuid, model, id, labels.address()];
        if names.into_iter().flatten().any(|name| name.len() > MAX_NAME_BYTES) {
            return Err("a label is over 255 bytes long".into());
        }
        if self.entries.len().max(self.jobs.len()) >= MAX_DEVICES {
            return Err(format!("the series are of over {MAX_DEVICES} devices or jobs"));
        }
        let key = (host.into(), name, uuid.map(Into::into), is_port);
        let device = *self.places.entry(key).or_insert_with_key(|key| {
            let (host, name, uuid, is_port) = key.clone();
            self.entries.push(Entry { host, name, uuid, is_port, ..Entry::default() });
            self.entries.len() - 1
        });
        let Entry { model: own_model, address, .. } = &mut self.entries[device];
        for (known, given) in [(own_model, model), (address, labels.address())] {
            if given.is_some() && known.as_deref() != given {
                *known = given.map(Into::into);
            }
        }
        self.has_guessed_jobs |= matches!(workload, Some(Workload::Guessed(_)));
        self.has_jobs |= workload.is_some();
        let job = workload.map(|workload| {
            *self.job_places.entry(workload).or_insert_with_key(|workload| {
                self.jobs.push(workload.clone());
                self.jobs.len() as u32 - 1
            })
        });
        Ok(Some(SeriesPlace { device, field, job }))
    }

    /// Takes one value of a series. DCGM's blanks are left out.
    pub fn add(&mut self, place: SeriesPlace, time_s: f64, value: f64) -> Result<(), String> {
        let SeriesPlace { device, field, job } = place;
        if self.readings >= MAX_READINGS {
            return Err(format!("there are over {MAX_READINGS} values; give a shorter time"));
        }
        if field.can_be(value) && time_s.is_finite() {
            self.readings += 1;
            self.entries[device].device.readings.push(Reading { time_s, value, field, job });
        }
        Ok(())
    }

    /// How many values have yet to be made into samples.
    pub(crate) fn values(&self) -> usize {
        self.readings
    }

    /// What a server has said is missing from its replies, if anything.
    pub fn partial(&self) -> Option<&str> {
        self.partial.as_deref()
    }

    /// Tells of the hosts that are left out for sharing a name, if there are any.
    pub fn namesakes(&self) -> Option<String> {
        let hosts = Some(some_of(&self.namesakes)).filter(|hosts| !hosts.is_empty())?;
        Some(format!("left out {hosts}, a name that several machines have; select one cluster"))
    }

    /// Forgets the values that have yet to be made into samples.
    pub fn discard(&mut self) {
        self.entries.iter_mut().for_each(|entry| entry.device.readings = Vec::new());
        (self.readings, self.partial) = (0, None);
        (self.jobs, self.job_places) = Default::default();
    }

    /// Forgets the devices that have not been scraped since a time.
    fn expire(&mut self, since_s: f64) {
        let count = self.entries.len();
        self.entries.retain(|entry| entry.device.scraped_s >= Some(since_s));
        if self.entries.len() < count {
            self.namesakes.clear();
            let key = |it: &Entry| (it.host.clone(), it.name.clone(), it.uuid.clone(), it.is_port);
            self.places = self.entries.iter().map(key).zip(0..).collect();
        }
    }

    /// Makes the waiting values into samples, and hands them over host by host with their jobs.
    fn take(
        &mut self,
        mut give: impl FnMut(&Arc<str>, Taken, &[Workload]) -> Result<(), String>,
    ) -> Result<(), String> {
        // node_exporter names no host, so its address must be that of a GPU's exporter, or its name.
        let mut gpu_hosts: HashMap<&str, &Arc<str>> = HashMap::default();
        let gpus = || self.entries.iter().filter(|entry| !entry.is_port);
        gpu_hosts.extend(gpus().filter_map(|gpu| Some((gpu.address.as_deref()?, &gpu.host))));
        gpu_hosts.extend(gpus().map(|gpu| (short_name(&gpu.host), &gpu.host)));
        gpu_hosts.extend(gpus().map(|gpu| (&*gpu.host, &gpu.host)));
        let mut hosts: BTreeMap<Arc<str>, Vec<usize>> = BTreeMap::new();
        for (place, entry) in self.entries.iter().enumerate() {
            let names =
                [Some(&*entry.host), entry.address.as_deref(), Some(short_name(&entry.host))];
            let known = names.into_iter().find_map(|name| gpu_hosts.get(name?).copied());
            match known.or(gpu_hosts.is_empty().then_some(&entry.host)) {
                Some(host) => hosts.entry(host.clone()).or_default().push(place),
                None => note(&mut self.unmatched, &entry.host),
            }
        }
        for (host, places) in hosts {
            let of = |&place: &usize| {
                let entry = &mut self.entries[place];
                entry.device.samples(entry.is_port)
            };
            let samples: Vec<_> = places.iter().map(of).collect();
            let entries = places.iter().map(|&place| &self.entries[place]);
            let taken: Taken = entries.zip(samples).collect();
            if are_two_machines(&taken) {
                note(&mut self.namesakes, &host);
            }
            if !self.namesakes.contains(&*host) {
                give(&host, taken, &self.jobs)?;
            }
        }
        let partial = self.partial.take();
        self.discard();
        self.partial = partial;
        Ok(())
    }

    pub(crate) fn store(&mut self, builder: &mut Builder) -> Result<(), String> {
        self.take(|host, devices, jobs| {
            for (entry, samples) in devices {
                for samples in samples.chunk_by(|a, b| a.job == b.job) {
                    let job = samples[0].job.map(|place| jobs[place as usize].job());
                    let id = job.map(|job| job.id.clone());
                    let job = Job { id, attempt: job.map(|job| job.attempt) };
                    entry.store(host, job, samples, builder)?;
                }
            }
            Ok(())
        })
    }

    /// Says what was left out, once everything has been stored.
    pub(crate) fn tell(&self, supplement: &mut Supplement, warnings: &mut Warnings) {
        if let Some(why) = &self.partial {
            supplement.is_partial = true;
            warnings.add(format!("Prometheus gave only part of its data: {why:.300}"));
        }
        if !self.has_jobs && self.entries.iter().any(|entry| !entry.is_port) {
            warnings.add(
                "the metrics name no job, by `hpc_job` or by pod, so all of their GPUs are taken \
                 for one job; if they are not, give one job's hosts",
            );
        }
        if self.has_guessed_jobs {
            warnings.add("jobs with /pods/ in their ids are guessed from the names of their pods");
        }
        if let Some(warning) = self.namesakes() {
            supplement.is_partial = true;
            warnings.add(warning);
        }
        if !self.with_mig.is_empty() {
            warnings.add(format!("left out the MIG instances of {}", some_of(&self.with_mig)));
        }
        if !self.unmatched.is_empty() {
            let hosts = some_of(&self.unmatched);
            warnings.add(format!("left out the ports of {hosts}, where no GPU is known"));
        }
    }
}

impl Entry {
    fn store(
        &self,
        host: &str,
        job: Job,
        samples: &[Sample],
        builder: &mut Builder,
    ) -> Result<(), String> {
        if self.is_port {
            let place = builder.port(host, &self.name, job)?;
            return samples
                .iter()
                .try_for_each(|it| builder.port_sample(place, it.values.port(it.time_s)));
        }
        let [uuid, model] = [&self.uuid, &self.model].map(|it| it.as_deref().map(Into::into));
        let name = GpuName { label: &self.name, uuid, model, local_time: false };
        let rows =
            samples.iter().map(|it| (it.values.gpu(it.time_s), it.values.gpu_errors(it.time_s)));
        builder.scraped_gpu(host, name, job, rows)
    }
}
