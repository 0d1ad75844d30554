//! Collects rows in any order, within a limit on memory.

mod finish;

pub use finish::{UNNAMED_JOB, gpu_number};

use super::series::{CallRow, GpuRow, Job, Stream, Timed};
use crate::error::quoted;
use foldhash::HashMap;
use laggard_telemetry::sample::{GpuHealth, PortSample, ProcessId, Timing};
use laggard_telemetry::wire::MAX_NAME_BYTES;
use std::borrow::Cow;
use std::collections::{BTreeSet, HashSet};
use std::hash::Hash;
use std::sync::Arc;

/// The memory that rows may take: 134 million timings, or 61 million counter readings.
const MAX_BYTES: usize = 5 << 30;
/// What a process, port, GPU or stream is reckoned to take, with its names.
const ENTRY_BYTES: usize = 512;
const MAX_HOSTS: usize = 65_536;
/// The year 5138 in seconds, and 1973 in milliseconds.
const MAX_TIME_S: f64 = 1e11;

/// Where the calls of one stream of one process go.
#[derive(Clone, Copy)]
pub struct StreamPlace {
    process: usize,
    stream: u32,
}

/// Where the readings of one port or GPU go while one job has it.
#[derive(Clone, Copy)]
pub struct CounterPlace {
    series: usize,
    claim: usize,
}

pub struct GpuName<'a> {
    /// Its index, or anything else that tells it from the host's other GPUs.
    pub label: &'a str,
    pub uuid: Option<Cow<'a, str>>,
    pub model: Option<Cow<'a, str>>,
    pub local_time: bool,
}

/// Values by key, each with a place that stays.
struct Table<K, V> {
    places: HashMap<K, usize>,
    values: Vec<V>,
}

impl<K, V> Default for Table<K, V> {
    fn default() -> Self {
        Table { places: HashMap::default(), values: Vec::new() }
    }
}

impl<K: Eq + Hash, V: Default> Table<K, V> {
    fn place(&mut self, key: K, budget: &mut Budget) -> Result<usize, String> {
        let place = *self.places.entry(key).or_insert(self.values.len());
        if place == self.values.len() {
            self.values.push(V::default());
            budget.spend(ENTRY_BYTES)?;
        }
        Ok(place)
    }

    fn into_places(mut self) -> impl Iterator<Item = (usize, K, V)> {
        let take = move |(key, place)| (place, key, std::mem::take(&mut self.values[place]));
        self.places.into_iter().map(take)
    }
}

#[derive(Default)]
struct Budget {
    spent: usize,
}

impl Budget {
    #[inline]
    fn spend(&mut self, bytes: usize) -> Result<(), String> {
        self.spent += bytes;
        if self.spent > MAX_BYTES { Err(too_large("over 5 GiB of memory")) } else { Ok(()) }
    }

    #[inline]
    fn push<T: Timed>(&mut self, rows: &mut Vec<T>, row: T) -> Result<(), String> {
        if row.time_s().abs() >= MAX_TIME_S {
            return Err(format!("the time {:e} is too large: times are in seconds", row.time_s()));
        }
        self.spend(size_of::<T>())?;
        if rows.len() == rows.capacity() && rows.try_reserve_exact(rows.len() / 4 + 16).is_err() {
            return Err(too_large("more memory than there is"));
        }
        rows.push(row);
        Ok(())
    }
}

fn too_large(needs: &str) -> String {
    format!("the recording needs {needs}; give one job, or a shorter time, at once")
}

#[derive(Default)]
struct GpuRows {
    uuid: Option<String>,
    model: Option<String>,
    local_time: bool,
    rows: Vec<GpuRow>,
    /// Only an exporter's series have these: counts of errors, and whose the GPU is from when on.
    errors: Vec<GpuHealth>,
    owners: Vec<(f64, Job)>,
}

/// A port or a GPU, by its place.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Device {
    Port(usize),
    Gpu(usize),
}

#[derive(Default)]
pub struct Builder {
    hosts: HashSet<Arc<str>>,
    streams: Table<Stream, ()>,
    /// The names of the groups in which each host makes calls.
    group_names: HashMap<Arc<str>, BTreeSet<String>>,
    processes: Table<(Arc<str>, Job, ProcessId), Vec<CallRow>>,
    ports: Table<(Arc<str>, String), Vec<PortSample>>,
    gpus: Table<(Arc<str>, String), GpuRows>,
    /// The time of the first reading that a device has under a job's name.
    claims: Table<(Device, Job), Option<f64>>,
    budget: Budget,
}

fn check_name<'a>(what: &str, name: &'a str) -> Result<&'a str, String> {
    match name.len() {
        0..=MAX_NAME_BYTES => Ok(name),
        _ => Err(format!("the {what} {} is over 255 bytes long", quoted(name.as_bytes()))),
    }
}

impl Builder {
    pub fn is_empty(&self) -> bool {
        !self.has_calls()
            && self.ports.values.iter().all(Vec::is_empty)
            && self.gpus.values.iter().all(|gpu| gpu.rows.is_empty())
    }

