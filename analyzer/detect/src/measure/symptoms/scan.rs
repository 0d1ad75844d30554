//! Holds every device against its peers, in every kind of symptom.

use super::kind::{Beside, Reader, Strength, Threshold};
use super::{Effect, History, KINDS, Kind, Symptom};
use crate::measure::ports::TrainingPorts;
use crate::model::Snapshot;
use crate::stats::{self, MAD_TO_SD, mean, median};
use crate::window::MemberWindow;
use crate::window::devices::{GpuWindow, PortWindow, gpu};
use std::cell::LazyCell;
use std::collections::BTreeMap;

/// A symptom must show in a device's two latest readings, so that one odd report is not one.
const READINGS: usize = 2;
/// A sparse reading is of one moment rather than the mean of a hundred, so more must agree.
const SPARSE_READINGS: usize = 3;
/// Readings are sought in at least this many buckets, which allows for a gap in them.
const RECENT_BUCKETS: i64 = 7;
/// A GPU's clock rises to its boost while it waits, and a sparse reading may catch either state. So
/// a peer's speed at work is this quantile of its readings in the window. A margin, for peers that
/// wait nine tenths of the time.
const AT_WORK_QUANTILE: f32 = 0.1;
/// The most peers from which a median is taken.
const SAMPLED_PEERS: usize = 127;
/// A GPU is under load if it has a kernel to run for at least half of the time.
const UNDER_LOAD: f32 = 0.5;
/// A host with this share of the congestion of those past the threshold is congested with them.
/// A margin, so that a busy switch does not pass for its worst few hosts.
const CONGESTED_TOO: f32 = 0.35;

/// Every symptom in the job, in order of member and then of kind.
pub fn find(snapshot: &Snapshot) -> Vec<Symptom> {
    let hosts: Vec<_> = snapshot.members().collect();
    let mut models: BTreeMap<&str, Vec<(usize, &GpuWindow)>> = BTreeMap::new();
    let mut ports: BTreeMap<&str, Vec<(usize, &PortWindow)>> = BTreeMap::new();
    for &(member, host) in &hosts {
        host.gpus.iter().for_each(|gpu| models.entry(&gpu.model).or_default().push((member, gpu)));
        host.ports
            .iter()
            .for_each(|port| ports.entry(&port.name).or_default().push((member, port)));
    }
    let training = LazyCell::new(|| TrainingPorts::of(snapshot));

    let mut symptoms = Vec::new();
    for &kind in KINDS {
        let scan = Scan { snapshot, kind };
        match kind.reader {
            Reader::Gpu(read) => {
                symptoms.extend(models.values().flat_map(|gpus| scan.gpus(gpus, read, None)))
            }
            Reader::GpuChecked(read, check) => {
                symptoms.extend(models.values().flat_map(|gpus| scan.gpus(gpus, read, Some(check))))
            }
            Reader::Port(read) => {
                let mut found: Vec<_> =
                    ports.values().flat_map(|same| scan.ports(same, read)).collect();
                found.retain(|found| {
                    found.port.as_ref().is_some_and(|name| training.contains(name))
                });
                // A host's worst port speaks for it.
                found.sort_by(|a, b| {
                    a.member.cmp(&b.member).then(b.severity().total_cmp(&a.severity()))
                });
                found.dedup_by_key(|symptom| symptom.member);
                symptoms.append(&mut found);
            }
            Reader::Host(read) => {
                let found = scan.among(&hosts, |(_, host), bucket| read(host, bucket));
                symptoms.extend(found.into_iter().map(|(_, symptom)| symptom));
            }
        }
    }
    symptoms.sort_by_key(|symptom| symptom.member);
    symptoms
}

/// A search for one kind of symptom.
struct Scan<'a> {
    snapshot: &'a Snapshot<'a>,
    kind: &'static Kind,
}

