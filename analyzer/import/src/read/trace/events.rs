//! Streams a PyTorch profiler trace, and keeps the few events that say where a rank's time goes.

use super::kernels;
use crate::error::Fault;
use crate::files::Rationed;
use foldhash::HashMap;
use laggard_telemetry::sample::{Op, group_id};
use laggard_telemetry::wire::MAX_NAME_BYTES;
use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use std::cell::Cell;
use std::collections::BTreeSet;
use std::fmt;
use std::io::{BufReader, Read};

/// The most that one event, or one other value of the trace, may take.
const MAX_VALUE_BYTES: u64 = 32 << 20;
const MAX_COMMUNICATION_EVENTS: usize = 4_000_000;
/// Other kernels, their launches and waits for a batch, which take a sixth of the memory each.
const MAX_OTHER_EVENTS: usize = 40_000_000;
/// Further groups are known by their ids alone.
const MAX_GROUP_NAMES: usize = 4096;
const MAX_KERNEL_NAMES: usize = 1024;

/// A start and an end.
pub type Interval = (f64, f64);

/// What one trace says. Times are microseconds from `base_ns`.
#[derive(Default)]
pub struct Events {
    pub rank: Option<u32>,
    pub world_size: Option<u32>,
    pub host: Option<String>,
    /// Of the process that marked the steps.
    pub pid: Option<u64>,
    pub base_ns: f64,
    /// Kernels that communicate, or gloo's calls.
    pub spans: Vec<Span>,
    /// When PyTorch enqueued a call, and with what, by the event's external id.
    pub enqueued: HashMap<u64, (f64, Arguments)>,
    /// Each kernel launch's correlation id and time.
    pub launches: Vec<(u64, f64)>,
    /// When the program handed a call to its backend.
    pub dispatches: Vec<f64>,
    /// When the GPU computed or copied, and when the program waited for a batch.
    pub gpu_work: Vec<Interval>,
    pub loading: Vec<Interval>,
    /// Each step's number and time, on the CPU.
    pub steps: Vec<(u64, Interval)>,
    /// The time in each kernel that is of no known library.
    pub unfamiliar_us: HashMap<String, f64>,
    /// Which of the calls that share NCCL's `SendRecv` kernel the program made.
    pub has_all_to_all: bool,
    pub has_exchanges: bool,
    pub group_names: HashMap<u64, String>,
    /// Those with communication kernels of their own, besides NCCL and RCCL.
    pub libraries: BTreeSet<&'static str>,
}

pub struct Span {
    pub start_us: f64,
    pub duration_us: f64,
    pub external_id: Option<u64>,
    pub correlation: Option<u64>,
    /// As far as the event's name tells.
    pub op: Op,
    /// The CUDA stream of a kernel.
    pub lane: Option<u64>,
    pub arguments: Arguments,
}

#[derive(Clone, Copy, Default)]
pub struct Arguments {
    pub op: Option<Op>,
    pub group: Option<u64>,
    pub group_size: Option<u32>,
    pub group_rank: Option<u32>,
    pub peer: Option<u32>,
    pub seq: Option<u64>,
    pub bytes: Option<u64>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Event {
    cat: Text,
    name: Text,
    ts: Value,
    dur: Value,
    pid: Value,
    args: Option<Args>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Args {
    #[serde(rename = "External id")]
    external_id: Value,
    correlation: Value,
    stream: Value,
    #[serde(rename = "Collective name")]
    collective: Value,
    #[serde(rename = "Process Group Name")]
    group: Value,
    #[serde(rename = "Process Group Description")]
    description: Value,
    #[serde(rename = "Group size")]
    group_size: Value,
    #[serde(rename = "Rank")]
    rank: Value,
    #[serde(rename = "Src Rank")]
    source: Value,
    #[serde(rename = "Dst Rank")]
    destination: Value,
    #[serde(rename = "Seq")]
    seq: Value,
    #[serde(rename = "In msg nelems")]
    elements: Value,
    dtype: Value,
}

/// Names of Python functions in real traces are not always UTF-8.
#[derive(Default)]
struct Text(String);

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
        struct Lossy;
        impl Visitor<'_> for Lossy {
            type Value = Text;
            fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
                out.write_str("a string")
            }
            fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Text, E> {
                Ok(Text(String::from_utf8_lossy(bytes).into_owned()))
            }
        }
        json.deserialize_bytes(Lossy)
    }
}

fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.parse().ok()).filter(|number| number.is_finite())
}

fn count<T: TryFrom<u64>>(value: &Value) -> Option<T> {
    let whole = || number(value).filter(|number| *number >= 0.0 && number.fract() == 0.0);
    value.as_u64().or_else(|| Some(whole()? as u64))?.try_into().ok()
}

/// For a type as PyTorch spells it.
pub fn element_bytes(dtype: &str) -> u64 {
    match dtype {
        "Double" | "Long" => 8,
        "Float" | "Int" => 4,
        "Half" | "BFloat16" | "Short" => 2,
        _ => 1,
    }
}

/// A process group's name, which is mostly a number, with its description if it has one.
pub fn group_label(name: &str, description: &str) -> String {
    let mut label = match description {
        "" | "undefined" => name.into(),
        _ => format!("{name} ({description})"),
    };
    label.truncate(label.floor_char_boundary(MAX_NAME_BYTES));
    label
}

impl Args {
    /// Also notes the group's name.
    fn arguments(&self, names: &mut HashMap<u64, String>) -> Arguments {
        let op = self.collective.as_str().map(Op::parse);
        let peer = if op == Some(Op::Send) { &self.destination } else { &self.source };
        let group = self.group.as_str().map(String::from);
        let group = group.or(self.group.as_u64().map(|name| name.to_string()));
        if let Some(name) = group.as_ref().filter(|_| names.len() < MAX_GROUP_NAMES) {
            let label = || group_label(name, self.description.as_str().unwrap_or_default());
            names.entry(group_id(name)).or_insert_with(label);
        }
        let element_bytes = element_bytes(self.dtype.as_str().unwrap_or_default());
        Arguments {
            op: op.filter(|&op| op != Op::Other),
            group: group.map(|name| group_id(&name)),
            group_size: count(&self.group_size),
            group_rank: count(&self.rank),
            peer: count(peer).filter(|_| op.is_some_and(Op::is_point_to_point)),
            seq: count(&self.seq),
            bytes: count::<u64>(&self.elements).map(|n| n.saturating_mul(element_bytes)),
        }
    }
}

impl Events {
    pub fn read(reader: impl Read) -> Result<Events, Fault> {
        let mut trace = Events::default();
        let budget = Cell::new(MAX_VALUE_BYTES);
        let refusal = "one value is over 32 MiB long";
        let reader = BufReader::new(Rationed { reader, budget: &budget, refusal });
        let mut json = serde_json::Deserializer::from_reader(reader);
        json.deserialize_map(Reading { trace: &mut trace, budget: &budget }).map_err(|error| {
            let text = error.to_string();
            let cause = text.rsplit_once(" at line ").map_or(&*text, |(cause, _)| cause);
            let cause = if error.is_eof() {
                "the trace is cut short; copy it again, or leave it out".into()
            } else {
                format!("bad trace at column {}: {:.200}", error.column(), cause)
            };
            Fault::at(error.line().max(1) as u64, cause)
        })?;
        Ok(trace)
    }

