//! Flight Recorder dumps: whose each is, and which are missing.

mod durations;
mod format;
mod hang;
mod mismatch;
mod pickle;
mod words;

pub use pickle::is_pickle;

use super::trace::rank_in;
use crate::error::{Error, Fault, Warnings, some_of};
use crate::recording::Builder;
use crate::supplement::Supplement;
use crate::waits::median;
use foldhash::HashMap;
use format::{Contents, Entry, Group, MAX_RANKS};
use hang::Standstill;
use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

const MAX_FILE_BYTES: u64 = 256 << 20;
/// The default ring of 2,000 entries from 16,384 ranks, and a fifth more.
const MAX_ENTRIES: usize = 40_000_000;
/// Over all groups.
const MAX_MEMBERS: usize = 20_000_000;
/// A dump whose last call is this much older than most was left by an earlier job. A hang stops
/// all ranks within its time-out, which is 10 minutes by default and 30 with gloo.
const STALE_AFTER_S: f64 = 2.0 * 3600.0;
/// The same for a dump that does not fit the others: no job restarts in less.
const RESTART_S: f64 = 60.0;
/// PyTorch's name for the default process group, which has every rank.
const WORLD: &str = "0";

/// One file. `contents` is `None` where it is cut short.
pub struct Dump {
    rank: u32,
    contents: Option<Contents>,
}

impl Dump {
    pub fn read(reader: impl Read, path: &Path) -> Result<Dump, Fault> {
        let mut bytes = Vec::new();
        if reader.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_FILE_BYTES {
            return Err("the dump is over 256 MiB; lower TORCH_FR_BUFFER_SIZE".to_owned().into());
        }
        let contents = match format::decode(&bytes) {
            Err(cause) if cause == pickle::CUT_SHORT => None,
            contents => Some(contents?),
        };
        let rank = rank_of(path).filter(|&rank| rank < MAX_RANKS).ok_or_else(|| {
            "a dump does not say whose it is, so its name must end with its rank, as in trace_3"
                .to_owned()
        })?;
        Ok(Dump { rank, contents })
    }
}

/// The number that ends the name, or else the one after `rank` in it or in its folder's.
fn rank_of(path: &Path) -> Option<u32> {
    let name = path.file_name()?.to_string_lossy();
    let is_extension =
        |part: &&str| part.starts_with(char::is_alphabetic) && !part.ends_with(char::is_numeric);
    let stem = name.rsplit('.').find(|part| !is_extension(part)).unwrap_or_default();
    let last = stem.rsplit(|letter: char| !letter.is_ascii_digit()).next()?.parse().ok();
    let of_folder = || rank_in(&path.parent()?.file_name()?.to_string_lossy());
    last.filter(|&rank| rank < MAX_RANKS).or_else(|| rank_in(&name)).or_else(of_folder)
}

struct Rank {
    path: PathBuf,
    entries: Vec<Entry>,
}

impl Rank {
    fn last_call_s(&self) -> Option<f64> {
        self.entries.last().map(|entry| entry.created_s).filter(|&time_s| time_s > 0.0)
    }
}

#[derive(Default)]
pub struct Dumps {
    ranks: BTreeMap<u32, Rank>,
    groups: HashMap<Arc<str>, Group>,
    world_size: u32,
    cut_short: Vec<PathBuf>,
    entries: usize,
    members: usize,
}

