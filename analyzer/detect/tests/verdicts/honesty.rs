//! What the answer says when it cannot see, and why it names nobody.

use crate::{job, judge, play, slow_gpu, timings_only};
use laggard_detect::result::Verdict;
use laggard_simulator::{Job, LookAlike, Spec};

#[test]
fn a_suspect_whose_agent_goes_silent_leaves_the_job_unknown() {
    let mut job = Job::new(job(6, &[slow_gpu(3, 0.3, 60.0)]));
    let run = judge(400, |now_s| {
        let mut batches = job.advance(now_s);
        batches.retain(|batch| now_s < 150.0 || batch.host.name != "node-3");
        batches
    });
    run.keeps(Verdict::Straggler, 100.0, 170.0);
    run.keeps(Verdict::Unknown, 180.0, 400.0);
    assert!(run.last().summary.contains("node-3") && run.last().warnings[0].contains("node-3"));
    assert_eq!(run.last().why("node-3").rule, "no_data");
}

#[test]
fn a_few_long_steps_are_unknown_until_a_straggler_would_have_shown() {
    let run = timings_only(Spec { step_s: 30.0, ..job(6, &[]) }, 600);
    run.keeps(Verdict::Unknown, 10.0, 150.0);
    run.keeps(Verdict::Healthy, 400.0, 600.0);
}

#[test]
fn ranks_that_send_nothing_leave_the_job_unknown() {
    let mut job = Job::new(job(6, &[]));
    let run = judge(100, |now_s| {
        let mut batches = job.advance(now_s).split_off(2);
        let ranks = batches.iter_mut().flat_map(|batch| &mut batch.reports[0].jobs[0].ranks);
        ranks.flat_map(|rank| &mut rank.tracks).for_each(|track| track.group_size = Some(12));
        batches
    });
    run.keeps(Verdict::Unknown, 10.0, 100.0);
    assert!(run.last().warnings.concat().contains("4 ranks"), "{:?}", run.last().warnings);
}

#[test]
fn each_host_that_is_not_named_has_the_rule_that_decided() {
    let rule = |spec: Spec| timings_only(spec, 300).last().why("node-3").rule;
    assert_eq!(rule(job(8, &[])), "like_its_peers");
    assert_eq!(rule(job(8, &[slow_gpu(3, 0.034, 0.0)])), "under_min_excess");
    assert_eq!(
        rule(Spec { transfer_share: 0.7, ..job(8, &[slow_gpu(3, 0.08, 60.0)]) }),
        "costs_too_little"
    );
    let old_fleet = vec![LookAlike::OldFleet(0.03)];
    let run = timings_only(Spec { look_alikes: old_fleet, ..job(32, &[]) }, 100);
    assert!(run.last().not_named.iter().any(|host| host.rule == "within_fleet_spread"));
    let three = [1, 3, 5].map(|host| slow_gpu(host, 0.3, 60.0));
    assert_eq!(rule(job(12, &three)), "shared_incident");
}

#[test]
fn on_one_host_the_headline_names_the_rank_and_gpu_and_advises_no_move() {
    let run = play(Spec { gpus_per_host: 8, ..job(1, &[slow_gpu(0, 0.25, 30.0)]) }, 90);
    assert!(
        run.last().summary.starts_with("Rank 1 on GPU 1 of node-0 computes"),
        "{:#?}",
        run.last()
    );
    assert!(!run.last().next_step.contains("migration") && !run.last().next_step.contains("move"));
}