    fn take(&mut self, event: Event) {
        let (name, kind) = (&*event.name.0, &*event.cat.0);
        let duration_us = number(&event.dur).filter(|&us| us >= 0.0);
        let (Some(start_us), Some(duration_us)) = (number(&event.ts), duration_us) else { return };
        let args = event.args.unwrap_or_default();
        let external_id = count(&args.external_id);
        let (correlation, interval) =
            (count(&args.correlation), (start_us, start_us + duration_us));
        let is = |kinds: &[&str]| kinds.iter().any(|known| kind.eq_ignore_ascii_case(known));
        let mut keep = |op, lane| {
            let arguments = args.arguments(&mut self.group_names);
            let span =
                Span { start_us, duration_us, external_id, correlation, op, lane, arguments };
            self.spans.push(span);
        };
        if is(&["kernel"]) {
            match kernels::communication(name) {
                Some(kernel) => {
                    keep(kernel.op, count(&args.stream).or(Some(0)));
                    self.libraries.extend(kernel.library);
                }
                None => {
                    self.gpu_work.push(interval);
                    let has_room = self.unfamiliar_us.len() < MAX_KERNEL_NAMES;
                    if has_room && !kernels::is_known_to_compute(name) {
                        let name = &name[..name.floor_char_boundary(MAX_NAME_BYTES)];
                        *self.unfamiliar_us.entry(name.into()).or_default() += duration_us;
                    }
                }
            }
        } else if is(&["gpu_memcpy", "gpu_memset", "memcpy", "memset"]) {
            self.gpu_work.push(interval);
        } else if is(&["cuda_runtime", "cuda_driver", "runtime"]) {
            self.launches.extend(correlation.map(|id| (id, start_us)));
        } else if kind == "gpu_user_annotation" {
            // A copy, on the GPU's row, of an event that is also on the CPU's.
        } else if let Some(op) = name.strip_prefix("gloo:") {
            keep(Op::parse(op), None);
        } else if let Some(Ok(step)) = name.strip_prefix("ProfilerStep#").map(str::parse) {
            self.steps.push((step, interval));
            self.pid = count(&event.pid);
        } else if let Some(op) = name.strip_prefix("nccl:") {
            self.has_all_to_all |= Op::parse(op) == Op::AllToAll;
            self.has_exchanges |= Op::parse(op).is_point_to_point() || op == "coalesced";
        } else if name.starts_with("c10d::") {
            self.dispatches.push(start_us);
        } else if name.starts_with("enumerate(DataLoader)#") {
            self.loading.push(interval);
        } else if let Some(id) = external_id.filter(|_| name == "record_param_comms") {
            self.enqueued.insert(id, (start_us, args.arguments(&mut self.group_names)));
        }
    }

    fn check_size(&self) -> Result<(), String> {
        let communication =
            self.spans.len() + self.enqueued.len() + self.dispatches.len() + self.steps.len();
        if communication > MAX_COMMUNICATION_EVENTS {
            return Err(format!("over {MAX_COMMUNICATION_EVENTS} communication events"));
        }
        if self.launches.len() + self.gpu_work.len() + self.loading.len() > MAX_OTHER_EVENTS {
            return Err(format!("over {MAX_OTHER_EVENTS} kernels and launches"));
        }
        Ok(())
    }
}

/// Visits the trace's object, and then its list of events.
struct Reading<'a> {
    trace: &'a mut Events,
    budget: &'a Cell<u64>,
}

impl<'de> Visitor<'de> for Reading<'_> {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a list of events")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        #[derive(Deserialize)]
        struct Distributed {
            #[serde(default)]
            rank: Value,
            #[serde(default)]
            world_size: Value,
        }
        let Reading { trace, budget } = self;
        while let Some(key) = map.next_key::<String>()? {
            budget.set(MAX_VALUE_BYTES);
            match &*key {
                "traceEvents" => map.next_value_seed(Reading { trace, budget })?,
                "baseTimeNanoseconds" => trace.base_ns = number(&map.next_value()?).unwrap_or(0.0),
                "host_name" => trace.host = map.next_value()?,
                "distributedInfo" => {
                    let about: Option<Distributed> = map.next_value()?;
                    trace.rank = about.as_ref().and_then(|about| count(&about.rank));
                    trace.world_size = about.and_then(|about| count(&about.world_size));
                }
                _ => drop(map.next_value::<IgnoredAny>()?),
            }
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut events: A) -> Result<(), A::Error> {
        while let Some(event) = events.next_element()? {
            self.budget.set(MAX_VALUE_BYTES);
            self.trace.take(event);
            self.trace.check_size().map_err(Error::custom)?;
        }
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for Reading<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_seq(self)
    }
}
