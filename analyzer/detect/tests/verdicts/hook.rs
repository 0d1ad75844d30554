//! Jobs whose ranks have the PyTorch hook.

use crate::{Run, judge};
use laggard_detect::result::{Cause, Verdict};
use laggard_telemetry::Summariser;
use laggard_telemetry::lines::Note;
use laggard_telemetry::report::{Batch, Host};
use laggard_telemetry::sample::{Call, JobRef, Op, Process, ProcessId, Timing, group_id};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use serde_json::{Value, json};

const LAYERS: u64 = 20;
const LAYER_S: f64 = 0.02;
const ONSET_S: f64 = 60.0;
const DELAY_S: f64 = 0.2;

/// Rank `rank` takes [`DELAY_S`] longer before one layer from `from_s`, and puts that down to `phase`.
#[derive(Clone, Copy)]
struct Delay {
    rank: usize,
    layer: u64,
    from_s: f64,
    phase: &'static str,
}

const IN_MID_STEP: Delay = Delay { rank: 1, layer: 11, from_s: ONSET_S, phase: "unknown" };

/// Four ranks on one host, which meet after each layer.
struct Job {
    agent: Summariser,
    random: StdRng,
    time_s: f64,
    step: u64,
    seq: u64,
}

impl Job {
    fn new() -> Job {
        let (agent, random) = (Summariser::default(), StdRng::seed_from_u64(1));
        Job { agent, random, time_s: 0.0, step: 0, seq: 0 }
    }

    fn process(rank: usize) -> Process {
        Process { job: JobRef::default(), id: ProcessId::Rank(rank as u32) }
    }

    fn note(&mut self, rank: usize, mut line: Value) {
        (line["hook"], line["rank"]) = (1.into(), rank.into());
        let note = Note::parse(line.to_string().as_bytes()).unwrap();
        self.agent.note(&Job::process(rank), &note, self.time_s);
    }

    fn call(&mut self, rank: usize, bytes: u64, timing: Timing) {
        let (group, op, seq, bytes) = (group_id("world"), Op::AllReduce, self.seq, Some(bytes));
        let call = Call {
            group,
            op,
            seq,
            bytes,
            peer: None,
            group_rank: None,
            group_size: Some(4),
            timing,
        };
        self.agent.call_in_step(&Job::process(rank), &call, self.step);
    }

    /// Each second step ends with an evaluation of as many calls again, which takes no time.
    fn train_until(&mut self, until_s: f64, delays: &[Delay]) {
        while self.time_s + 1.0 < until_s {
            let from_s = self.time_s;
            let delays = || delays.iter().filter(|delay| from_s >= delay.from_s);
            for rank in 0..4 {
                let mut line = json!({"steps": 1, "loader_s": 0.001});
                delays()
                    .filter(|it| it.rank == rank)
                    .for_each(|it| line[it.phase] = DELAY_S.into());
                self.note(rank, line);
            }
            for layer in 0..LAYERS * (1 + self.step % 2) {
                let starts_s = [0, 1, 2, 3].map(|rank| {
                    let is_late = delays().any(|it| (it.rank, it.layer) == (rank, layer));
                    let work_s = LAYER_S * self.random.random_range(0.98..1.02);
                    self.time_s + f64::from(layer < LAYERS) * work_s + f64::from(is_late) * DELAY_S
                });
                self.seq += 1;
                self.time_s = starts_s.into_iter().fold(0.0, f64::max) + 1e-5;
                for (rank, start_s) in starts_s.into_iter().enumerate() {
                    let duration_s = self.time_s - start_s;
                    self.call(rank, 1 << 20, Timing::Finished { start_s, duration_s });
                }
            }
            self.step += 1;
        }
    }

    fn report(&mut self, now_s: f64) -> Vec<Batch> {
        let host = Host { name: "node".into(), ..Host::default() };
        vec![Batch { host, sent_s: now_s, reports: vec![self.agent.cut(now_s)] }]
    }
}

fn train(delays: &[Delay]) -> Run {
    let mut job = Job::new();
    judge(120, |now_s| {
        job.train_until(now_s, delays);
        job.report(now_s)
    })
}

