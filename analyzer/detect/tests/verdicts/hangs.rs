use crate::{Run, judge};
use laggard_detect::result::Verdict;
use laggard_telemetry::Summariser;
use laggard_telemetry::report::{Batch, Host};
use laggard_telemetry::sample::{Call, JobRef, Op, Process, ProcessId, Timing, group_id};

const STOP_S: f64 = 100.0;

#[derive(Clone, Copy, PartialEq)]
enum Then {
    /// Rank 2 does not arrive for this many seconds.
    OneIsLate(f64),
    /// Rank 2 broadcasts where the others reduce.
    OneCallsAnother,
    /// Rank 2 never arrives, and after five minutes the job is killed.
    Killed,
    AllExit,
    AgentsDie,
}

/// Four ranks with one-second steps, until [`STOP_S`].
fn run(then: Then) -> Run {
    let mut agents: Vec<Summariser> = (0..4).map(|_| Summariser::default()).collect();
    let pause_s = if let Then::OneIsLate(pause_s) = then { pause_s } else { f64::INFINITY };
    judge(500, |now_s| {
        let batch = |(rank, agent): (u32, &mut Summariser)| {
            let process = Process { job: JobRef::default(), id: ProcessId::Rank(rank) };
            for end_s in (0..5).rev().map(|ago| now_s - f64::from(ago)) {
                let seq = if end_s < STOP_S { end_s } else { (end_s - pause_s).max(STOP_S) };
                let waits = end_s == STOP_S + pause_s && rank != 2;
                let duration_s = if waits { pause_s + 0.2 } else { 0.2 };
                let timing = match end_s {
                    _ if end_s < STOP_S || end_s >= STOP_S + pause_s => {
                        Timing::Finished { start_s: end_s - duration_s, duration_s }
                    }
                    STOP_S if then == Then::AllExit => {
                        agent.end_process(&process);
                        continue;
                    }
                    _ if then == Then::Killed && end_s >= STOP_S + 300.0 => {
                        agent.end_process(&process);
                        continue;
                    }
                    STOP_S if rank != 2 || then == Then::OneCallsAnother => {
                        Timing::Entered { start_s: end_s - 0.2 }
                    }
                    _ => continue,
                };
                let differs = then == Then::OneCallsAnother && rank == 2 && end_s == STOP_S;
                let op = if differs { Op::Broadcast } else { Op::AllReduce };
                let (group, seq, bytes) = (group_id("dp"), seq as u64, Some(1 << 20));
                agent.name_group("dp");
                agent.call(
                    &process,
                    &Call {
                        group,
                        op,
                        seq,
                        bytes,
                        peer: None,
                        group_rank: None,
                        group_size: None,
                        timing,
                    },
                );
            }
            let host = Host { name: format!("node-{rank}"), ..Host::default() };
            Batch { host, sent_s: now_s, reports: vec![agent.cut(now_s)] }
        };
        let alive = then != Then::AgentsDie || now_s <= STOP_S;
        (0..).zip(&mut agents).map(batch).filter(|_| alive).collect()
    })
}

#[test]
fn the_rank_that_never_arrives_is_named_and_not_accused() {
    let run = run(Then::OneIsLate(f64::INFINITY));
    run.keeps(Verdict::Hung, 230.0, 500.0);
    let missing: Vec<_> =
        run.last().missing_ranks.iter().map(|m| (m.host.as_str(), m.rank)).collect();
    assert_eq!((missing, run.accused()), (vec![("node-2", Some(2))], vec![]));
}

#[test]
fn a_long_checkpoint_a_finished_job_and_dead_agents_are_no_hang() {
    for then in [Then::OneIsLate(108.0), Then::AllExit, Then::AgentsDie] {
        let run = run(then);
        run.keeps(Verdict::Healthy, 30.0, 90.0);
        assert!(
            run.results
                .iter()
                .all(|(_, job)| job.verdict != Verdict::Hung && job.suspects.is_empty())
        );
    }
}

#[test]
fn a_hang_says_what_it_waits_in_and_tells_an_absent_rank_from_one_in_another_call() {
    let waits = "3 ranks wait in all_reduce number 100 of group dp; rank 2 on node-2";
    let absent = run(Then::OneIsLate(f64::INFINITY));
    assert!(
        absent.last().summary.ends_with(&format!("{waits} never arrived.")),
        "{:#?}",
        absent.last()
    );
    let other = run(Then::OneCallsAnother);
    other.keeps(Verdict::Hung, 120.0, 500.0);
    let job = other.last();
    assert!(
        job.summary.ends_with(&format!("{waits} called broadcast number 100 instead.")),
        "{job:#?}"
    );
    assert_eq!(job.missing_ranks.iter().map(|it| it.rank).collect::<Vec<_>>(), [Some(2)]);
}

#[test]
fn a_job_that_is_killed_while_it_hangs_stays_hung() {
    let run = run(Then::Killed);
    run.keeps(Verdict::Hung, 230.0, 500.0);
    assert!(run.results.last().unwrap().0 >= 400.0);
    assert_eq!(run.last().missing_ranks[0].host, "node-2");
}

#[test]
fn a_hang_began_when_the_calls_stopped_and_not_when_it_was_named() {
    let run = run(Then::OneIsLate(f64::INFINITY));
    let began_s = run.engine.began_s(run.last());
    assert!(run.last().since_s > STOP_S + 100.0 && (began_s - STOP_S).abs() < 6.0, "{began_s}");
}
