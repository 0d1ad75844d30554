//! Jobs that start again, on other hosts or on fewer.

use crate::{job, judge, play, slow_gpu};
use laggard_detect::result::Verdict;
use laggard_simulator::{Job, LookAlike, Shape, Spec};

#[test]
fn the_survivors_of_an_elastic_restart_are_not_compared_with_the_departed() {
    for (shape, keeps_batch) in [(Shape::Data, true), (Shape::Data, false), (Shape::Overlap, true)]
    {
        let look_alikes = vec![LookAlike::ElasticRestart { at_s: 100.0, hosts: 2, keeps_batch }];
        let run = play(Spec { shape, look_alikes, ..job(4, &[]) }, 400);
        assert_eq!((run.accused(), run.last().host_count), (vec![], 2), "{shape:?}");
        run.keeps(Verdict::Healthy, 240.0, 400.0);
    }
}

/// Rank 5 is slow on `node-2`. The next attempt has `spare` in that host's place.
fn moved(second_fault: laggard_simulator::Fault) -> crate::Run {
    let first = job(6, &[slow_gpu(2, 0.25, 0.0)]);
    let mut second =
        Spec { attempt: 1, start_s: 1000.0, faults: vec![second_fault], ..first.clone() };
    second.hosts[2] = "spare".into();
    let (mut first, mut second) = (Job::new(first), Job::new(second));
    judge(1300, |now_s| match now_s {
        ..=100.0 => first.advance(now_s),
        ..=1000.0 => Vec::new(),
        _ => second.advance(now_s),
    })
}

#[test]
fn slowness_that_follows_a_rank_is_not_its_new_hosts() {
    let run = moved(slow_gpu(2, 0.25, 0.0));
    run.keeps(Verdict::Workload, 1040.0, 1300.0);
    assert_eq!((run.accused(), &*run.last().why("spare").rule), (vec!["node-2"], "follows_rank"));
}

#[test]
fn the_new_host_is_named_if_it_was_fast_at_first() {
    assert_eq!(moved(slow_gpu(2, 0.25, 100.0)).accused(), ["node-2", "spare"]);
}
