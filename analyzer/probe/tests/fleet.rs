//! Whole runs on simulated hosts.

use laggard_probe::*;
use rand::seq::index::sample;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use rand_distr::StandardNormal;
use std::collections::{BTreeMap, BTreeSet};

/// How sound devices differ from each other, and one slice of time from the next.
const SPREAD: f64 = 0.015;
const NOISE: f64 = 0.01;
const NOBODY: [usize; 0] = [];

struct Fleet {
    random: StdRng,
    logs: Vec<HostLog>,
    /// By host, test and device.
    speeds: BTreeMap<(usize, Test, usize), f64>,
    noise: BTreeMap<usize, f64>,
    wrong: BTreeSet<(usize, usize)>,
    /// The host that hangs, and the step in which it does.
    hang: Option<(usize, usize)>,
    steps: Vec<Step>,
}

impl Fleet {
    fn new(hosts: usize, devices: usize, seed: u64) -> Fleet {
        let mut random = StdRng::seed_from_u64(seed);
        let log = |number| HostLog {
            host: format!("n{number}"),
            setup: Setup { is_gpu: true, device_count: devices, ..Setup::default() },
            devices: Vec::from_iter(
                (0..devices)
                    .map(|it| Device { port: Some(format!("mlx5_{it}")), ..Device::default() }),
            ),
            ..HostLog::default()
        };
        let mut speeds = BTreeMap::new();
        for (host, device) in (0..hosts).flat_map(|host| (0..devices).map(move |it| (host, it))) {
            for &test in Test::ALL {
                let luck: f64 = random.sample(StandardNormal);
                speeds.insert((host, test, device), 1e11 * (1.0 + SPREAD * luck));
            }
        }
        let (noise, wrong, hang, steps) = Default::default();
        Fleet { random, logs: (0..hosts).map(log).collect(), speeds, noise, wrong, hang, steps }
    }

    fn scale(&mut self, host: usize, test: Test, device: usize, factor: f64) -> &mut Fleet {
        *self.speeds.get_mut(&(host, test, device)).unwrap() *= factor;
        self
    }

    fn rate(
        &mut self,
        (host, partner): (usize, Option<usize>),
        test: Test,
        device: usize,
    ) -> Option<Rate> {
        let ends = || [host].into_iter().chain(partner);
        let speed = ends().map(|end| self.speeds[&(end, test, device)]).fold(f64::MAX, f64::min);
        let noise = ends().filter_map(|end| self.noise.get(&end).copied()).fold(NOISE, f64::max);
        let mut slice = || speed * (noise * self.random.sample::<f64, _>(StandardNormal)).exp();
        let rate = Rate::of_slices(&[(); 8].map(|()| slice()));
        rate.filter(|_| ends().all(|end| self.logs[end].is_live()))
    }

    fn run(&mut self) -> Vec<HostResult> {
        self.steps.clear();
        self.logs.iter_mut().for_each(|log| log.readings.clear());
        while let Some(step) = next_step(&self.logs, false) {
            let Step { test, round, .. } = step;
            assert_eq!(
                BTreeSet::from_iter(step.hosts.iter().map(|it| it.0)).len(),
                step.hosts.len()
            );
            if let Some((host, _)) = self.hang.filter(|it| it.1 == self.steps.len()) {
                self.logs[host].trouble = Some((Trouble::Hung, "hung".into()));
            }
            for &(host, partner) in
                step.hosts.iter().filter(|it| it.1.is_none_or(|other| it.0 < other))
            {
                let devices =
                    if test == Test::Collective { 1 } else { self.logs[host].devices.len() };
                for device in 0..devices {
                    let rate = self.rate((host, partner), test, device);
                    let wrong = self.wrong.contains(&(host, device)).into();
                    for (end, partner) in
                        [(host, partner)].into_iter().chain(partner.map(|it| (it, Some(host))))
                    {
                        let log = &mut self.logs[end];
                        log.readings.extend(log.is_live().then_some(Reading {
                            test,
                            round,
                            device,
                            rate,
                            wrong,
                            partner,
                        }));
                    }
                }
            }
            self.steps.push(step);
        }
        judge(&self.logs)
    }