impl Scan<'_> {
    fn readings(&self) -> usize {
        if self.snapshot.is_sparse() { SPARSE_READINGS } else { READINGS }
    }

    /// A device's latest readings, the latest first.
    fn latest(&self, read: impl Fn(i64) -> Option<f32>) -> impl Iterator<Item = f32> {
        let buckets = (self.readings() as i64 + 1) * self.snapshot.buckets_apart + 1;
        self.snapshot.last(buckets.max(RECENT_BUCKETS)).rev().filter_map(read).take(self.readings())
    }

    /// The symptoms among `peers`, which are devices with the members that they belong to.
    fn among<D: Copy>(
        &self,
        peers: &[(usize, D)],
        read: impl Fn((usize, D), i64) -> Option<f32>,
    ) -> Vec<(D, Symptom)> {
        let (kind, threshold) = (self.kind, self.kind.threshold);
        let read = &read;
        let latest = |peer: (usize, D)| self.latest(move |bucket| read(peer, bucket));
        let sample = stats::spread_over(peers, SAMPLED_PEERS);
        let level = |&peer: &(usize, D)| match threshold {
            Threshold::Below(_) if self.snapshot.is_sparse() => {
                let readings =
                    self.snapshot.buckets.clone().filter_map(|bucket| read(peer, bucket));
                stats::quantile(readings, AT_WORK_QUANTILE)
            }
            _ => mean(latest(peer)),
        };
        let levels: Vec<f32> = sample.map(level).filter_map(stats::known).collect();
        // Of two middle values, the healthier is taken.
        let usual = match threshold {
            _ if levels.is_empty() => return Vec::new(),
            Threshold::Flag if peers.len() == 1 => 0.0,
            Threshold::Below(_) => stats::upper_median(levels.iter().copied()),
            _ => median(levels.iter().copied()),
        };
        let spread = MAD_TO_SD * median(levels.iter().map(|level| (level - usual).abs()));

        let is_bad = |value: f32| threshold.is_passed(value, usual, spread);
        let shows = |peer: &&(usize, D)| {
            latest(**peer).take_while(|&value| is_bad(value)).count() == self.readings()
        };
        let severity = |reading: Option<f32>| match reading {
            Some(value) if is_bad(value) => threshold.severity(value, usual),
            Some(_) => 0.0,
            None => f32::NAN,
        };
        let symptom = |peer: (usize, D), is_mild: bool| {
            let readings = self.snapshot.buckets.clone().map(|bucket| read(peer, bucket));
            let apart = self.snapshot.buckets_apart as usize;
            let history = History::new(readings.map(severity).collect(), apart);
            let value = mean(latest(peer));
            (
                peer.1,
                Symptom {
                    kind,
                    member: peer.0,
                    gpu: None,
                    port: None,
                    value,
                    usual,
                    is_mild,
                    history,
                },
            )
        };
        let is_mild = match kind.effect {
            Effect::BackPressure => true,
            // Exporters do not say which hosts share a switch, so a busy one cannot be ruled out.
            Effect::Congestion => self.snapshot.is_sparse(),
            _ => false,
        };
        let mut found: Vec<_> =
            peers.iter().filter(shows).map(|&peer| symptom(peer, is_mild)).collect();
        if matches!(kind.effect, Effect::Congestion) && !found.is_empty() {
            let least =
                usual + CONGESTED_TOO * median(found.iter().map(|(_, found)| found.severity()));
            let fainter = peers.iter().filter(|peer| !shows(peer) && mean(latest(**peer)) >= least);
            found.extend(fainter.map(|&peer| symptom(peer, true)));
        }
        found
    }

    fn ports(
        &self,
        same: &[(usize, &PortWindow)],
        read: fn(&MemberWindow, &PortWindow, i64) -> Option<f32>,
    ) -> Vec<Symptom> {
        let members = &self.snapshot.job.members;
        let found = self.among(same, |(member, port), bucket| read(&members[member], port, bucket));
        found
            .into_iter()
            .map(|(port, found)| Symptom { port: Some(port.name.clone()), ..found })
            .collect()
    }

    fn gpus(
        &self,
        gpus: &[(usize, &GpuWindow)],
        read: fn(&GpuWindow, i64) -> Option<f32>,
        check: Option<fn(&Beside) -> Strength>,
    ) -> Vec<Symptom> {
        let found = self
            .among(gpus, |(_, gpu), bucket| read(gpu, bucket).filter(|_| !is_idle(gpu, bucket)));
        let level = |gpu: &GpuWindow, column| {
            mean(self.latest(|bucket| {
                gpu.series.reading(bucket, column).filter(|_| !is_idle(gpu, bucket))
            }))
        };
        let usual = LazyCell::new(|| {
            let peers = |column| {
                stats::spread_over(gpus, SAMPLED_PEERS).map(move |gpu| level(gpu.1, column))
            };
            // The higher of two middle values is the healthier.
            [gpu::CLOCK, gpu::POWER, gpu::TENSOR_ACTIVE]
                .map(|column| stats::upper_median(peers(column)))
        });
        let checked = |(gpu, symptom): (&GpuWindow, Symptom)| {
            let beside = |column, usual: f32| {
                stats::known(level(gpu, column) / usual).filter(|_| gpus.len() > 1)
            };
            let strength = check.map_or(Strength::Full, |check| {
                let [clock, power, tensor] = *usual;
                let (clock, tensor) =
                    (beside(gpu::CLOCK, clock), beside(gpu::TENSOR_ACTIVE, tensor));
                let work = clock.zip(tensor).map(|(clock, tensor)| clock * tensor);
                check(&Beside { clock, power: beside(gpu::POWER, power), work })
            });
            let is_mild = strength == Strength::Mild;
            (strength != Strength::Absent).then_some(Symptom {
                gpu: Some(gpu.index),
                is_mild,
                ..symptom
            })
        };
        found.into_iter().filter_map(checked).collect()
    }
}

fn is_idle(gpu: &GpuWindow, bucket: i64) -> bool {
    gpu.series.get(bucket, gpu::UTILIZATION) < UNDER_LOAD
}
