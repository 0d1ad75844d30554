//! Real jobs with known answers, as they were recorded and as they might have been mangled.

use crate::support::*;
use flate2::read::GzDecoder;
use laggard_detect::result::JobResult;
use laggard_import::{Progress, load};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::SliceRandom};
use serde::Deserialize;
use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

const LOST_SHARE: f64 = 0.03;

#[derive(Deserialize)]
struct Answer {
    verdicts: Vec<serde_json::Value>,
    suspects: Vec<String>,
    #[serde(default)]
    may_suspect: Vec<String>,
    step_time_s: [f64; 2],
}

impl Answer {
    fn fits(&self, job: &JobResult) -> bool {
        let mut named = suspects(job);
        named.retain(|host| !self.may_suspect.iter().any(|allowed| allowed == host));
        named.sort_unstable();
        let [least_s, most_s] = self.step_time_s;
        named == self.suspects
            && self.verdicts.contains(&serde_json::to_value(job.verdict).unwrap())
            && job.step_time_s.is_some_and(|step_s| (least_s..=most_s).contains(&step_s))
    }
}

/// The table with rows lost and shuffled, its groups renamed, and one host's clock an hour off.
fn mangled(table: &Path, late_host: &str, random: &mut StdRng) -> String {
    let text = std::io::read_to_string(GzDecoder::new(fs::File::open(table).unwrap())).unwrap();
    let (header, rows) = text.split_once('\n').unwrap();
    let mangle = |row: &str| {
        let is_late = row.split(',').any(|cell| cell == late_host);
        let cells = header.split(',').zip(row.split(',')).map(|(column, cell)| match column {
            "group" => format!("{:x}", laggard_telemetry::sample::group_id(cell)),
            "start_s" | "time_s" if is_late => (cell.parse::<f64>().unwrap() + 3600.0).to_string(),
            _ => cell.into(),
        });
        cells.collect::<Vec<_>>().join(",") + "\n"
    };
    let mut rows: Vec<_> =
        rows.lines().filter(|_| !random.random_bool(LOST_SHARE)).map(mangle).collect();
    rows.shuffle(random);
    format!("{header}\n{}", rows.concat())
}

fn check(recordings: &Path) {
    let answers = fs::read(recordings.join("expected.json")).unwrap();
    let answers: BTreeMap<String, Answer> = serde_json::from_slice(&answers).unwrap();
    assert!(answers.len() >= 10);
    let mut wrong = Vec::new();
    for (name, answer) in answers {
        let path = recordings.join(&name);
        let recording = load(std::slice::from_ref(&path), Progress::Hidden).unwrap();
        let late_host = answer.suspects.first().map_or(&*recording.hosts()[0], |host| host);
        let (mut folder, mut random) = (Folder::new(), StdRng::seed_from_u64(1));
        for table in ["timings.csv.gz", "nic.csv.gz"].map(|table| path.join(table)) {
            if table.exists() {
                let name = table.file_stem().unwrap().to_str().unwrap();
                folder = folder.with(name, mangled(&table, late_host, &mut random));
            }
        }
        for (form, job) in [("as recorded", only_job(&recording)), ("mangled", folder.judge())] {
            if !answer.fits(&job) {
                wrong.push(format!("{name}, {form}: {} {:?} s", job.summary, job.step_time_s));
            }
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn the_repositorys_recordings_get_their_answers_mangled_or_not() {
    check(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/recordings"));
}

#[test]
fn the_shared_recordings_get_their_answers_mangled_or_not() {
    if let Some(recordings) = shared("recordings") {
        check(&recordings);
    }
}