    /// Runs, and has each host remember it and the runs in `earlier`.
    fn run_and_remember(&mut self, earlier: &mut Vec<Vec<HostResult>>) -> Vec<HostResult> {
        earlier.insert(0, self.run());
        for (number, log) in self.logs.iter_mut().enumerate() {
            log.remember(&Vec::from_iter(earlier.iter().map(|run| run[number].clone())));
        }
        earlier[0].clone()
    }

    fn link_rounds(&self) -> usize {
        self.steps.iter().filter(|step| step.test == Test::Link).count()
    }
}

/// Each slow measurement's host, test and device.
fn slow(results: &[HostResult]) -> Vec<(usize, Test, usize)> {
    let of_host = |(host, result): (usize, &HostResult)| {
        let slow = result.measurements.iter().filter(|it| it.outcome == Outcome::Slow);
        Vec::from_iter(slow.map(|it| (host, it.test, it.device)))
    };
    results.iter().enumerate().flat_map(of_host).collect()
}

fn with(results: &[HostResult], holds: impl Fn(&HostResult) -> bool) -> Vec<usize> {
    (0..results.len()).filter(|&host| holds(&results[host])).collect()
}

fn not_passed(results: &[HostResult]) -> Vec<usize> {
    with(results, |it| it.result != Outcome::Pass)
}

#[test]
fn among_4096_hosts_each_slow_port_is_found_in_a_few_rounds() {
    let mut fleet = Fleet::new(4096, 8, 1);
    // One host in twenty, and a whole rack whose members have only each other as neighbours.
    let scattered = sample(&mut fleet.random, 4096, 200).into_iter().map(|host| (host, host % 8));
    let planted = BTreeMap::from_iter(scattered.chain((64..96).map(|host| (host, 3))));
    planted.iter().for_each(|(&host, &rail)| _ = fleet.scale(host, Test::Link, rail, 0.5));
    let results = fleet.run();
    assert_eq!(
        slow(&results),
        Vec::from_iter(planted.iter().map(|(&host, &rail)| (host, Test::Link, rail)))
    );
    assert_eq!(with(&results, |it| it.is_named), Vec::from_iter(planted.keys().copied()));
    assert!(
        results[64].findings[0].starts_with("The link of GPU 3, port mlx5_3, is "),
        "{:?}",
        results[64]
    );
    let (unknown, seconds) = (
        with(&results, |it| it.result == Outcome::Unknown),
        fleet.steps.iter().map(|it| it.seconds),
    );
    println!(
        "{} rounds of links, {} unknown, {} s of load",
        fleet.link_rounds(),
        unknown.len(),
        seconds.clone().sum::<f64>()
    );
    assert!(fleet.link_rounds() <= 6 && unknown.len() < 10 && seconds.sum::<f64>() < 70.0);
}

#[test]
fn a_slow_link_is_resolved_wherever_it_is_in_a_fleet_of_any_size() {
    for (hosts, bad) in (3..=12).flat_map(|hosts| (0..hosts).map(move |bad| (hosts, bad))) {
        let results = Fleet::new(hosts, 2, bad as u64).scale(bad, Test::Link, 1, 0.5).run();
        assert_eq!(
            (slow(&results), not_passed(&results)),
            (vec![(bad, Test::Link, 1)], vec![bad]),
            "{bad} of {hosts}"
        );
    }
}

#[test]
fn sound_fleets_name_nobody() {
    for seed in 0..300 {
        let mut fleet = Fleet::new(1 + seed as usize % 20, 8, seed);
        assert_eq!(with(&fleet.run(), |it| it.is_named), NOBODY, "seed {seed}");
    }
}

#[test]
fn however_many_links_are_slow_no_sound_host_is_named() {
    for seed in 0..300 {
        let hosts = 3 + seed as usize % 30;
        let mut fleet = Fleet::new(hosts, 2, seed);
        let count = fleet.random.random_range(1..hosts);
        let planted = sample(&mut fleet.random, hosts, count).into_vec();
        planted.iter().for_each(|&host| _ = fleet.scale(host, Test::Link, host % 2, 0.5));
        assert!(
            with(&fleet.run(), |it| it.is_named).iter().all(|it| planted.contains(it)),
            "seed {seed}"
        );
    }
}

