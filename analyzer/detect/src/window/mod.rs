//! What is kept of one job's reports. All times are on the analyzer's clock.

mod columns;
pub mod devices;
pub mod hook;
mod packed;
pub mod prefetch;
pub mod rank;
pub mod rows;
pub mod series;
pub mod track;
pub mod transfers;
pub mod wave;

use devices::{GpuWindow, PortWindow, cpu, gpu, port};
use foldhash::{HashMap, HashSet};
use laggard_telemetry::report::{Host, Job, Report, Track};
use laggard_telemetry::wire::{MAX_PORTS, MAX_PROCESSES};
use rank::RankWindow;
use series::{Series, bucket_at};
use std::sync::Arc;
use wave::WaveWindow;

/// The hosts of a job whose waves are kept, while it has no timings.
pub const WAVE_HOSTS: usize = 3;

/// Why part of a batch was not kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("the analyzer already follows detect.max_hosts hosts")]
    TooManyHosts,
    #[error("the analyzer already follows detect.max_jobs jobs")]
    TooManyJobs,
    #[error("the analyzer already follows detect.max_ranks processes")]
    TooManyRanks,
}

const MICROSECOND_S: f32 = 1e-6;
/// A rank has a GPU and a port, and its host may be in several jobs.
const DEVICES_PER_RANK: usize = 3;
/// Room for a host's processes to be replaced three times within a window.
const MAX_RANKS_ON_HOST: usize = 4 * MAX_PROCESSES;
/// A GPU with this utilisation is at work: in training, even a waiting one reads 100%.
const LOADED: f32 = 0.5;
/// A report that covers more than this follows a pause, and says nothing of when its job began.
const MAX_REPORT_S: f64 = 60.0;
/// A host that has left a job names it in one more report, which comes within this time.
const LAST_REPORT_S: f64 = 10.0;
/// A rank's word that it is untimed stands for three of the slowest reports.
const UNTIMED_S: f64 = 3.0 * LAST_REPORT_S;

/// What all jobs draw on.
pub struct Commons {
    /// How many more processes may be followed, and how many more GPUs, ports and memberships.
    pub rank_room: usize,
    pub device_room: usize,
    names: HashSet<Arc<str>>,
}

impl Commons {
    pub fn new(max_ranks: usize) -> Self {
        Commons {
            rank_room: max_ranks,
            device_room: DEVICES_PER_RANK * max_ranks,
            names: HashSet::default(),
        }
    }

    fn take(room: &mut usize) -> Result<(), Refusal> {
        *room = room.checked_sub(1).ok_or(Refusal::TooManyRanks)?;
        Ok(())
    }

    /// One shared copy of a model's or port's name.
    fn name(&mut self, name: &str) -> Arc<str> {
        self.names.get(name).cloned().unwrap_or_else(|| {
            let name = Arc::<str>::from(name);
            self.names.insert(name.clone());
            name
        })
    }

    /// Counts the room afresh from what the jobs hold.
    pub fn recount<'a>(&mut self, max_ranks: usize, jobs: impl Iterator<Item = &'a JobWindow>) {
        self.names.retain(|name| Arc::strong_count(name) > 1);
        *self = Commons { names: std::mem::take(&mut self.names), ..Commons::new(max_ranks) };
        for member in jobs.flat_map(|job| &job.members) {
            self.rank_room = self.rank_room.saturating_sub(member.ranks.len());
            self.device_room =
                self.device_room.saturating_sub(1 + member.gpus.len() + member.ports.len());
        }
    }
}

/// One host's part in a job.
#[derive(Clone)]
pub struct MemberWindow {
    pub host: Arc<Host>,
    /// The end of the host's latest report that had this job at work.
    pub reported_s: f64,
    /// The end of the host's latest report of any kind, as of the last evaluation.
    pub heard_s: f64,
    /// The end of its first report of this job.
    joined_s: f64,
    /// While it is silent, how many hosts the job had when it was last heard.
    job_size: Option<usize>,
    pub ranks: Vec<RankWindow>,
    pub gpus: Vec<GpuWindow>,
    pub ports: Vec<PortWindow>,
    pub cpu: Series<{ cpu::COUNT }>,
    pub gpu_wave: WaveWindow,
    pub port_wave: WaveWindow,
}

