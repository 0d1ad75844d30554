use laggard_detect::result::{JobResult, Suspect, Verdict};
use laggard_history::{Life, Loss, LossCause, Move, Sighting};
use proptest::prelude::*;

/// A job of 100 GPUs that is 25% slow, and so loses 20 of them, under a verdict that has a loss.
fn seen(time_s: f64, verdict: Verdict, began_s: f64) -> Sighting {
    let (slowdown, step_time_s) = (Some(0.25), Some(1.0));
    let job = JobResult {
        verdict,
        slowdown,
        step_time_s,
        gpu_count: 100,
        last_data_s: time_s,
        ..Default::default()
    };
    Sighting::of(&job, began_s)
}

fn total(losses: &[Loss]) -> f64 {
    losses.iter().map(|loss| loss.gpu_s).sum()
}

#[test]
fn a_hang_costs_every_gpu_from_when_the_calls_stopped() {
    let mut life = Life::new(0.0);
    assert_eq!(life.see(&seen(100.0, Verdict::Healthy, 0.0)), []);
    assert_eq!(life.see(&seen(210.0, Verdict::Unknown, 110.0)), []);
    let losses =
        [220.0, 400.0].map(|time_s| life.see(&seen(time_s, Verdict::Hung, 100.0))).concat();
    assert_eq!((total(&losses), losses[0].cause), (100.0 * 300.0, Some(LossCause::Hung)));
    let spells = life.spells.iter().map(|it| (it.verdict, it.start_s, it.end_s));
    let expected = [
        (Verdict::Healthy, 0.0, 100.0),
        (Verdict::Unknown, 100.0, 210.0),
        (Verdict::Hung, 210.0, 400.0),
    ];
    assert_eq!(Vec::from_iter(spells), expected);
    assert_eq!(life.gravest().unwrap().verdict, Verdict::Hung);
}

#[test]
fn two_suspects_share_one_loss_by_their_costs() {
    let suspect = |host: &str, cost| Suspect {
        host: host.into(),
        job_slowdown: Some(cost),
        ..Default::default()
    };
    let job = JobResult {
        verdict: Verdict::Straggler,
        suspects: vec![suspect("a", 1.0), suspect("b", 0.25)],
        slowdown: Some(1.0),
        gpu_count: 10,
        last_data_s: 100.0,
        ..Default::default()
    };
    let losses = Life::new(0.0).see(&Sighting::of(&job, 0.0));
    let charged = Vec::from_iter(losses.iter().map(|it| (it.host.as_deref().unwrap(), it.gpu_s)));
    assert_eq!(charged, [("a", 400.0), ("b", 100.0)]);
}

#[test]
fn a_move_wins_only_once_it_has_made_up_for_its_restart() {
    // Standing still for 100 s costs 80 s of the slow job's work, which 400 s at a fifth more make up.
    let moved = Move { stopped_s: -100.0, resumed_s: 0.0, speedup: 0.25 };
    let mut life = Life::new(0.0);
    life.see(&seen(390.0, Verdict::Healthy, 0.0));
    assert_eq!(life.count_gain(moved), None);
    life.see(&seen(1400.0, Verdict::Healthy, 0.0));
    assert_eq!(life.count_gain(moved).unwrap().gpu_s.round(), 20.0 * 1000.0);
    assert_eq!(life.count_gain(moved), None);
}

#[test]
fn a_month_of_flapping_stays_small_and_keeps_its_costliest_view_and_all_its_loss() {
    let (mut life, mut time_s, mut lost) = (Life::new(0.0), 0.0, 0.0);
    for turn in 0..4000 {
        let (verdict, began_s) = ([Verdict::Network, Verdict::Healthy][turn % 2], time_s);
        time_s += if turn == 2 { 86_400.0 } else { 600.0 };
        lost += total(&life.see(&seen(time_s, verdict, began_s)));
        if verdict == Verdict::Network {
            assert!(life.number_view(verdict, time_s, 600.0).is_some_and(|number| number <= 64));
        }
    }
    assert!((lost / (20.0 * (1999.0 * 600.0 + 86_400.0)) - 1.0).abs() < 1e-9);
    assert!(life.spells.len() <= 512 && (64..=128).contains(&life.steps().len()));
    let gravest = life.gravest().unwrap();
    assert_eq!((gravest.end_s - gravest.start_s, gravest.view), (86_400.0, Some(2)));
    let rates = life.loss_rates();
    assert!((rates[rates.len() / 2].gpus_lost - 10.0).abs() < 0.5, "{rates:?}");
}

#[test]
fn a_view_that_no_longer_shows_the_start_of_its_incident_replaces_none() {
    let mut life = Life::new(0.0);
    life.see(&seen(2000.0, Verdict::Network, 0.0));
    let mut number = |verdict, time_s| life.number_view(verdict, time_s, 600.0);
    assert_eq!(
        [10.0, 500.0, 700.0].map(|at| number(Verdict::Network, at)),
        [Some(1), Some(1), None]
    );
    assert_eq!(number(Verdict::Hung, 10.0), None);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(19), ..Default::default() })]

    /// Two analyzers look at their own times, write in any order, and repeat themselves.
    #[test]
    fn no_second_is_counted_twice(times in prop::collection::vec(1.0..5000.0f64, 1..80), began_s in 0.0..1000.0f64) {
        let verdict = |time_s| if time_s > began_s + 30.0 { Verdict::Network } else { Verdict::Healthy };
        let mut life = Life::new(0.0);
        let losses = times.iter().chain(&times).flat_map(|&at| life.see(&seen(at, verdict(at), began_s)));
        let lost = total(&Vec::from_iter(losses));
        let end_s = times.iter().copied().fold(0.0, f64::max);
        let expected = if verdict(end_s) == Verdict::Network { 20.0 * (end_s - began_s) } else { 0.0 };
        prop_assert!((lost - expected).abs() < 1e-6 && (life.lost_gpu_s - lost).abs() < 1e-6);
    }
}
