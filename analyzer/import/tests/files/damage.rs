//! Seeded mutations of every kind of file. `LAGGARD_FUZZ_ROUNDS` asks for more of them.

use crate::plugins::{comma, inspector};
use crate::support::*;
use laggard_import::Progress;
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

const SPLINTERS: [&str; 22] = [
    "",
    "\n",
    "\r",
    ",",
    ";",
    "\"",
    "{",
    "}",
    "[",
    ":",
    "-",
    ".",
    "0",
    "9",
    "e9",
    "e308",
    "NaN",
    "null",
    "18446744073709551615",
    "4294967295",
    "\u{1b}",
    "é",
];

fn mutate(bytes: &mut Vec<u8>, random: &mut StdRng) {
    let from = random.random_range(0..=bytes.len());
    let to = (from + random.random_range(0..40)).min(bytes.len());
    let is_number = |byte: &u8| byte.is_ascii_digit() || *byte == b'.';
    let splinter = SPLINTERS.choose(random).unwrap().bytes();
    match random.random_range(0..12) {
        0 => bytes.truncate(from),
        1 => drop(bytes.drain(from..to)),
        2 => drop(bytes.splice(from..from, bytes[from..to].to_vec())),
        3 => bytes.insert(from, random.random()),
        4 | 5 => drop(bytes.splice(from..from, splinter)),
        // Mostly a whole number, since the file then still parses and reaches the detector.
        _ => {
            let from = from + bytes[from..].iter().take_while(|byte| !is_number(byte)).count();
            let to = from + bytes[from..].iter().take_while(|byte| is_number(byte)).count();
            let numbers =
                ["0", "1", "4294967295", "18446744073709551615", "9e10", "-9e10", "1e-300"];
            bytes.splice(from..to, numbers.choose(random).unwrap().bytes());
        }
    }
}

#[test]
fn a_damaged_file_gives_an_answer_or_a_printable_error() {
    let rows = job(12, Some(2));
    let gpus = (0..40).map(|n| format!("n{},0,{},500.5,0.9,1980,60,4\n", n % 4, n / 4));
    let header = "host,gpu,time_s,power_w,sm_active,sm_clock_mhz,temperature_c,throttle_reasons";
    let seeds: [Vec<u8>; 9] = [
        timings(&rows).into(),
        gzip(timings(&rows)),
        nic(0..3, EPOCH_S, 15).into(),
        format!("{header}\n{}", gpus.collect::<String>()).into(),
        crate::smi::LOG.into(),
        (0..3).map(|rank| inspector(&rows, rank, false, Row::end_s)).collect::<String>().into(),
        inspector(&rows, 0, true, Row::end_s).into(),
        comma(&rows, 0).into(),
        crate::traces::nccl(&rows[..30], 0).into(),
    ];
    let rounds = std::env::var("LAGGARD_FUZZ_ROUNDS").map_or(900, |text| text.parse().unwrap());
    let (mut answered, mut folder) = (0, Folder::new());
    for (round, seed) in (0..rounds).zip(seeds.iter().cycle()) {
        let mut random = StdRng::seed_from_u64(round);
        let mut bytes = seed.clone();
        (0..random.random_range(1..4)).for_each(|_| mutate(&mut bytes, &mut random));
        folder = folder.with("data", bytes);
        let texts = match folder.try_load() {
            Ok(recording) => {
                answered += 1;
                recording.replay(&Default::default(), Progress::Hidden).warnings
            }
            Err(error) => vec![error.to_string()],
        };
        assert!(!texts.concat().contains(char::is_control), "round {round}: {texts:?}");
    }
    assert!((rounds / 10..rounds).contains(&answered), "{answered} of {rounds} were read");
}
