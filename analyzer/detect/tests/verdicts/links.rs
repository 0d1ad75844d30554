//! Slow links that no counter shows.

use crate::{job, timings_only};
use laggard_detect::result::{Cause, Verdict};
use laggard_simulator::{Fault, FaultKind, LookAlike, Shape, Sharding, Spec, true_slowdown};

fn slow_link(host: usize, onset_s: f64) -> [Fault; 1] {
    [Fault::new(host, FaultKind::SilentLink, 0.4, onset_s)]
}

#[test]
fn the_one_host_that_all_slow_groups_share_is_named() {
    let sharding = Sharding { layers: 8, accumulation: 1, clips_gradients: false };
    for shape in [Shape::Pipeline { stages: 4 }, Shape::Hybrid { shard_hosts: 4, sharding }] {
        let spec = Spec { shape, step_s: 2.0, transfer_share: 0.3, ..job(16, &slow_link(4, 80.0)) };
        let cost = true_slowdown(&spec, 4, 80.0, 200.0);
        let run = timings_only(spec, 200);
        run.keeps(Verdict::Straggler, 140.0, 200.0);
        let suspect = &run.last().suspects[0];
        assert_eq!((run.accused(), suspect.cause), (vec!["node-4"], Cause::Network));
        assert!((suspect.job_slowdown.unwrap() - cost).abs() < 0.03, "{cost}: {suspect:#?}");
    }
}

#[test]
fn it_is_named_without_a_healthy_past_too() {
    let spec =
        Spec { shape: Shape::Pipeline { stages: 4 }, step_s: 2.0, ..job(16, &slow_link(4, 0.0)) };
    assert_eq!(timings_only(spec, 100).accused(), ["node-4"]);
}

#[test]
fn one_slow_group_lists_the_hosts_that_it_could_be() {
    let sharding = Sharding { layers: 8, accumulation: 1, clips_gradients: false };
    let run = timings_only(
        Spec { shape: Shape::Fsdp(sharding), transfer_share: 0.4, ..job(3, &slow_link(1, 80.0)) },
        200,
    );
    run.keeps(Verdict::Network, 140.0, 200.0);
    assert!(
        run.accused().is_empty() && run.last().summary.contains("node-0, node-1, node-2"),
        "{:#?}",
        run.last()
    );
    assert_eq!(run.last().why("node-1").rule, "link_not_placed");
}

#[test]
fn receives_that_find_their_data_waiting_make_no_other_pair_look_slow() {
    for seed in 0..4 {
        let spec = Spec {
            shape: Shape::Pipeline { stages: 2 },
            step_s: 6.0,
            seed,
            ..job(6, &slow_link(2, 0.0))
        };
        let run = timings_only(spec, 900);
        assert!(run.accused().iter().all(|&host| host == "node-2"), "{:?}", run.accused());
    }
}

#[test]
fn two_hosts_under_a_switch_that_is_just_busy_enough_do_not_pass_for_one() {
    for (seed, size) in (0..30).zip([0.11, 0.12, 0.13].into_iter().cycle()) {
        let spec = Spec {
            shape: Shape::Tensor { width: 2 },
            look_alikes: vec![LookAlike::BusySwitch { onset_s: 60.0, size }],
            gpus_per_host: 1,
            hosts_per_switch: 2,
            step_s: 2.7,
            transfer_share: 0.26,
            seed,
            ..job(4, &[])
        };
        assert_eq!(timings_only(spec, 300).accused(), [""; 0], "seed {seed}");
    }
}