    pub fn has_calls(&self) -> bool {
        !self.processes.values.iter().all(Vec::is_empty)
    }

    pub fn hosts_of_ranks(&self) -> HashMap<u32, String> {
        let of = |(host, _, id): &(Arc<str>, Job, ProcessId)| match id {
            ProcessId::Rank(rank) => Some((*rank, host.to_string())),
            ProcessId::Pid(_) => None,
        };
        self.processes.places.keys().filter_map(of).collect()
    }

    pub fn host_names(&self) -> HashSet<String> {
        self.hosts.iter().map(|name| name.to_string()).collect()
    }

    fn host(&mut self, name: &str, job: &Job) -> Result<Arc<str>, String> {
        check_name("job", job.id.as_deref().unwrap_or_default())?;
        if let Some(known) = self.hosts.get(name) {
            return Ok(known.clone());
        }
        if self.hosts.len() >= MAX_HOSTS {
            return Err(format!("the recording has over {MAX_HOSTS} hosts"));
        }
        let name: Arc<str> = check_name("host", name)?.into();
        self.hosts.insert(name.clone());
        Ok(name)
    }

    pub fn stream(
        &mut self,
        host: &str,
        job: Job,
        id: ProcessId,
        stream: Stream,
    ) -> Result<StreamPlace, String> {
        let key = (self.host(host, &job)?, job, id);
        let process = self.processes.place(key, &mut self.budget)?;
        Ok(StreamPlace { process, stream: self.streams.place(stream, &mut self.budget)? as u32 })
    }

    /// Keeps the name of a group, for a host that [`Self::stream`] has been given.
    pub fn name_group(&mut self, host: &str, name: &str) -> Result<(), String> {
        let Some(host) = self.hosts.get(host) else { return Ok(()) };
        let names = self.group_names.entry(host.clone()).or_default();
        if name.len() > MAX_NAME_BYTES || names.contains(name) {
            return Ok(());
        }
        names.insert(name.into());
        self.budget.spend(ENTRY_BYTES)
    }

    #[inline]
    pub fn call(
        &mut self,
        place: StreamPlace,
        seq: u64,
        bytes: Option<u64>,
        step: Option<u64>,
        timing: Timing,
    ) -> Result<(), String> {
        let row = CallRow::new(place.stream, seq, bytes, step, timing);
        self.budget.push(&mut self.processes.values[place.process], row)
    }

    pub fn port(&mut self, host: &str, name: &str, job: Job) -> Result<CounterPlace, String> {
        let key = (self.host(host, &job)?, check_name("NIC", name)?.to_owned());
        let series = self.ports.place(key, &mut self.budget)?;
        let claim = self.claims.place((Device::Port(series), job), &mut self.budget)?;
        Ok(CounterPlace { series, claim })
    }

    pub fn port_sample(&mut self, place: CounterPlace, sample: PortSample) -> Result<(), String> {
        self.budget.push(&mut self.ports.values[place.series], sample)?;
        self.claim(place, sample.time_s);
        Ok(())
    }

    pub fn gpu(&mut self, host: &str, name: GpuName, job: Job) -> Result<CounterPlace, String> {
        let key = (self.host(host, &job)?, check_name("GPU", name.label)?.to_owned());
        let series = self.gpus.place(key, &mut self.budget)?;
        let gpu = &mut self.gpus.values[series];
        gpu.local_time = name.local_time;
        for (known, given) in [(&mut gpu.uuid, name.uuid), (&mut gpu.model, name.model)] {
            let given = given.map(|text| check_name("GPU", &text).map(String::from)).transpose()?;
            *known = known.take().max(given);
        }
        let claim = self.claims.place((Device::Gpu(series), job), &mut self.budget)?;
        Ok(CounterPlace { series, claim })
    }

    pub fn gpu_sample(&mut self, place: CounterPlace, row: GpuRow) -> Result<(), String> {
        self.budget.push(&mut self.gpus.values[place.series].rows, row)?;
        self.claim(place, row.time_s());
        Ok(())
    }

    /// Takes an exporter's next samples of a GPU. They say exactly when it is the job's.
    pub fn scraped_gpu(
        &mut self,
        host: &str,
        name: GpuName,
        job: Job,
        samples: impl Iterator<Item = (GpuRow, Option<GpuHealth>)>,
    ) -> Result<(), String> {
        let place = self.gpu(host, name, job.clone())?;
        let gpu = &mut self.gpus.values[place.series];
        for (row, errors) in samples {
            if gpu.owners.last().is_none_or(|(_, owner)| *owner != job) {
                self.budget.spend(ENTRY_BYTES)?;
                gpu.owners.push((row.time_s(), job.clone()));
            }
            self.budget.push(&mut gpu.rows, row)?;
            errors.into_iter().try_for_each(|errors| self.budget.push(&mut gpu.errors, errors))?;
        }
        Ok(())
    }

    fn claim(&mut self, place: CounterPlace, time_s: f64) {
        let first_s = self.claims.values[place.claim].get_or_insert(time_s);
        *first_s = first_s.min(time_s);
    }
}
