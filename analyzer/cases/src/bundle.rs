//! The evidence bundle: one JSON file with a case and the window that its verdict rested on.

use crate::case::CaseDetail;
use crate::error::Error;
use anyhow::{Context, ensure};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use laggard_detect::result::JobResult;
use laggard_detect::{Engine, Evidence, Memory};
use laggard_telemetry::wire;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

const FORMAT: u32 = 1;
/// What a window usually has besides its batches, with a margin.
const VERDICT_BYTES: usize = 64 << 10;

#[derive(Serialize, Deserialize)]
struct Bundle<C, W> {
    laggard_bundle: u32,
    case: C,
    /// `null` for a job of over `cases.max_evidence_hosts` hosts.
    window: Option<W>,
}

#[derive(Serialize, Deserialize)]
struct Window<B> {
    /// What the live detector said.
    result: JobResult,
    memory: Memory,
    /// In the wire format, as base64.
    batches: Vec<B>,
}

/// A window as it is stored.
pub(crate) fn pack(evidence: Evidence, result: JobResult) -> anyhow::Result<String> {
    // Base64 needs no escaping, and the search for any would be over a third of the work.
    let text = |body| RawValue::from_string(format!("\"{}\"", BASE64_STANDARD.encode(body)));
    let mut encoder = wire::Encoder::new()?;
    let batches = evidence.batches().map(|mut batch| Ok(text(encoder.encode(&mut batch)?)?));
    let batches: Vec<Box<RawValue>> = batches.collect::<anyhow::Result<_>>()?;
    // It has megabytes, and to grow to them would take twice as many.
    let bytes: usize = batches.iter().map(|text| text.get().len() + 1).sum();
    let mut json = Vec::with_capacity(bytes + VERDICT_BYTES);
    serde_json::to_writer(&mut json, &Window { result, memory: evidence.memory, batches })?;
    Ok(String::from_utf8(json)?)
}

pub(crate) fn write(case: &CaseDetail, window: Option<String>) -> Result<String, Error> {
    let window = window.map(RawValue::from_string).transpose()?;
    Ok(serde_json::to_string(&Bundle { laggard_bundle: FORMAT, case, window })?)
}

/// Whether a bundle holds what [`replay`] needs.
pub fn has_window(bundle: &[u8]) -> serde_json::Result<bool> {
    use serde::de::IgnoredAny;
    Ok(serde_json::from_slice::<Bundle<IgnoredAny, IgnoredAny>>(bundle)?.window.is_some())
}

/// A bundle's verdict, then and now.
#[derive(Debug, Serialize)]
pub struct Replayed {
    pub case: i64,
    /// Whether the verdict and the suspects are the same.
    pub reproduced: bool,
    pub recorded: JobResult,
    pub replayed: JobResult,
}

/// Runs the detector on a bundle's window.
pub fn replay(bundle: impl std::io::Read) -> anyhow::Result<Replayed> {
    Ok(open(bundle)?.1)
}

/// The same, with the engine from which the job's charts can be drawn.
#[doc(hidden)]
pub fn open(mut bundle: impl std::io::Read) -> anyhow::Result<(Engine, Replayed)> {
    judge_again(&mut bundle)
}

/// Not generic, so that it is compiled once.
fn judge_again(bundle: &mut dyn std::io::Read) -> anyhow::Result<(Engine, Replayed)> {
    let bundle: Bundle<Box<RawValue>, Box<RawValue>> =
        serde_json::from_reader(std::io::BufReader::new(bundle))
            .context("it is not an evidence bundle")?;
    ensure!(bundle.laggard_bundle <= FORMAT, "a later release wrote it; upgrade this one");
    let case: CaseDetail =
        serde_json::from_slice(bundle.case.get().as_bytes()).context("its case is damaged")?;
    let window = bundle.window.context("it has no window: see cases.max_evidence_hosts")?;
    let Window::<String> { result: recorded, memory, batches } =
        serde_json::from_slice(window.get().as_bytes()).context("its window is damaged")?;
    memory.config.check()?;
    let batches = batches.iter().map(|text| Ok(wire::decode(&BASE64_STANDARD.decode(text)?)?));
    let batches = batches.collect::<anyhow::Result<Vec<_>>>().context("its window is damaged")?;
    let (engine, mut replayed) =
        memory.judge(batches).context("its window holds no data of the job")?;
    // The detector proposes no report, so that is not judged again.
    for suspect in &mut replayed.suspects {
        let then = recorded.suspects.iter().find(|then| then.host == suspect.host);
        suspect.proposed_report = then.and_then(|then| then.proposed_report.clone());
    }
    let accused = |result: &JobResult| {
        let hosts = result.suspects.iter().map(|suspect| suspect.host.clone());
        (result.verdict, hosts.collect::<std::collections::BTreeSet<_>>())
    };
    let reproduced = accused(&recorded) == accused(&replayed);
    Ok((engine, Replayed { case: case.case.id, reproduced, recorded, replayed }))
}
