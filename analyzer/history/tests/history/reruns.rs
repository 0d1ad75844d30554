use laggard_history::rerun::{EarlierRun, Pace, RerunOutcome, StepPart, compare};

fn pace(compute_s: f64, transfers_s: f64) -> Pace {
    Pace {
        work: "one model on 4 hosts".into(),
        has_timings: true,
        step_s: compute_s + transfers_s,
        compute_s: Some(compute_s),
        step_bytes: Some(1e9),
        step_cycles: Some(700.0),
    }
}

fn judged(own: Pace, earlier: &[Pace]) -> Option<(RerunOutcome, Option<StepPart>)> {
    let earlier = Vec::from_iter(earlier.iter().map(|it| (EarlierRun::default(), it.clone())));
    compare(&own, &earlier).map(|rerun| (rerun.outcome, rerun.part))
}

#[test]
fn a_slower_run_says_where_its_time_went() {
    let usual = [pace(0.8, 0.2)];
    assert_eq!(
        judged(pace(1.1, 0.2), &usual),
        Some((RerunOutcome::Slower, Some(StepPart::Compute)))
    );
    assert_eq!(
        judged(pace(0.8, 0.5), &usual),
        Some((RerunOutcome::Slower, Some(StepPart::Transfers)))
    );
    assert_eq!(
        judged(pace(0.92, 0.38), &usual),
        Some((RerunOutcome::Slower, Some(StepPart::Both)))
    );
    assert_eq!(judged(pace(0.85, 0.2), &usual), Some((RerunOutcome::Alike, None)));
    assert_eq!(judged(pace(0.5, 0.2), &usual), Some((RerunOutcome::Alike, None)));
}

#[test]
fn another_batch_model_or_gpu_is_other_work() {
    let (usual, slower) = ([pace(0.8, 0.2)], pace(1.1, 0.2));
    assert_eq!(judged(Pace { step_cycles: Some(950.0), ..slower.clone() }, &usual), None);
    assert_eq!(judged(Pace { step_bytes: Some(1.3e9), ..slower.clone() }, &usual), None);
    assert_eq!(judged(Pace { work: "the same on A100".into(), ..slower }, &usual), None);
}

#[test]
fn what_cannot_be_told_from_more_work_is_not_called_a_slowdown() {
    let blind = |pace| Pace { step_cycles: None, ..pace };
    let outcome = |own, earlier| judged(own, &[earlier]).map(|it| it.0);
    assert_eq!(
        outcome(blind(pace(1.1, 0.2)), pace(0.8, 0.2)),
        Some(RerunOutcome::SlowerOrMoreWork)
    );
    assert_eq!(outcome(blind(pace(0.8, 0.5)), blind(pace(0.8, 0.2))), Some(RerunOutcome::Slower));
    let sizeless = Pace { step_bytes: None, ..pace(0.8, 0.5) };
    assert_eq!(outcome(sizeless, pace(0.8, 0.2)), Some(RerunOutcome::SlowerOrMoreWork));
    let untimed = |pace| Pace { has_timings: false, ..blind(pace) };
    assert_eq!(outcome(untimed(pace(1.1, 0.2)), untimed(pace(0.8, 0.2))), None);
}

#[test]
fn work_whose_runs_always_differ_needs_a_larger_slowdown() {
    let earlier = [0.7, 0.8, 0.9, 1.0, 0.6].map(|compute_s| pace(compute_s, 0.2));
    assert_eq!(judged(pace(1.05, 0.2), &earlier).unwrap().0, RerunOutcome::Alike);
    assert_eq!(judged(pace(1.6, 0.2), &earlier).unwrap().0, RerunOutcome::Slower);
}