impl Dumps {
    pub fn add(&mut self, Dump { rank, contents }: Dump, path: &Path) -> Result<(), String> {
        self.world_size = self.world_size.max(rank + 1);
        let Some(Contents { groups, world_size, entries }) = contents else {
            self.cut_short.push(path.into());
            return Ok(());
        };
        self.world_size = self.world_size.max(world_size.unwrap_or(0));
        for (name, group) in groups {
            let known = self.groups.get(&name).map_or(&[][..], |known| &known.members);
            if known.is_empty() {
                self.members += group.members.len() + 1;
                self.groups.insert(name, group);
            } else if !group.members.is_empty() && known != group.members {
                let how = format!("group {} has other members here", group.label);
                return Err(format!("the dumps are of two runs: {how}; give one run at a time"));
            }
        }
        self.entries += entries.len();
        if self.entries > MAX_ENTRIES || self.members > MAX_MEMBERS {
            let limits = format!("{MAX_ENTRIES} entries or {MAX_MEMBERS} members of groups");
            return Err(format!("the dumps hold over {limits}; give fewer"));
        }
        let new = Rank { path: path.into(), entries };
        match self.ranks.get(&rank) {
            Some(known) if known.last_call_s() != new.last_call_s() => {
                let other = known.path.display();
                return Err(format!("{other} is a dump of rank {rank} too; give one of each rank"));
            }
            // One dump in both forms. Only the pickle has the lines of code.
            Some(known) if known.entries.iter().any(|entry| entry.source.is_some()) => {}
            _ => _ = self.ranks.insert(rank, new),
        }
        Ok(())
    }

    /// A rank that writes no dump leaves that of an earlier job in its place.
    fn drop_stale(&mut self, after_s: f64, warnings: &mut Warnings) {
        let Some(usual_s) = median(self.ranks.values().filter_map(|it| Some(-it.last_call_s()?)))
        else {
            return;
        };
        let is_stale = |_: &u32, rank: &mut Rank| {
            rank.last_call_s().is_some_and(|last_s| -usual_s - last_s > after_s)
        };
        let stale = some_of(self.ranks.extract_if(.., is_stale).map(|(number, _)| number));
        if !stale.is_empty() {
            warnings.add(format!(
                "left out the dump of rank {stale}, which is older than the others, as if of an earlier run"
            ));
        }
    }

    /// The ranks that left no dump.
    fn undumped(&self) -> BTreeSet<u32> {
        (0..self.world_size).filter(|rank| !self.ranks.contains_key(rank)).collect()
    }

    /// Dumps name no host. Other files may, and so does a folder for each host.
    fn hosts(&self, builder: &Builder, supplement: &mut Supplement) -> Vec<String> {
        let folder = |rank: &Rank| Some(rank.path.parent()?.file_name()?.to_str()?.to_owned());
        let folders: BTreeSet<_> = self.ranks.values().map(folder).collect();
        let are_hosts = (2..self.ranks.len()).contains(&folders.len());
        let mut known = builder.hosts_of_ranks();
        let host = |number: u32| {
            known.remove(&number).unwrap_or_else(|| {
                let by_folder = self.ranks.get(&number).filter(|_| are_hosts).and_then(folder);
                let host = by_folder.unwrap_or_else(|| format!("rank-{number}"));
                supplement.guessed_hosts.insert(host.clone());
                host
            })
        };
        (0..=self.world_size).map(host).collect()
    }

    pub fn store(
        mut self,
        builder: &mut Builder,
        supplement: &mut Supplement,
        warnings: &mut Warnings,
    ) -> Result<(), String> {
        if let Some(path) = self.cut_short.first().filter(|_| self.ranks.is_empty()) {
            return Err(Error::new(path, pickle::CUT_SHORT.to_owned()).to_string());
        }
        if self.ranks.is_empty() {
            return Ok(());
        }
        for path in &self.cut_short {
            warnings.add(Error::new(path, format!("skipped: {}", pickle::CUT_SHORT)));
        }
        self.drop_stale(STALE_AFTER_S, warnings);
        let is_at_odds = match hang::find(&self) {
            Standstill::None => false,
            Standstill::Moving(_) => true,
            Standstill::Hang(hang) => 2 * hang.roots.len() > self.ranks.len(),
        };
        if is_at_odds {
            self.drop_stale(RESTART_S, warnings);
        }
        let (hosts, undumped) = (self.hosts(builder, supplement), self.undumped());
        if !undumped.is_empty() {
            warnings.add(format!("there is no dump of rank {}", some_of(&undumped)));
        }
        // Calls from another source would be counted twice.
        if !builder.has_calls() {
            supplement.profile = durations::store(&self, &hosts, builder)?;
        }
        let standstill = hang::find(&self);
        supplement.dumps = Some(words::describe(&self, standstill, &hosts, warnings));
        Ok(())
    }
}