impl MemberWindow {
    /// Whether the host has gone on reporting without this job.
    pub fn has_left(&self) -> bool {
        self.heard_s > self.reported_s
    }

    /// Whether the process was in the host's latest report of the job.
    pub fn is_alive(&self, rank: &RankWindow) -> bool {
        rank.reported_s >= self.reported_s
    }

    pub fn gpu(&self, index: u32) -> Option<&GpuWindow> {
        self.gpus.iter().find(|gpu| gpu.index == index)
    }

    fn add_counters(
        &mut self,
        report: &Report,
        job: &Job,
        bucket: i64,
        commons: &mut Commons,
    ) -> Result<(), Refusal> {
        for reading in report.gpus.iter().filter(|gpu| job.gpus.contains(&gpu.index)) {
            let place = self.gpus.binary_search_by_key(&reading.index, |gpu| gpu.index);
            if place.is_ok_and(|at| self.gpus[at].uuid != reading.uuid) || place.is_err() {
                let (index, uuid) = (reading.index, reading.uuid.clone());
                let fresh = GpuWindow {
                    index,
                    uuid,
                    model: commons.name(&reading.model),
                    series: Series::default(),
                };
                match place {
                    Ok(at) => self.gpus[at] = fresh,
                    Err(at) => Commons::take(&mut commons.device_room)
                        .map(|()| self.gpus.insert(at, fresh))?,
                }
            }
            let (Ok(at) | Err(at)) = place;
            self.gpus[at].series.add(bucket, gpu::values(reading));
        }
        for reading in &report.ports {
            let at = match self.ports.binary_search_by(|port| (*port.name).cmp(&reading.name)) {
                Ok(at) => at,
                Err(_) if self.ports.len() >= MAX_PORTS => continue,
                Err(at) => {
                    Commons::take(&mut commons.device_room)?;
                    self.ports.insert(
                        at,
                        PortWindow { name: commons.name(&reading.name), series: Series::default() },
                    );
                    at
                }
            };
            let mut values = port::values(reading);
            values[port::TX] = values[port::TX].or(reading.rx_bytes_per_s);
            self.ports[at].series.add(bucket, values);
        }
        if report.cpu_steal.or(report.cpu_pressure).is_some() {
            self.cpu.add(bucket, cpu::values(report));
        }
        Ok(())
    }

    /// When the job's processes on this host began again, if `job` is the first that shows it: it
    /// has steps, they all came after those that are known, and none goes on from those.
    fn restart_s(&self, job: &Job, end_s: f64) -> Option<f64> {
        let known =
            |id| self.ranks.iter().filter(move |rank| rank.id == id).flat_map(|rank| &rank.tracks);
        let tracks = || {
            job.ranks
                .iter()
                .flat_map(|rank| rank.tracks.iter().map(move |track| (rank.id(), track)))
        };
        if tracks().any(|(id, track)| known(id).any(|known| known.goes_on_in(track))) {
            return None;
        }
        let start_s = |track: &Track| {
            let parts_us = [&track.own_us, &track.collective_us, &track.exchange_us];
            let wall = std::time::Duration::from_micros(
                parts_us.into_iter().flatten().fold(0, |sum, &us| us.saturating_add(sum)),
            );
            end_s - f64::from(track.age_s) - wall.as_secs_f64()
        };
        let start_s = tracks().map(|(_, track)| start_s(track)).reduce(f64::min)?;
        // Sends stand in for steps only until the first collective comes round, and then stop.
        let known = self.ranks.iter().flat_map(|rank| &rank.tracks);
        let known = known.filter(|track| !track.is_of_sends());
        let known_s = known.map(|track| track.end_s).reduce(f64::max)?;
        (known_s < start_s).then_some(start_s)
    }

