use laggard_history::slow_gpus::{MARGIN, counts, judge};
use rand::SeedableRng;
use rand::rngs::StdRng;
use rand_distr::{Cauchy, Distribution, Normal};

/// The share of `gpus` that are listed after `jobs` jobs.
fn listed(gpus: u32, jobs: usize, standing: impl Distribution<f64>) -> f64 {
    let mut rng = StdRng::seed_from_u64(jobs as u64);
    let mut is_listed =
        || judge("GPU-a", &Vec::from_iter((0..jobs).map(|_| standing.sample(&mut rng))));
    (0..gpus).filter(|_| is_listed().is_some()).count() as f64 / f64::from(gpus)
}

#[test]
fn a_gpu_at_the_margin_is_listed_once_in_a_thousand_at_most_whatever_the_noise() {
    const GPUS: u32 = 40_000;
    // Three standard errors of the count itself.
    let most = 1e-3 + 3.0 * (1e-3 / f64::from(GPUS)).sqrt();
    for jobs in [10, 14, 20, 24] {
        let rates = [
            listed(GPUS, jobs, Normal::new(MARGIN, 0.05).unwrap()),
            listed(GPUS, jobs, Cauchy::new(MARGIN, 0.02).unwrap()),
        ];
        assert!(
            rates.iter().all(|rate| (0.0..=most).contains(rate) && *rate > 0.0),
            "{jobs}: {rates:?}"
        );
    }
    assert_eq!(listed(GPUS, 20, Normal::new(0.0, 0.01).unwrap()), 0.0);
}

#[test]
fn a_gpu_that_is_two_percent_slow_in_twenty_jobs_is_listed() {
    let rate = listed(2000, 20, Normal::new(0.02, 0.005).unwrap());
    assert!(rate > 0.98, "{rate}");
}

#[test]
fn a_few_bad_jobs_are_not_enough_and_a_mended_gpu_leaves_the_list() {
    assert_eq!(judge("GPU-a", &[0.5; 9]), None);
    assert_eq!(judge("GPU-a", &[[0.0; 6].as_slice(), &[0.02; 100]].concat()), None);
    assert_eq!(judge("GPU-a", &[]), None);
}

#[test]
fn a_job_counts_if_most_of_its_gpus_are_alike_however_slow_one_is() {
    assert!(counts([0.3, 0.002, -0.004, 0.0]) && !counts([0.02, -0.015, 0.01, 0.0]) && !counts([]));
}
