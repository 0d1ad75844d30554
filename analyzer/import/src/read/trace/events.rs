//! Streams a PyTorch profiler trace, and keeps the few events that concern communication.

use crate::error::Fault;
use laggard_telemetry::sample::Op;
use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use std::cell::Cell;
use std::fmt;
use std::io::{self, BufReader, Read};

/// The most that one event, or one other value of the trace, may take.
const MAX_VALUE_BYTES: usize = 32 << 20;
const MAX_KEPT_EVENTS: usize = 4_000_000;

/// What one trace says. Times are microseconds from `base_ns`.
#[derive(Default)]
pub struct Trace {
    pub rank: Option<u32>,
    pub host: Option<String>,
    pub base_ns: f64,
    /// NCCL's kernels, or gloo's calls.
    pub spans: Vec<Span>,
    /// The arguments that PyTorch recorded when it enqueued a call, by the event's external id.
    pub enqueued: foldhash::HashMap<u64, Arguments>,
    /// Each step's number, start and end.
    pub steps: Vec<(u64, f64, f64)>,
}

pub struct Span {
    pub start_us: f64,
    pub duration_us: f64,
    pub external_id: Option<u64>,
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
    args: Option<Args>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Args {
    #[serde(rename = "External id")]
    external_id: Value,
    stream: Value,
    #[serde(rename = "Collective name")]
    collective: Value,
    #[serde(rename = "Process Group Name")]
    group: Value,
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

fn element_bytes(dtype: &str) -> u64 {
    match dtype {
        "Double" | "Long" => 8,
        "Float" | "Int" => 4,
        "Half" | "BFloat16" | "Short" => 2,
        _ => 1,
    }
}

impl Args {
    fn arguments(&self) -> Arguments {
        let op = self.collective.as_str().map(Op::parse);
        let peer = if op == Some(Op::Send) { &self.destination } else { &self.source };
        let group = self.group.as_str().map(String::from);
        let group = group.or(self.group.as_u64().map(|name| name.to_string()));
        let element_bytes = element_bytes(self.dtype.as_str().unwrap_or_default());
        Arguments {
            op: op.filter(|&op| op != Op::Other),
            group: group.map(|name| laggard_telemetry::sample::group_id(&name)),
            group_size: count(&self.group_size),
            group_rank: count(&self.rank),
            peer: count(peer).filter(|_| op.is_some_and(Op::is_point_to_point)),
            seq: count(&self.seq),
            bytes: count::<u64>(&self.elements).map(|n| n.saturating_mul(element_bytes)),
        }
    }
}

impl Trace {
    pub fn read(reader: impl Read) -> Result<Trace, Fault> {
        let mut trace = Trace::default();
        let budget = Cell::new(MAX_VALUE_BYTES);
        let reader = BufReader::new(Rationed { reader, budget: &budget });
        let mut json = serde_json::Deserializer::from_reader(reader);
        json.deserialize_map(Reading { trace: &mut trace, budget: &budget }).map_err(|error| {
            let text = error.to_string();
            let cause = text.rsplit_once(" at line ").map_or(&*text, |(cause, _)| cause);
            let cause = if error.is_eof() {
                "the trace is cut short; wait until the profiler has written it".into()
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
        let mut keep = |op: &str, lane| {
            let (op, arguments) = (Op::parse(op), args.arguments());
            self.spans.push(Span { start_us, duration_us, external_id, op, lane, arguments });
        };
        if kind.eq_ignore_ascii_case("kernel") {
            if let Some((_, op)) = name.split_once("Kernel_").filter(|_| name.starts_with("nccl")) {
                // This kernel serves sends, receives and all-to-all alike.
                keep(
                    if op.starts_with("SendRecv") { "" } else { op },
                    count(&args.stream).or(Some(0)),
                );
            }
        } else if kind == "gpu_user_annotation" {
            // A copy, on the GPU's row, of an event that is also on the CPU's.
        } else if let Some(op) = name.strip_prefix("gloo:") {
            keep(op, None);
        } else if let Some(Ok(step)) = name.strip_prefix("ProfilerStep#").map(str::parse) {
            self.steps.push((step, start_us, start_us + duration_us));
        } else if let Some(id) = external_id.filter(|_| name == "record_param_comms") {
            self.enqueued.insert(id, args.arguments());
        }
    }
}

/// Visits the trace's object, and then its list of events.
struct Reading<'a> {
    trace: &'a mut Trace,
    budget: &'a Cell<usize>,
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
                    trace.rank = about.and_then(|about| count(&about.rank));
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
            let Trace { spans, enqueued, steps, .. } = &self.trace;
            if spans.len() + enqueued.len() + steps.len() > MAX_KEPT_EVENTS {
                return Err(Error::custom(format!("over {MAX_KEPT_EVENTS} communication events")));
            }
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

/// Fails once a budget of bytes is spent, so that one huge value cannot fill the memory.
struct Rationed<'a, R> {
    reader: R,
    budget: &'a Cell<usize>,
}

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let bytes = self.reader.read(buffer)?;
        let left = self.budget.get().checked_sub(bytes);
        self.budget.set(left.ok_or_else(|| io::Error::other("one value is over 32 MiB long"))?);
        Ok(bytes)
    }
}
