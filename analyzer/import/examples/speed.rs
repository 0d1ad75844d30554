//! Measures how fast a timings table is read and judged.
//!
//! `cargo run --release -p laggard-import --example speed [HOSTS [STEPS]]` writes a simulated job of
//! 8 ranks a host and 20 calls a step, and prints the best of three replays of each form of it.

use flate2::{Compression, write::GzEncoder};
use laggard_import::Progress;
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::SliceRandom};
use std::io::Write;
use std::time::Instant;

const CALLS_A_STEP: u64 = 20;
const SLOW_RANK: u64 = 13;

fn rows(ranks: u64, steps: u64, random: &mut StdRng) -> Vec<String> {
    let mut rows = Vec::new();
    let mut now_s = 1.8e9;
    for seq in 0..steps * CALLS_A_STEP {
        let compute_s = if seq % CALLS_A_STEP == 0 { 0.3 } else { 0.02 };
        let end_s = now_s + compute_s * 1.25 + 0.005;
        for rank in 0..ranks {
            let factor =
                if rank == SLOW_RANK { 1.2 } else { 1.0 } * random.random_range(0.99..1.01);
            let start_s: f64 = now_s + compute_s * factor;
            let (host, duration_s) = (rank / 8, end_s - start_s);
            rows.push(format!(
                "node-{host},{rank},dp0,{seq},all_reduce,26214400,,{start_s:.6},{duration_s:.6}\n"
            ));
        }
        now_s = end_s;
    }
    rows
}

fn measure(form: &str, rows: usize, table: &[u8]) -> Result<(), Box<dyn std::error::Error>> {
    let mut file = tempfile::NamedTempFile::new()?;
    file.write_all(table)?;
    let mut best_s = f64::MAX;
    for _ in 0..3 {
        let started = Instant::now();
        let paths = [file.path().into()];
        let outcome = laggard_import::replay(&paths, &Default::default(), Progress::Hidden)?;
        best_s = best_s.min(started.elapsed().as_secs_f64());
        let suspects = outcome.document.jobs.iter().flat_map(|job| &job.suspects);
        if !suspects.map(|suspect| &*suspect.host).eq(["node-1"]) {
            return Err(format!("{form}: the planted straggler was not the one named").into());
        }
    }
    println!(
        "{form}: {rows} rows in {best_s:.2} s, {:.2} million a second",
        rows as f64 / best_s / 1e6
    );
    Ok(())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let argument = |place, default| std::env::args().nth(place).map_or(Ok(default), |n| n.parse());
    let mut random = StdRng::seed_from_u64(1);
    let mut rows = rows(argument(1, 32)? * 8, argument(2, 800)?, &mut random);
    let header = "host,rank,group,seq,op,bytes,peer,start_s,duration_s\n";
    let table = header.to_owned() + &rows.concat();
    measure("plain", rows.len(), table.as_bytes())?;
    let mut packer = GzEncoder::new(Vec::new(), Compression::default());
    packer.write_all(table.as_bytes())?;
    measure("gzipped", rows.len(), &packer.finish()?)?;
    rows.shuffle(&mut random);
    measure("shuffled", rows.len(), (header.to_owned() + &rows.concat()).as_bytes())
}