    fn add_ranks(&mut self, job: &Job, end_s: f64, commons: &mut Commons) -> Result<(), Refusal> {
        for rank in &job.ranks {
            let at = match self.ranks.binary_search_by_key(&rank.id(), |known| known.id) {
                Ok(at) => at,
                Err(_) if self.ranks.len() >= MAX_RANKS_ON_HOST => {
                    return Err(Refusal::TooManyRanks);
                }
                Err(at) => {
                    Commons::take(&mut commons.rank_room)?;
                    self.ranks.insert(at, RankWindow::new(rank.id()));
                    at
                }
            };
            self.ranks[at].add(rank, end_s);
        }
        Ok(())
    }

    fn drop_before(&mut self, time_s: f64) {
        let bucket = bucket_at(time_s) + 1;
        self.ranks.retain(|rank| rank.reported_s >= time_s);
        self.ranks.iter_mut().for_each(|rank| rank.drop_before(time_s));
        self.gpus.iter_mut().for_each(|gpu| gpu.series.drop_before(bucket));
        self.gpus.retain(|gpu| !gpu.series.is_empty());
        self.ports.iter_mut().for_each(|port| port.series.drop_before(bucket));
        self.ports.retain(|port| !port.series.is_empty());
        self.cpu.drop_before(bucket);
        self.gpu_wave.drop_before(time_s);
        self.port_wave.drop_before(time_s);
    }
}

/// One attempt of one job.
#[derive(Clone)]
pub struct JobWindow {
    /// In order of name after each [`Self::drop_before`].
    pub members: Vec<MemberWindow>,
    by_name: HashMap<String, usize>,
    pub first_data_s: f64,
    pub last_data_s: f64,
    /// When its processes last began again within this attempt, as an elastic job's do.
    pub restarted_s: Option<f64>,
    /// Set when timings give the step time, so that no waves need be kept.
    pub has_timed_steps: bool,
    /// Whether it is replayed from files, to which no more will come.
    pub is_recording: bool,
}

impl Default for JobWindow {
    fn default() -> Self {
        JobWindow {
            members: Vec::new(),
            by_name: HashMap::default(),
            first_data_s: f64::INFINITY,
            last_data_s: f64::NEG_INFINITY,
            restarted_s: None,
            has_timed_steps: false,
            is_recording: false,
        }
    }
}

impl JobWindow {
    pub fn member(&self, host: &str) -> Option<usize> {
        self.by_name.get(host).copied()
    }

    /// Adds the job's share of a report, which is new and within the window.
    pub fn add(
        &mut self,
        host: &Arc<Host>,
        (report, job): (&Report, &Job),
        offset_s: f64,
        commons: &mut Commons,
    ) -> Result<(), Refusal> {
        let index = match self.member(&host.name) {
            Some(index) => index,
            None => {
                Commons::take(&mut commons.device_room)?;
                self.join(host)
            }
        };
        let (member, end_s) = (&mut self.members[index], report.end_s + offset_s);
        member.prefetch_latest();
        let loaded = |index: &u32| {
            report.gpus.iter().any(|gpu| gpu.index == *index && gpu.utilization > Some(LOADED))
        };
        // A host that is told its job goes on naming it after the job's processes have exited.
        if job.ranks.is_empty() && !member.ranks.is_empty() && !job.gpus.iter().any(loaded) {
            return Ok(());
        }
        if end_s > member.reported_s {
            (member.reported_s, member.host, member.job_size) = (end_s, host.clone(), None);
        }
        member.joined_s = member.joined_s.min(end_s);
        self.first_data_s =
            self.first_data_s.min((report.start_s + offset_s).max(end_s - MAX_REPORT_S));
        self.last_data_s = self.last_data_s.max(end_s);
        if index < WAVE_HOSTS && !self.has_timed_steps {
            job.gpu_wave.iter().for_each(|wave| member.gpu_wave.add(wave, report, offset_s));
            report.port_wave.iter().for_each(|wave| member.port_wave.add(wave, report, offset_s));
        }
        self.restarted_s =
            self.restarted_s.into_iter().chain(member.restart_s(job, end_s)).reduce(f64::max);
        member.add_ranks(job, end_s, commons)?;
        member.add_counters(report, job, bucket_at(end_s), commons)
    }

    pub fn remove(&mut self, host: &str) {
        if let Some(index) = self.member(host) {
            self.members.remove(index);
            self.sort();
        }
    }

