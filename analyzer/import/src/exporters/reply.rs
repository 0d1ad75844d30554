//! Streams what Prometheus's API answers to `query` and `query_range`.

use super::Scrapes;
use super::labels::Labels;
use crate::files::Rationed;
use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::fmt;
use std::io::{BufReader, Read};

/// The most that one series, or one other value of the reply, may take: a week of one a second.
const MAX_VALUE_BYTES: u64 = 32 << 20;

/// Why a reply cannot be used. Its text is the server's, and untrusted.
#[derive(Debug, thiserror::Error)]
pub enum ReplyError {
    #[error("Prometheus answered with an error: {0:.300}")]
    Refusal(String),
    #[error("this is not a whole reply of Prometheus's API: {0:.300}")]
    Malformed(String),
}

#[derive(Deserialize)]
struct Series {
    metric: BTreeMap<String, String>,
    /// A matrix has many, and a vector one.
    #[serde(default)]
    values: Vec<(f64, Number)>,
    value: Option<(f64, Number)>,
}

/// A sample's value is a string, so that it can be `NaN`.
#[derive(Deserialize)]
#[serde(from = "Value")]
struct Number(Option<f64>);

impl From<Value> for Number {
    fn from(value: Value) -> Number {
        Number(value.as_str().map_or(value.as_f64(), |text| text.parse().ok()))
    }
}

#[derive(Default)]
struct Outcome {
    values: u64,
    has_result: bool,
    error: Option<String>,
}

impl Scrapes {
    /// Takes one reply, or several in a row, and gives the number of values that were of use.
    pub fn read_reply(&mut self, reader: impl Read) -> Result<u64, ReplyError> {
        let (budget, mut outcome) = (Cell::new(MAX_VALUE_BYTES), Outcome::default());
        let refusal = "one series is over 32 MiB long";
        let reader = BufReader::new(Rationed { reader, budget: &budget, refusal });
        let mut json = serde_json::Deserializer::from_reader(reader);
        loop {
            let reading = Reading { scrapes: self, outcome: &mut outcome, budget: &budget };
            reading.deserialize(&mut json).map_err(|it| ReplyError::Malformed(it.to_string()))?;
            if json.end().is_ok() {
                break;
            }
        }
        match outcome {
            Outcome { error: Some(error), .. } => Err(ReplyError::Refusal(error)),
            Outcome { has_result: false, .. } => Err(ReplyError::Malformed("no `result`".into())),
            Outcome { values, .. } => Ok(values),
        }
    }
}

/// Visits the reply, its `data`, and the list of series in that.
struct Reading<'a> {
    scrapes: &'a mut Scrapes,
    outcome: &'a mut Outcome,
    budget: &'a Cell<u64>,
}

impl<'de> Visitor<'de> for Reading<'_> {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a list of series")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let Reading { scrapes, outcome, budget } = self;
        while let Some(key) = map.next_key::<String>()? {
            match &*key {
                "data" | "result" => map.next_value_seed(Reading { scrapes, outcome, budget })?,
                "error" => {
                    outcome.error = map.next_value::<Option<String>>()?.filter(|it| !it.is_empty())
                }
                // Thanos and Prometheus warn of what they left out, and VictoriaMetrics sets a flag.
                "warnings" => {
                    let warnings: Option<Vec<String>> = map.next_value()?;
                    let first = warnings.into_iter().flatten().next();
                    scrapes.partial = scrapes.partial.take().or(first);
                }
                "isPartial" => {
                    if map.next_value()? {
                        scrapes.partial.get_or_insert("a store did not answer".into());
                    }
                }
                _ => drop(map.next_value::<IgnoredAny>()?),
            }
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        self.outcome.has_result = true;
        while let Some(Series { metric, values, value }) = list.next_element()? {
            self.budget.set(MAX_VALUE_BYTES);
            let labels: Vec<_> = metric.into_iter().collect();
            let name = Labels(&labels).any(&["__name__"]).unwrap_or_default();
            let Some(place) = self.scrapes.series(name, &labels).map_err(Error::custom)? else {
                continue;
            };
            for (time_s, Number(value)) in values.into_iter().chain(value) {
                let Some(value) = value else { continue };
                self.scrapes.add(place, time_s, value).map_err(Error::custom)?;
                self.outcome.values += 1;
            }
        }
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for Reading<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_any(self)
    }
}