#[test]
fn each_test_names_its_device_and_says_by_how_much() {
    for test in [Test::Matmul, Test::Memory, Test::ToDevice, Test::FromDevice, Test::Collective] {
        let device = if test == Test::Collective { 0 } else { 5 };
        let results = Fleet::new(4, 8, 2).scale(2, test, device, 0.8).run();
        assert_eq!((slow(&results), not_passed(&results)), (vec![(2, test, device)], vec![2]));
        let measured =
            results[2].measurements.iter().find(|it| it.outcome == Outcome::Slow).unwrap();
        assert!((measured.shortfall.unwrap() - 0.2).abs() < 0.05, "{measured:?}");
    }
}

#[test]
fn a_whole_host_is_slow_beside_a_single_sound_one() {
    let mut fleet = Fleet::new(2, 8, 3);
    (0..8).for_each(|device| _ = fleet.scale(0, Test::Matmul, device, 0.8));
    let results = fleet.run();
    assert_eq!((slow(&results).len(), not_passed(&results)), (8, vec![0]));
}

#[test]
fn two_hosts_cannot_tell_whose_link_is_slow() {
    let (mut fleet, mut earlier) = (Fleet::new(2, 2, 4), Vec::new());
    assert_eq!(fleet.run_and_remember(&mut earlier)[0].not_compared, [Test::Link]);
    assert!(fleet.run_and_remember(&mut earlier)[0].has_passed(Test::Link));
    let results = fleet.scale(0, Test::Link, 1, 0.5).run();
    assert_eq!((slow(&results), not_passed(&results)), (vec![], vec![0, 1]));
}

#[test]
fn noise_gives_unknown() {
    for seed in 0..50 {
        let mut fleet = Fleet::new(8, 1, seed);
        fleet.noise.insert(3, 0.4);
        let results = fleet.run();
        assert_eq!((results[3].result, slow(&results)), (Outcome::Unknown, vec![]), "seed {seed}");
    }
}

#[test]
fn a_host_that_hangs_at_any_step_is_named_and_the_rest_pass() {
    for step in 0..7 {
        let mut fleet = Fleet::new(8, 2, 5);
        fleet.hang = Some((4, step));
        let results = fleet.run();
        assert_eq!(
            (with(&results, |it| it.is_named), not_passed(&results)),
            (vec![4], vec![4]),
            "step {step}"
        );
        assert_eq!(
            (results[4].result, results[4].trouble),
            (Outcome::Unknown, Some(Trouble::Hung))
        );
    }
}

#[test]
fn if_most_hosts_crash_none_is_named() {
    let mut fleet = Fleet::new(4, 2, 6);
    fleet.logs[1..]
        .iter_mut()
        .for_each(|log| log.trouble = Some((Trouble::Crashed, "crashed".into())));
    assert_eq!(with(&fleet.run(), |it| it.is_named), NOBODY);
}

#[test]
fn a_port_that_carries_nothing_is_named_but_is_no_measurement() {
    let results = Fleet::new(6, 2, 7).scale(1, Test::Link, 0, 0.0).run();
    assert_eq!((with(&results, |it| it.is_named), not_passed(&results)), (vec![1], vec![1]));
    assert_eq!(
        (results[1].result, results[1].trouble),
        (Outcome::Unknown, Some(Trouble::Unreachable))
    );
}

#[test]
fn another_model_and_a_slot_that_is_slower_by_design_are_not_slow() {
    let mut fleet = Fleet::new(7, 4, 8);
    for host in 0..7 {
        fleet.scale(host, Test::ToDevice, 3, 0.5);
    }
    for host in 4..7 {
        fleet.logs[host].setup.model = "older".into();
        fleet
            .speeds
            .iter_mut()
            .filter(|(key, _)| key.0 == host)
            .for_each(|(_, speed)| *speed /= 2.0);
    }
    assert_eq!(not_passed(&fleet.run()), NOBODY);
}

#[test]
fn a_host_that_lacks_a_device_does_not_pass() {
    let mut fleet = Fleet::new(4, 8, 9);
    fleet.logs[1].devices.pop();
    fleet.logs[1].setup.device_count = 7;
    let results = fleet.run();
    assert_eq!((not_passed(&results), with(&results, |it| it.is_named)), (vec![1], vec![]));
}