    fn sort(&mut self) {
        self.members.sort_by(|a, b| a.host.name.cmp(&b.host.name));
        let names = self.members.iter().map(|member| member.host.name.clone());
        self.by_name = names.zip(0..).collect();
    }

    fn join(&mut self, host: &Arc<Host>) -> usize {
        self.by_name.insert(host.name.clone(), self.members.len());
        self.members.push(MemberWindow {
            host: host.clone(),
            reported_s: f64::NEG_INFINITY,
            heard_s: f64::NEG_INFINITY,
            joined_s: f64::INFINITY,
            job_size: None,
            ranks: Vec::new(),
            gpus: Vec::new(),
            ports: Vec::new(),
            cpu: Series::default(),
            gpu_wave: WaveWindow::default(),
            port_wave: WaveWindow::default(),
        });
        self.members.len() - 1
    }

    /// Drops hosts that have been silent since before `fresh_s`, once the job has its full number of
    /// hosts without them. Where a scheduler counts no attempts, nothing else tells of a dead node.
    pub fn drop_replaced(&mut self, fresh_s: f64) {
        let is_silent = |member: &MemberWindow| !member.has_left() && member.reported_s < fresh_s;
        if !self.members.iter().any(is_silent) {
            return;
        }
        let [joined_s, last_s] =
            [|it: &MemberWindow| it.joined_s, |it: &MemberWindow| it.reported_s].map(|time| {
                let mut times: Vec<f64> = self.members.iter().map(time).collect();
                times.sort_by(f64::total_cmp);
                times
            });
        let size_at = |time_s: f64| {
            let left = last_s.partition_point(|&last_s| last_s < time_s - LAST_REPORT_S);
            joined_s
                .partition_point(|&joined_s| joined_s <= time_s + LAST_REPORT_S)
                .saturating_sub(left)
        };
        let live = self.members.iter().filter(|it| !it.has_left() && !is_silent(it)).count();
        let count = self.members.len();
        self.members.retain_mut(|member| {
            !is_silent(member)
                || live < *member.job_size.get_or_insert_with(|| size_at(member.reported_s))
        });
        if self.members.len() != count {
            self.sort();
        }
    }

    /// Whether a rank that is still running has calls whose time is not known.
    pub fn has_untimed_ranks(&self) -> bool {
        let is_current = |rank: &RankWindow| rank.reported_s >= self.last_data_s - UNTIMED_S;
        let mut ranks = self.members.iter().flat_map(|member| &member.ranks);
        ranks.any(|rank| rank.is_untimed() && is_current(rank))
    }

    /// Drops what is older than `time_s` or than a restart. A silent host stays for as long as its
    /// job runs, unless the job has restarted without it or has replaced it.
    pub fn drop_before(&mut self, time_s: f64) {
        let count = self.members.len();
        self.members.retain(|member| member.reported_s >= time_s || !member.has_left());
        if let Some(restarted_s) = self.restarted_s.filter(|&restarted_s| restarted_s > time_s) {
            let is_settled = self.last_data_s > restarted_s + 2.0 * LAST_REPORT_S;
            self.members
                .retain(|member| !is_settled || member.reported_s > restarted_s + LAST_REPORT_S);
            for rank in self.members.iter_mut().flat_map(|member| &mut member.ranks) {
                rank.tracks.retain(|track| track.end_s > restarted_s);
            }
        }
        // The others wait for an untimed rank, or it for them, so their times prove nothing alone.
        if self.has_untimed_ranks() {
            let ranks = self.members.iter_mut().flat_map(|member| &mut member.ranks);
            ranks.for_each(RankWindow::forget_calls);
        }
        let time_s = time_s.max(self.restarted_s.unwrap_or(time_s));
        if self.members.len() != count || !self.members.is_sorted_by_key(|member| &member.host.name)
        {
            self.sort();
        }
        for (index, member) in self.members.iter_mut().enumerate() {
            member.prefetch_oldest();
            member.drop_before(time_s);
            if index >= WAVE_HOSTS || self.has_timed_steps {
                (member.gpu_wave, member.port_wave) = Default::default();
            }
        }
    }
}
