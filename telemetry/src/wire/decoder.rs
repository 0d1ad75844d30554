//! Reads one body after another, a few reports at a time and in the same memory.
//!
//! A resent window of 64 reports does not fit the processor's cache, and costs half as much again
//! if it is read whole. To allocate the 200 lists and names of each report would add a seventh.

use super::check::{check_head, check_report, require};
use super::refill::{List, nested};
use super::{MAX_REPORTS, MAX_UNPACKED_BYTES, WireError};
use crate::report::{Batch, Host};
use prost::Message;
use prost::encoding::{DecodeContext, decode_key};
use std::mem::take;
use zstd::bulk::Decompressor;

/// The encoded reports in a piece of a batch: about four of a host with 8 GPUs.
const PIECE_BYTES: usize = 32 << 10;
/// The most reports, jobs, processes, streams, GPUs and ports in a batch, all together. Two bytes
/// of one decode to some two hundred.
const MAX_PARTS: usize = 1 << 16;
/// Lists that are used again only grow, so they are dropped once this much has gone through them.
const RENEW_AFTER_BYTES: usize = MAX_UNPACKED_BYTES;
/// The tag of [`Batch::reports`].
const REPORTS_TAG: u32 = 3;

#[derive(Default)]
pub struct Decoder {
    unpacker: Decompressor<'static>,
    bytes: Vec<u8>,
    piece: Batch,
    bytes_since_renewal: usize,
}

impl Decoder {
    /// Unpacks and checks a body from an untrusted sender, and gives it to `take` as batches of a
    /// few reports each. It stops at the first of those that is refused, and else gives the sender.
    pub fn decode<E: From<WireError>>(
        &mut self,
        body: &[u8],
        take: impl FnMut(&mut Batch) -> Result<(), E>,
    ) -> Result<&Host, E> {
        self.decode_by(PIECE_BYTES, body, take)?;
        Ok(&self.piece.host)
    }

    pub(super) fn decode_whole(&mut self, body: &[u8]) -> Result<Batch, WireError> {
        self.decode_by(MAX_UNPACKED_BYTES, body, |_| Ok::<_, WireError>(()))?;
        Ok(take(&mut self.piece))
    }

    fn decode_by<E: From<WireError>>(
        &mut self,
        piece_bytes: usize,
        body: &[u8],
        mut give: impl FnMut(&mut Batch) -> Result<(), E>,
    ) -> Result<(), E> {
        let Decoder { unpacker, bytes, piece, bytes_since_renewal } = self;
        bytes.clear();
        bytes.reserve_exact(MAX_UNPACKED_BYTES);
        *bytes_since_renewal +=
            unpacker.decompress_to_buffer(body, bytes).map_err(WireError::from)?;
        if *bytes_since_renewal > RENEW_AFTER_BYTES {
            (*piece, *bytes_since_renewal) = (Batch::default(), bytes.len());
        }
        let reports = decode_head(bytes, piece)?;
        let (mut rest, mut room) = (reports.as_slice(), MAX_PARTS);
        loop {
            let mut length = 0;
            let fitting = rest.iter().take_while(|report| {
                length += report.len();
                length <= piece_bytes
            });
            let encoded;
            (encoded, rest) = rest.split_at(fitting.count().max(1).min(rest.len()));
            decode_reports(encoded, piece, &mut room)?;
            give(piece)?;
            if rest.is_empty() {
                return Ok(());
            }
        }
    }
}

/// Decodes all of a batch but its reports, and gives those. Fields may come in any order.
fn decode_head<'a>(mut bytes: &'a [u8], batch: &mut Batch) -> Result<Vec<&'a [u8]>, WireError> {
    let (used, mut reports) = (take(&mut batch.reports), Vec::new());
    batch.clear();
    batch.reports = used;
    while !bytes.is_empty() {
        let (tag, kind) = decode_key(&mut bytes)?;
        if tag == REPORTS_TAG {
            require(reports.len() < MAX_REPORTS, "too many reports").map_err(WireError::Invalid)?;
            reports.push(nested(tag, kind, &mut bytes)?);
        } else {
            batch.merge_field(tag, kind, &mut bytes, DecodeContext::default())?;
        }
    }
    check_head(batch).map_err(WireError::Invalid)?;
    Ok(reports)
}

fn decode_reports(encoded: &[&[u8]], batch: &mut Batch, room: &mut usize) -> Result<(), WireError> {
    let mut reports = List::new(&mut batch.reports);
    encoded.iter().try_for_each(|bytes| reports.push(bytes, room))?;
    batch.reports = reports.finish();
    batch.reports.iter().try_for_each(check_report).map_err(WireError::Invalid)
}
