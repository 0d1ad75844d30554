//! A [`Batch`] as the body of `POST /api/v1/reports`: protobuf inside one zstd frame.

mod check;
mod decoder;
mod encoder;
mod fields;
mod refill;

#[doc(hidden)]
pub use {decoder::Decoder, encoder::Encoder};

use crate::report::Batch;
use prost::Message;
use std::cell::RefCell;

/// The route that takes batches.
pub const PATH: &str = "/api/v1/reports";
/// The route at which an agent trades a join token for one of its own.
pub const JOIN_PATH: &str = "/api/v1/join";
/// The media type of a batch.
pub const CONTENT_TYPE: &str = "application/x-laggard-batch";
/// The largest body.
pub const MAX_BODY_BYTES: usize = 1 << 20;
/// The most that a body may unpack to.
pub const MAX_UNPACKED_BYTES: usize = 1 << 20;
/// The most reports in a batch.
pub const MAX_REPORTS: usize = 64;
/// The longest name of a host, job, port or label, in bytes.
pub const MAX_NAME_BYTES: usize = 255;
/// The most topology labels on a host.
pub const MAX_LABELS: usize = 8;
/// The most processes on a host, and so the most jobs.
pub const MAX_PROCESSES: usize = 256;
/// The most GPUs on a host.
pub const MAX_GPUS: usize = 128;
/// The most network ports on a host.
pub const MAX_PORTS: usize = 64;
/// The most streams of calls, by group, kind and peer, that are followed for one process.
pub const MAX_STREAMS: usize = 128;
/// The longest Python stack, in bytes.
pub const MAX_STACK_BYTES: usize = 2048;

/// Why a body was refused.
#[derive(Debug, thiserror::Error)]
pub enum WireError {
    #[error(
        "the batch is not zstd, is cut short or unpacks to over {MAX_UNPACKED_BYTES} bytes: {0}"
    )]
    Compression(#[from] std::io::Error),
    #[error("the batch is not valid protobuf: {0}")]
    Protobuf(#[from] prost::DecodeError),
    #[error("the batch has {0}")]
    Invalid(&'static str),
}

/// Packs a batch.
pub fn encode(batch: &Batch) -> Result<Vec<u8>, WireError> {
    Ok(zstd::bulk::compress(&batch.encode_to_vec(), 3)?)
}

/// Unpacks and checks a body from an untrusted sender.
pub fn decode(body: &[u8]) -> Result<Batch, WireError> {
    thread_local!(static DECODER: RefCell<Decoder> = RefCell::default());
    DECODER.with_borrow_mut(|decoder| decoder.decode_whole(body))
}
