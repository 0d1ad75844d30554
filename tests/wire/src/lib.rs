//! Sends old and damaged batches down the path that an agent's take.
//!
//! To fuzz for longer, set `PROPTEST_CASES`.

#![cfg(test)]

mod damage;
mod edit;
mod pieces;
mod proto;
mod releases;

use laggard_detect::result::Document;
use laggard_detect::{Config, Engine};
use laggard_telemetry::report::Batch;
use laggard_telemetry::wire;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

const JOB_HOSTS: usize = 4;

fn fixture(release: &str, name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../fixtures/wire/{release}/{name}.batch"))
}

fn read(release: &str, name: &str) -> Batch {
    wire::decode(&std::fs::read(fixture(release, name)).expect("a fixture")).expect("a sound batch")
}

/// A job's hosts, of which `node-2` is slow.
fn job(release: &str) -> Vec<Batch> {
    (0..JOB_HOSTS).map(|host| read(release, &format!("node-{host}"))).collect()
}

/// Takes the bodies that the decoder lets through, judges them and draws every view.
fn judge(bodies: &[Vec<u8>]) -> Document {
    let mut engine = Engine::new(Config::default());
    for batch in bodies.iter().filter_map(|body| wire::decode(body).ok()) {
        engine.ingest(&batch, 1000.0).expect("a few hosts are within every limit");
    }
    engine.evaluate(1000.0);
    let document = engine.evaluate(1010.0);
    for job in &document.jobs {
        engine.heat_map(&job.key, 16);
        engine.compare(&job.key, &["node-2"], 16);
        engine.evidence(&job.key).map(|evidence| evidence.memory.verdict(evidence.batches()));
    }
    engine.evaluate(1590.0);
    document
}

fn pack(protobuf: &[u8]) -> Vec<u8> {
    zstd::bulk::compress(protobuf, 1).expect("zstd packs anything")
}

/// Pushes `bytes` as a body, and as the protobuf inside one.
fn push_bytes(bytes: &[u8]) {
    judge(&[bytes.to_vec(), pack(bytes)]);
}

/// Pushes a sound job, from the first release's agents and from this one's, in which each of `edits` has put an extreme number somewhere.
fn push_edited_job(edits: &[[u8; 3]]) {
    static JOBS: LazyLock<[Vec<Batch>; 2]> = LazyLock::new(|| {
        [job("0.1.0"), (0..JOB_HOSTS as u32).map(releases::simulated_host).collect()]
    });
    JOBS.iter().for_each(|job| push_edited(job.clone(), edits));
}

fn push_edited(mut batches: Vec<Batch>, edits: &[[u8; 3]]) {
    for &edit in edits {
        edit::apply(&mut batches, edit);
    }
    judge(
        &batches
            .iter()
            .map(|batch| pack(&prost::Message::encode_to_vec(batch)))
            .collect::<Vec<_>>(),
    );
}