/// From [`ONSET_S`], each rank waits in a call of its size in `bytes` or in none, and keeps saying `note`.
fn stop(bytes: [Option<u64>; 4], note: Value) -> Run {
    let mut job = Job::new();
    judge(600, |now_s| {
        job.train_until(now_s.min(ONSET_S), &[]);
        job.seq += u64::from(now_s == ONSET_S);
        for (rank, bytes) in bytes.into_iter().enumerate().filter(|_| now_s >= ONSET_S) {
            job.note(rank, note.clone());
            bytes.inspect(|&bytes| job.call(rank, bytes, Timing::Entered { start_s: job.time_s }));
        }
        job.report(now_s)
    })
}

#[test]
fn a_step_is_the_optimizers_however_many_calls_it_has() {
    let run = train(&[]);
    run.keeps(Verdict::Healthy, 30.0, 120.0);
    assert!((run.last().step_time_s.unwrap() - 0.405).abs() < 0.003, "{:#?}", run.last());
}

#[test]
fn a_delay_at_one_place_in_mid_step_is_named_at_its_cost() {
    let run = train(&[IN_MID_STEP]);
    run.keeps(Verdict::Straggler, 80.0, 120.0);
    let suspect = &run.last().suspects[0];
    assert_eq!((&suspect.ranks[..], suspect.cause), (&[1][..], Cause::Compute));
    assert!((suspect.job_slowdown.unwrap() - 0.49).abs() < 0.02, "{suspect:#?}");
    let mut named = run.results.iter().filter(|(_, job)| job.verdict == Verdict::Straggler);
    assert!(named.all(|(_, job)| (job.late_ranks[0].late_s - DELAY_S).abs() < 0.01));
}

#[test]
fn a_wait_for_the_loader_is_measured_even_on_rank_0_and_is_in_the_evidence() {
    let run = train(&[Delay { rank: 0, layer: 0, from_s: 0.0, phase: "loader_s" }]);
    let job = run.last();
    assert_eq!(job.suspects[0].cause, Cause::Input);
    assert!(job.summary.contains("rank 0 waits 200 ms for its DataLoader; its peers, 1 ms"));
    let evidence = run.engine.evidence(&job.key).unwrap();
    assert_eq!(evidence.memory.verdict(evidence.batches()).unwrap().summary, job.summary);
}

#[test]
fn a_rank_that_collects_saves_or_may_be_logging_is_not_accused() {
    let logging = Delay { rank: 0, layer: 0, from_s: 0.0, phase: "unknown" };
    let [collecting, saving] =
        ["collection_s", "checkpoint_s"].map(|phase| Delay { phase, ..IN_MID_STEP });
    for delay in [logging, collecting, saving] {
        let run = train(&[delay]);
        assert!(run.accused().is_empty(), "{}", delay.phase);
        run.keeps(Verdict::Workload, 90.0, 120.0);
    }
}

#[test]
fn a_suspects_neighbour_needs_evidence_of_its_own() {
    let run = train(&[IN_MID_STEP, Delay { rank: 2, from_s: 110.0, ..IN_MID_STEP }]);
    assert_eq!(run.last().suspects[0].ranks, [1]);
}

#[test]
fn a_rank_that_is_seen_to_work_may_stay_away_four_times_as_long() {
    for (busy, hung_s) in [(false, 190.0), (true, 550.0)] {
        let note = json!({"stack": "a.py:2 in inner\nb.py:1 in outer", "busy": busy});
        let run = stop([Some(8), None, Some(8), Some(8)], note);
        run.keeps(Verdict::Unknown, 80.0, hung_s - 20.0);
        run.keeps(Verdict::Hung, hung_s, 600.0);
        let stacks = run.last().stacks.iter().map(|stack| (stack.rank, stack.frames.join(" < ")));
        assert_eq!(Vec::from_iter(stacks), [(1, "a.py:2 in inner < b.py:1 in outer".into())]);
    }
}

#[test]
fn a_call_that_times_out_is_a_hang_at_once() {
    stop([Some(8), None, Some(8), Some(8)], json!({"failed": true})).keeps(
        Verdict::Hung,
        70.0,
        90.0,
    );
}

#[test]
fn a_call_of_another_size_is_a_mismatch() {
    let run = stop([Some(8), Some(8), Some(16), Some(8)], json!({}));
    run.keeps(Verdict::Hung, 70.0, 600.0);
    assert!(run.last().summary.contains("rank 2 on node called it with 16 bytes, not 8,"));
}
