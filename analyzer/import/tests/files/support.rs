//! A simulated data-parallel job, and a scratch folder to write it to.

use flate2::{Compression, write::GzEncoder};
use laggard_detect::Config;
use laggard_detect::result::JobResult;
use laggard_import::{Error, Progress, Recording, Sample};
use laggard_telemetry::sample::{Call, Process};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use std::io::Write;
use std::path::{Path, PathBuf};

pub const EPOCH_S: f64 = 1_800_000_000.0;
pub const TIMINGS: &str = "host,rank,group,seq,op,bytes,start_s,duration_s";
pub const NIC: &str = "host,nic,time_s,tx_bytes,rx_bytes";

/// One all-reduce on one rank, which has a host to itself.
#[derive(Clone, Copy)]
pub struct Row {
    pub rank: u32,
    pub seq: u64,
    pub start_s: f64,
    pub duration_s: f64,
}

impl Row {
    pub fn end_s(&self) -> f64 {
        self.start_s + self.duration_s
    }
}

/// Steps of about half a second on six hosts. The `slow` rank computes 25% longer.
pub fn job(steps: u64, slow: Option<u32>) -> Vec<Row> {
    let mut random = StdRng::seed_from_u64(7);
    let mut rows = Vec::new();
    let mut now_s = EPOCH_S;
    for seq in 0..steps {
        let compute_s = |rank| if slow == Some(rank) { 0.5 } else { 0.4 };
        let starts: Vec<_> =
            (0..6).map(|rank| now_s + compute_s(rank) * random.random_range(0.99..1.01)).collect();
        now_s = starts.iter().copied().fold(0.0, f64::max) + 0.1;
        let row = |(rank, start_s)| Row { rank, seq, start_s, duration_s: now_s - start_s };
        rows.extend((0..).zip(starts).map(row));
    }
    rows
}

pub fn timings(rows: &[Row]) -> String {
    let line = |&Row { rank, seq, start_s, duration_s }| {
        format!("n{rank},{rank},dp,{seq},all_reduce,65536,{start_s:.6},{duration_s:.6}\n")
    };
    format!("{TIMINGS}\n{}", rows.iter().map(line).collect::<String>())
}

/// A reading each second from some hosts.
pub fn nic(hosts: std::ops::Range<u32>, from_s: f64, seconds: u32) -> String {
    let lines = hosts.flat_map(|host| {
        (0..seconds).map(move |s| format!("n{host},ib0,{},{s}000,{s}000\n", from_s + f64::from(s)))
    });
    format!("{NIC}\n{}", lines.collect::<String>())
}

pub fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut packer = GzEncoder::new(Vec::new(), Compression::fast());
    packer.write_all(bytes.as_ref()).unwrap();
    packer.finish().unwrap()
}

pub struct Folder(tempfile::TempDir);

impl Folder {
    pub fn new() -> Self {
        Folder(tempfile::tempdir().unwrap())
    }

    pub fn of(content: impl AsRef<[u8]>) -> Self {
        Folder::new().with("data", content)
    }

    pub fn with(self, name: &str, content: impl AsRef<[u8]>) -> Self {
        let path = self.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, content).unwrap();
        self
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn try_load(&self) -> Result<Recording, Error> {
        laggard_import::load(&[self.path().into()], Progress::Hidden)
    }

    pub fn load(&self) -> Recording {
        self.try_load().unwrap_or_else(|error| panic!("{error}"))
    }

    /// The error's message, without the folder's path.
    pub fn fault(&self) -> String {
        let error = self.try_load().err().expect("the files were accepted");
        error.to_string().replace(&format!("{}/", self.path().display()), "")
    }

    pub fn judge(&self) -> JobResult {
        only_job(&self.load())
    }
}

pub fn only_job(recording: &Recording) -> JobResult {
    let mut jobs = recording.replay(&Config::default(), Progress::Hidden).document.jobs;
    assert_eq!(jobs.len(), 1, "{jobs:?}");
    jobs.remove(0)
}

pub fn suspects(job: &JobResult) -> Vec<&str> {
    job.suspects.iter().map(|suspect| &*suspect.host).collect()
}

pub fn calls(recording: &Recording) -> Vec<(&str, &Process, Call)> {
    let calls = recording.samples().filter_map(|event| match event.sample {
        Sample::Call(process, call) => Some((&*recording.hosts()[event.host], process, call)),
        _ => None,
    });
    calls.collect()
}

/// Everything that a recording holds, to compare with another.
pub fn content(recording: &Recording) -> Vec<String> {
    let hosts = recording.hosts();
    recording.samples().map(|event| format!("{} {event:?}", hosts[event.host])).collect()
}

pub fn warned(recording: &Recording, words: &str) -> bool {
    recording.warnings().iter().any(|warning| warning.contains(words))
}

/// A folder of others' data that is kept beside the repository, or in `LAGGARD_SHARED`. CI must have it.
pub fn shared(path: &str) -> Option<PathBuf> {
    let folder = std::env::var_os("LAGGARD_SHARED").unwrap_or("../shared".into());
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(folder).join(path);
    if !path.exists() {
        assert!(std::env::var("CI").as_deref() != Ok("true"), "{} is missing", path.display());
        // Unlike `eprintln!`, this shows although the test passes.
        let note = format!("not run: {} is missing\n", path.display());
        std::io::stderr().write_all(note.as_bytes()).unwrap();
        return None;
    }
    Some(path)
}
