//! Tells apart machines whose agents give one host name, as VMs from one image can.
//!
//! A VM that is replaced also brings new hardware to an old name. The difference is that the old
//! hardware is never heard again. Once it is, every machine of that name gets a name of its own.
//! None keeps the plain one, so that no scheduler is asked to act on the wrong machine.

use crate::Config;
use foldhash::HashMap;
use laggard_telemetry::report::Batch;
use laggard_telemetry::sample::group_id as hash;
use laggard_telemetry::wire::{MAX_GPUS, MAX_NAME_BYTES};

/// Stands between the shared name and the hexadecimal digits of the machine's tag.
const MARK: char = '~';
const TAG_DIGITS: usize = 8;
/// Each host may have been replaced once within a window.
const MACHINES_PER_HOST: usize = 2;

/// The name that a host's agent gave, if Laggard has had to give it another.
pub fn shared_name(host: &str) -> Option<&str> {
    let (name, tag) = host.rsplit_once(MARK)?;
    (tag.len() == TAG_DIGITS && tag.bytes().all(|digit| digit.is_ascii_hexdigit())).then_some(name)
}

/// Its parts are hashes.
struct Machine {
    instance: Option<u64>,
    gpus: Vec<u64>,
    tag: u32,
    heard_s: f64,
}

impl Machine {
    /// `None` if the batch says nothing of its hardware.
    fn of(batch: &Batch, heard_s: f64) -> Option<Machine> {
        let known = |id: &String| (!id.is_empty()).then(|| hash(id));
        let instance = known(&batch.host.instance_id);
        let listed = batch.reports.iter().rev().find(|report| !report.gpus.is_empty());
        let gpus = listed.into_iter().flat_map(|report| &report.gpus);
        let gpus: Vec<u64> = gpus.filter_map(|gpu| known(&gpu.uuid)).collect();
        let tag = gpus.first().copied().or(instance)? as u32;
        Some(Machine { instance, gpus, tag, heard_s })
    }

    fn may_be(&self, other: &Machine) -> bool {
        match self.instance.zip(other.instance) {
            Some((own, theirs)) => own == theirs,
            None if self.gpus.is_empty() || other.gpus.is_empty() => true,
            None => self.gpus.iter().any(|gpu| other.gpus.contains(gpu)),
        }
    }

    fn learn(&mut self, mut later: Machine) {
        (self.instance, self.heard_s) = (later.instance.or(self.instance), later.heard_s);
        later.gpus.retain(|gpu| !self.gpus.contains(gpu));
        self.gpus.extend(later.gpus.into_iter().take(MAX_GPUS.saturating_sub(self.gpus.len())));
    }

    fn name(&self, shared: &str) -> String {
        let room = shared.floor_char_boundary(MAX_NAME_BYTES - MARK.len_utf8() - TAG_DIGITS);
        format!("{}{MARK}{:0TAG_DIGITS$x}", &shared[..room], self.tag)
    }
}

#[derive(Default)]
struct Bearers {
    /// The one that was heard last comes last.
    machines: Vec<Machine>,
    are_several: bool,
}

/// What to call the sender of a batch.
pub enum Naming {
    AsGiven,
    /// `is_news` the first time, when what is kept under the given name is of several machines.
    Apart {
        name: String,
        is_news: bool,
    },
    /// The name is shared, and the batch does not show whose it is.
    Unknown,
}

/// The machines heard within the window, by cluster and then by the name that they gave.
#[derive(Default)]
pub struct Namesakes {
    clusters: HashMap<String, HashMap<String, Bearers>>,
    machines: usize,
}

impl Namesakes {
    pub fn name(&mut self, cluster: &str, batch: &Batch, now_s: f64, config: &Config) -> Naming {
        let given = &batch.host.name;
        let has_room = self.machines < MACHINES_PER_HOST * config.max_hosts;
        let known = self.clusters.get_mut(cluster).and_then(|names| names.get_mut(given));
        let (bearers, sender) = match (known, Machine::of(batch, now_s)) {
            (Some(bearers), Some(sender)) => (bearers, sender),
            (Some(bearers), None) if bearers.are_several => return Naming::Unknown,
            (None, Some(sender)) if has_room => {
                let names = self.clusters.entry(cluster.into()).or_default();
                (names.entry(given.clone()).or_default(), sender)
            }
            _ => return Naming::AsGiven,
        };
        let were_several = bearers.are_several;
        let machine = match bearers.machines.iter().rposition(|known| known.may_be(&sender)) {
            Some(place) => {
                let mut machine = bearers.machines.remove(place);
                let mut since = bearers.machines[place..].iter();
                bearers.are_several |= since.any(|it| now_s - it.heard_s <= config.stale_after_s);
                machine.learn(sender);
                machine
            }
            None if has_room => {
                self.machines += 1;
                sender
            }
            None if were_several => return Naming::Unknown,
            None => return Naming::AsGiven,
        };
        let naming = match bearers.are_several {
            true => Naming::Apart { name: machine.name(given), is_news: !were_several },
            false => Naming::AsGiven,
        };
        bearers.machines.push(machine);
        naming
    }

    /// Forgets silent machines. Gives the clusters and names that are no longer anyone's.
    pub fn expire(&mut self, now_s: f64, config: &Config) -> Vec<(String, String)> {
        let mut retired = Vec::new();
        for (cluster, names) in &mut self.clusters {
            names.retain(|given, Bearers { machines, are_several }| {
                let is_heard = |machine: &Machine| now_s - machine.heard_s < config.window_s;
                let remain_several = machines.iter().filter(|it| is_heard(it)).count() > 1;
                if *are_several {
                    let leaving = machines.iter().filter(|it| !remain_several || !is_heard(it));
                    retired.extend(leaving.map(|it| (cluster.clone(), it.name(given))));
                }
                *are_several &= remain_several;
                machines.retain(is_heard);
                !machines.is_empty()
            });
        }
        self.clusters.retain(|_, names| !names.is_empty());
        let all = self.clusters.values().flat_map(HashMap::values);
        self.machines = all.map(|bearers| bearers.machines.len()).sum();
        retired
    }
}
