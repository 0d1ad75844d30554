//! Packs many large batches, in little over half the time that [`super::encode`] takes.

use super::WireError;
use crate::report::{Batch, Job, Report};
use prost::Message;
use zstd::bulk::Compressor;

/// The quickest level that gives a body as much work to unpack as an agent's.
const LEVEL: i32 = 1;
/// That of a batch's reports, a report's jobs and a job's ranks.
const PARTS_TAG: u32 = 3;

pub struct Encoder(Compressor<'static>);

impl Encoder {
    pub fn new() -> Result<Encoder, WireError> {
        Ok(Encoder(Compressor::new(LEVEL)?))
    }

    /// Prost measures a message again for each that it lies in, so ranks are encoded first.
    /// `batch` is left as it was.
    pub fn encode(&mut self, batch: &mut Batch) -> Result<Vec<u8>, WireError> {
        let of_job = |job: &mut Job| nest(job, |job| &mut job.ranks, |rank| rank.encode_to_vec());
        let of_report = |report: &mut Report| nest(report, |report| &mut report.jobs, of_job);
        Ok(self.0.compress(&nest(batch, |batch| &mut batch.reports, of_report))?)
    }
}

/// Encodes a message, and with `encode` each of its `parts`.
fn nest<M: Message, P>(
    message: &mut M,
    parts: fn(&mut M) -> &mut Vec<P>,
    encode: impl Fn(&mut P) -> Vec<u8>,
) -> Vec<u8> {
    let mut taken = std::mem::take(parts(message));
    let mut bytes = message.encode_to_vec();
    for part in &mut taken {
        prost::encoding::bytes::encode(PARTS_TAG, &encode(part), &mut bytes);
    }
    *parts(message) = taken;
    bytes
}