#[test]
fn alone_it_is_judged_by_its_earlier_results_and_slow_ones_never_become_normal() {
    let (mut fleet, mut earlier) = (Fleet::new(1, 1, 10), Vec::new());
    assert_eq!(fleet.run_and_remember(&mut earlier)[0].result, Outcome::Unknown);
    assert_eq!(fleet.run_and_remember(&mut earlier)[0].result, Outcome::Pass);
    fleet.scale(0, Test::Matmul, 0, 0.8);
    for _ in 0..5 {
        assert_eq!(slow(&fleet.run_and_remember(&mut earlier)), [(0, Test::Matmul, 0)]);
    }
}

#[test]
fn hosts_that_have_all_slowed_together_are_not_named() {
    let (mut fleet, mut earlier) = (Fleet::new(4, 1, 11), Vec::new());
    // It has always been a little behind.
    fleet.scale(2, Test::Matmul, 0, 0.93);
    (0..2).for_each(|_| drop(fleet.run_and_remember(&mut earlier)));
    (0..4).for_each(|host| _ = fleet.scale(host, Test::Matmul, 0, 0.8));
    for result in fleet.run() {
        assert!(
            !result.is_named && result.findings[0].ends_with("Look for a shared cause."),
            "{result:?}"
        );
    }
}

#[test]
fn wrong_results_count_only_where_other_devices_are_right() {
    let mut fleet = Fleet::new(2, 4, 12);
    fleet.wrong.insert((1, 2));
    assert_eq!(slow(&fleet.run()), [(1, Test::EqualResults, 2)]);
    fleet.wrong.extend((0..4).flat_map(|device| [(0, device), (1, device)]));
    let results = fleet.run();
    assert_eq!((slow(&results), not_passed(&results)), (vec![], vec![0, 1]));
}

#[test]
fn rounds_that_are_each_too_noisy_add_up_to_a_pass() {
    let passes = |&seed: &u64| {
        let mut fleet = Fleet::new(3, 1, seed);
        fleet.noise.extend((0..3).map(|host| (host, 0.09)));
        fleet.run()[0].has_passed(Test::Memory)
    };
    let count = (0..200).filter(passes).count();
    assert!(count >= 180, "{count}");
}

#[test]
fn a_noisy_device_that_is_15_percent_slow_seldom_passes() {
    let passes = |&seed: &u64| {
        let mut fleet = Fleet::new(3, 1, seed);
        fleet.noise.extend((0..3).map(|host| (host, 0.09)));
        fleet.scale(0, Test::Memory, 0, 0.85).run()[0].has_passed(Test::Memory)
    };
    let count = (0..200).filter(passes).count();
    assert!(count <= 4, "{count}");
}

#[test]
fn where_most_are_slow_they_do_not_pass() {
    let mut fleet = Fleet::new(5, 1, 13);
    (0..4).for_each(|host| _ = fleet.scale(host, Test::Matmul, 0, 0.7));
    assert_eq!(not_passed(&fleet.run()), [0, 1, 2, 3]);
}

#[test]
fn a_device_that_is_plainly_but_only_8_percent_behind_is_unknown() {
    let mut fleet = Fleet::new(8, 1, 14);
    fleet.speeds.values_mut().for_each(|speed| *speed = 1e11);
    let results = fleet.scale(2, Test::Matmul, 0, 0.92).run();
    assert_eq!((slow(&results), not_passed(&results)), (vec![], vec![2]));
}

#[test]
fn two_slow_rounds_do_not_count_if_a_noisy_third_is_quick() {
    let mut fleet = Fleet::new(4, 1, 15);
    for (host, log) in fleet.logs.iter_mut().enumerate() {
        let rounds =
            if host == 0 { [(85.0, 0.02), (97.0, 0.2), (85.0, 0.02)] } else { [(100.0, 0.02); 3] };
        for (round, (per_s, margin)) in rounds.into_iter().enumerate() {
            log.readings.push(Reading {
                round,
                rate: Some(Rate { per_s, margin }),
                ..Reading::default()
            });
        }
    }
    assert_eq!(slow(&judge(&fleet.logs)), []);
}
