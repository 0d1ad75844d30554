//! Which ports carry a job's collectives, and how busy they are.

use crate::model::Snapshot;
use crate::stats::{self, mean, median, quantile};
use crate::window::MemberWindow;
use crate::window::devices::{PortWindow, port};
use smallvec::SmallVec;
use std::collections::BTreeMap;
use std::ops::Range;

/// A port that sends less than this share of what its host's busiest does is for management, or
/// unused. NCCL spreads traffic evenly, and a port that stands in for a dead one leaves the others
/// at a half, so this is that half with a margin of two.
const IN_USE: f32 = 0.25;
/// Traffic is averaged over two minutes, which hold a whole step of the longest that is measured.
const TRAFFIC_BUCKETS: i64 = 12;
/// Hosts use the same ports, so a few tell which those are.
const SAMPLED_HOSTS: usize = 7;
/// One for each GPU, and as many again for storage and management.
const USUAL_PORTS: usize = 16;
const BITS_PER_BYTE: f32 = 8.0;

/// The ports of a host that send a fair share of its traffic in one bucket, with their bytes a second.
pub fn in_use(host: &MemberWindow, bucket: i64) -> impl Iterator<Item = (&PortWindow, f32)> {
    let sent: SmallVec<[f32; USUAL_PORTS]> =
        host.ports.iter().map(|port| port.series.get(bucket, port::TX)).collect();
    let busiest = sent.iter().copied().fold(0.0, f32::max);
    host.ports.iter().zip(sent).filter(move |&(_, sent)| busiest > 0.0 && sent >= IN_USE * busiest)
}

/// One counter of the port in use on which it is worst.
pub fn worst_reading(host: &MemberWindow, bucket: i64, column: usize) -> Option<f32> {
    let readings = in_use(host, bucket).map(|(port, _)| port.series.get(bucket, column));
    let worst = if column == port::LINK_RATE { f32::min } else { f32::max };
    readings.filter(|reading| !reading.is_nan()).reduce(worst)
}

fn bytes_per_s(port: &PortWindow, buckets: &Range<i64>) -> f32 {
    mean(port.series.column(buckets, port::TX))
}

/// The traffic through one port, and what its link could carry.
#[derive(Clone, Copy, Debug)]
pub struct Traffic {
    pub bytes_per_s: f32,
    pub link_bytes_per_s: Option<f32>,
}

impl Traffic {
    /// Over the last two minutes, or since the bucket at `place` if that is later.
    pub fn of(snapshot: &Snapshot, port: &PortWindow, place: usize) -> Option<Traffic> {
        let buckets = snapshot.last(TRAFFIC_BUCKETS.min(snapshot.since(place).count() as i64));
        let link = median(port.series.column(&buckets, port::LINK_RATE)) / BITS_PER_BYTE;
        let bytes_per_s = stats::known(bytes_per_s(port, &buckets))?;
        Some(Traffic { bytes_per_s, link_bytes_per_s: (link > 0.0).then_some(link) })
    }

    /// The share of time for which the traffic would fill the link.
    pub fn load(self) -> Option<f32> {
        Some(self.bytes_per_s / self.link_bytes_per_s?)
    }
}

/// The names of the ports that are in use on at least half of a job's hosts. One host's busy
/// management port is not among them, and one host's dead training port is.
pub struct TrainingPorts<'a>(Vec<&'a str>);

impl<'a> TrainingPorts<'a> {
    pub fn of(snapshot: &Snapshot<'a>) -> Self {
        let (buckets, mut hosts) = (snapshot.last(TRAFFIC_BUCKETS), 0);
        let mut users: BTreeMap<&str, usize> = BTreeMap::new();
        for &member in stats::spread_over(&snapshot.live, SAMPLED_HOSTS) {
            let ports = &snapshot.job.members[member].ports;
            let sent: Vec<f32> = ports.iter().map(|port| bytes_per_s(port, &buckets)).collect();
            let busiest = quantile(sent.iter().copied(), 1.0);
            if busiest > 0.0 {
                hosts += 1;
                for (port, _) in ports.iter().zip(sent).filter(|port| port.1 >= IN_USE * busiest) {
                    *users.entry(&port.name).or_default() += 1;
                }
            }
        }
        users.retain(|_, users| 2 * *users >= hosts);
        TrainingPorts(users.into_keys().collect())
    }

    pub fn contains(&self, name: &str) -> bool {
        self.0.binary_search(&name).is_ok()
    }

    pub fn on<'h>(&self, host: &'h MemberWindow) -> impl Iterator<Item = &'h PortWindow> {
        host.ports.iter().filter(|port| self.contains(&port.name))
    }

    /// The bytes a second that a host sends through them in one bucket.
    pub fn sent(&self, host: &MemberWindow, bucket: i64) -> Option<f32> {
        let sent = self.on(host).map(|port| port.series.get(bucket, port::TX));
        sent.filter(|bytes| !bytes.is_nan()).reduce(|sum, bytes| sum + bytes)
    }

    /// The traffic through the busiest of them on a host, since the bucket at `place`.
    pub fn busiest(&self, snapshot: &Snapshot, member: usize, place: usize) -> Option<Traffic> {
        let ports = self.on(&snapshot.job.members[member]);
        let traffic = ports.filter_map(|port| Traffic::of(snapshot, port, place));
        traffic.max_by(|a, b| a.bytes_per_s.total_cmp(&b.bytes_per_s))
    }

    /// The share of time for which a typical host's traffic would fill its links.
    pub fn usual_load(&self, snapshot: &Snapshot) -> Option<f32> {
        let hosts = stats::spread_over(&snapshot.live, SAMPLED_HOSTS);
        stats::known(median(hosts.filter_map(|&member| self.busiest(snapshot, member, 0)?.load())))
    }
}
