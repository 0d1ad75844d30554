//! One rank's Flight Recorder dump, pickled or as JSON.

use super::pickle::{self, CUT_SHORT, is_pickle};
use crate::read::trace::{element_bytes, group_label};
use foldhash::{HashMap, HashSet};
use laggard_telemetry::sample::Op;
use serde::Deserialize;
use std::sync::Arc;

/// The most ranks in a group: four times the largest jobs.
pub const MAX_RANKS: u32 = 1 << 19;
/// An entry has about 40.
const MAX_JSON_VALUES: usize = 8_000_000;
const MAX_SOURCE_BYTES: usize = 200;

#[derive(Default, Deserialize)]
#[serde(default)]
struct RawDump {
    pg_config: HashMap<String, RawGroup>,
    pg_status: HashMap<String, RawStatus>,
    entries: Vec<RawEntry>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct RawGroup {
    desc: String,
    ranks: Written<Vec<u32>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct RawStatus {
    last_enqueued_collective: Written<i64>,
    last_completed_collective: Written<i64>,
}

/// A value, or a string that spells it.
#[derive(Deserialize)]
#[serde(untagged)]
enum Written<T> {
    Itself(T),
    Text(String),
}

impl<T: Default> Default for Written<T> {
    fn default() -> Self {
        Written::Itself(T::default())
    }
}

impl<T: Clone + Default + for<'de> Deserialize<'de>> Written<T> {
    fn get(&self) -> T {
        match self {
            Written::Itself(value) => value.clone(),
            Written::Text(text) => serde_json::from_str(text).unwrap_or_default(),
        }
    }
}

#[derive(Deserialize)]
struct RawEntry {
    profiling_name: String,
    /// Its name and description. The earliest dumps have only `pg_id`, which differs between ranks.
    process_group: Option<(String, String)>,
    pg_id: Option<u64>,
    #[serde(alias = "seq_id")]
    collective_seq_id: u64,
    p2p_seq_id: Option<u64>,
    is_p2p: Option<bool>,
    state: Option<String>,
    retired: Option<bool>,
    time_created_ns: Option<i64>,
    time_discovered_completed_ns: Option<i64>,
    duration_ms: Option<f64>,
    input_sizes: Option<Vec<Vec<u64>>>,
    output_sizes: Option<Vec<Vec<u64>>>,
    input_dtypes: Option<Vec<String>>,
    frames: Option<Source>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Frame {
    filename: String,
    line: i64,
}

/// The line of the user's code that made a call, and the outermost line that led there.
#[derive(Deserialize)]
#[serde(from = "Vec<Frame>")]
struct Source(Option<String>);

impl From<Vec<Frame>> for Source {
    fn from(frames: Vec<Frame>) -> Source {
        let is_in = |frame: &Frame, folder: &str| frame.filename.split('/').any(|it| it == folder);
        let in_python =
            frames.iter().filter(|it| it.filename.ends_with(".py") && !is_in(it, "torch"));
        let is_installed = |frame: &Frame| {
            frame.filename.contains("lib/python") || frame.filename.contains("-packages/")
        };
        let mut own = in_python.clone().filter(|frame| !is_installed(frame));
        let spell = |Frame { filename, line }: &Frame| {
            let from = filename.ceil_char_boundary(filename.len().saturating_sub(MAX_SOURCE_BYTES));
            format!("{}:{line}", &filename[from..])
        };
        Source(match (own.next(), own.next_back()) {
            (Some(inner), Some(outer)) => Some(format!("{}, from {}", spell(inner), spell(outer))),
            (inner, _) => inner.or(in_python.clone().next()).map(spell),
        })
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Collective,
    /// A send or a receive, with its other end as a rank of the group.
    Exchange(Option<u32>),
    /// The kernel that runs the sends and receives that are listed just before it.
    Batch,
}

#[derive(Clone, Copy, PartialEq)]
pub enum State {
    Enqueued,
    /// Known only with `TORCH_NCCL_ENABLE_TIMING`.
    Started,
    TimedOut,
    /// It is over, well or badly. gloo records no more than that, even after a time-out.
    Returned,
    Completed,
}

impl State {
    pub fn is_open(self) -> bool {
        matches!(self, State::Enqueued | State::Started | State::TimedOut)
    }
}

pub struct Entry {
    pub group: Arc<str>,
    /// Collectives and exchanges are counted apart.
    pub seq: u64,
    pub op: Op,
    pub kind: Kind,
    pub state: State,
    /// The count that must be equal on all members, for an op that has one.
    pub elements: Option<u64>,
    pub dtype: Option<Arc<str>>,
    pub bytes: Option<u64>,
    pub created_s: f64,
    /// When it was seen to have finished, and its time on the GPU.
    pub timing: Option<(f64, f64)>,
    pub source: Option<Arc<str>>,
}

pub struct Group {
    pub label: String,
    /// Empty where the dump does not say, as gloo's do not.
    pub members: Vec<u32>,
}

pub struct Contents {
    pub groups: HashMap<Arc<str>, Group>,
    /// The size of the default group, if it is given.
    pub world_size: Option<u32>,
    /// Oldest first.
    pub entries: Vec<Entry>,
}

pub fn decode(bytes: &[u8]) -> Result<Contents, String> {
    let bad = |error: &dyn std::fmt::Display| format!("bad dump: {:.200}", error.to_string());
    let raw: RawDump = if is_pickle(bytes) {
        pickle::check(bytes)?;
        pickled::from_slice(bytes, Default::default()).map_err(|error| bad(&error))?
    } else {
        if memchr::memchr3_iter(b',', b'[', b'{', bytes).nth(MAX_JSON_VALUES).is_some() {
            return Err("the dump has over 8 million values".into());
        }
        serde_json::from_slice(bytes)
            .map_err(|error| if error.is_eof() { CUT_SHORT.into() } else { bad(&error) })?
    };
    if raw.entries.iter().any(|entry| entry.process_group.is_none() && entry.pg_id > Some(0)) {
        let why = "the dump names no groups, so its calls cannot be matched; use a later PyTorch";
        return Err(why.into());
    }
    let (mut groups, mut world_size) = (HashMap::default(), None);
    for (name, group) in &raw.pg_config {
        let members = group.ranks.get();
        if members.len() > MAX_RANKS as usize || members.iter().any(|&rank| rank >= MAX_RANKS) {
            return Err(format!("a group has over {MAX_RANKS} ranks"));
        }
        // gloo lists one of its groups, under no name.
        world_size = world_size.max(members.iter().max().map(|last| last + 1));
        if !name.is_empty() {
            groups
                .insert((**name).into(), Group { label: group_label(name, &group.desc), members });
        }
    }
    let mut texts = Texts::default();
    let mut entries: Vec<_> = raw.entries.iter().map(|raw| raw.entry(&mut texts)).collect();
    for (entry, raw) in entries.iter().zip(&raw.entries) {
        let description = raw.process_group.as_ref().map_or("", |group| &group.1);
        let unlisted = || Group { label: group_label(&entry.group, description), members: vec![] };
        groups.entry(entry.group.clone()).or_insert_with(unlisted);
    }
    settle(&mut entries, &raw);
    Ok(Contents { groups, world_size, entries })
}

/// One copy of each text.
#[derive(Default)]
struct Texts(HashSet<Arc<str>>);

impl Texts {
    fn share(&mut self, text: &str) -> Arc<str> {
        let text = &text[..text.floor_char_boundary(3 * MAX_SOURCE_BYTES)];
        let shared = self.0.get(text).cloned().unwrap_or_else(|| text.into());
        self.0.insert(shared.clone());
        shared
    }
}

fn total(sizes: &Option<Vec<Vec<u64>>>) -> Option<u64> {
    let of_tensor = |shape: &Vec<u64>| shape.iter().fold(1, |n: u64, &size| n.saturating_mul(size));
    sizes.as_ref()?.iter().map(of_tensor).reduce(u64::saturating_add)
}

impl RawEntry {
    fn entry(&self, texts: &mut Texts) -> Entry {
        // As in `nccl:all_reduce`, `nccl:send 0->1` and `nccl:recv 1<-0`.
        let name = self.profiling_name.split_once(':').map_or(&*self.profiling_name, |it| it.1);
        let op = if name.contains("barrier") { Op::Barrier } else { Op::parse(name) };
        let kind = if op.is_point_to_point() {
            let other_end = name.split_once("->").or(name.split_once("<-"));
            Kind::Exchange(other_end.and_then(|(_, peer)| peer.trim().parse().ok()))
        } else if name == "coalesced" && self.is_p2p != Some(false) {
            Kind::Batch
        } else {
            Kind::Collective
        };
        let seconds = |ns: Option<i64>| ns.filter(|&ns| ns > 0).map(|ns| ns as f64 / 1e9);
        let created_s = seconds(self.time_created_ns).unwrap_or(0.0);
        let duration_s =
            self.duration_ms.filter(|ms| ms.is_normal() && *ms > 0.0).map(|ms| ms / 1e3);
        let completed_s = seconds(self.time_discovered_completed_ns);
        let dtype = self.input_dtypes.as_ref().and_then(|dtypes| dtypes.first());
        Entry {
            group: texts.share(self.process_group.as_ref().map_or(super::WORLD, |group| &group.0)),
            seq: match kind {
                Kind::Collective => self.collective_seq_id,
                _ => self.p2p_seq_id.unwrap_or(self.collective_seq_id),
            },
            op,
            kind,
            state: match self.state.as_deref() {
                Some("completed") => State::Completed,
                _ if self.retired == Some(true) => State::Returned,
                Some("started") => State::Started,
                _ => State::Enqueued,
            },
            elements: match op {
                Op::AllReduce | Op::Broadcast | Op::Reduce | Op::ReduceScatter => {
                    total(&self.input_sizes)
                }
                Op::Send | Op::Recv => total(&self.input_sizes).or(total(&self.output_sizes)),
                Op::AllGather => total(&self.output_sizes),
                _ => None,
            },
            dtype: dtype.map(|dtype| texts.share(dtype)),
            bytes: total(&self.input_sizes)
                .map(|count| count.saturating_mul(element_bytes(dtype.map_or("", |it| it)))),
            created_s,
            timing: duration_s.map(|it| (completed_s.unwrap_or(created_s + it), it)),
            source: self.frames.as_ref().and_then(|it| Some(texts.share(it.0.as_ref()?))),
        }
    }
}

/// Corrects the states that the recorder leaves behind, from what came after each entry.
fn settle(entries: &mut [Entry], raw: &RawDump) {
    /// What the later entries of a group show.
    struct Later {
        has_completed: bool,
        batch: Option<(u64, State)>,
        /// Whether the group's status counts collectives, and how many it has seen finish.
        finished: Option<(bool, i64)>,
    }
    let tells_completion = entries.iter().any(|entry| entry.state == State::Completed);
    let mut groups: HashMap<Arc<str>, Later> = HashMap::default();
    for (entry, raw_entry) in entries.iter_mut().zip(&raw.entries).rev() {
        let (is_collective, seq) = (entry.kind == Kind::Collective, entry.seq as i64);
        let later = groups.entry(entry.group.clone()).or_insert_with(|| {
            let status = raw_entry.pg_id.and_then(|id| raw.pg_status.get(&id.to_string()));
            let status = status.filter(|status| status.last_enqueued_collective.get() == seq);
            let finished = status.map(|it| (is_collective, it.last_completed_collective.get()));
            Later { has_completed: false, batch: None, finished }
        });
        let by_status = later.finished.is_some_and(|it| it.0 == is_collective && seq <= it.1);
        entry.state = match (entry.state, later.batch) {
            // The parts of a batch have no events of their own, and stay as they were made.
            (_, Some((batch, state))) if !is_collective && batch == entry.seq => state,
            (State::Completed, _) => State::Completed,
            _ if is_collective && later.has_completed => State::Completed,
            (State::Returned, _) if tells_completion && !later.has_completed => State::TimedOut,
            _ if by_status => State::Returned,
            (state, _) => state,
        };
        later.has_completed |= is_collective && entry.state == State::Completed;
        if entry.kind == Kind::Batch {
            later.batch = Some((entry.seq, entry.state));
        }
    }
}
