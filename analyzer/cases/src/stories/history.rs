//! The history in the store.

use super::*;
use crate::Hardware;
use crate::history::*;
use crate::notices::Notice;
use laggard_detect::result::{JobKey, Verdict};
use laggard_detect::view::HeatMap;
use laggard_history::rerun::{Pace, RerunOutcome};
use laggard_history::{LossCause, Sighting, Survey, Surveyed};
use serde_json::json;

const HOUR_S: f64 = 3600.0;
const GPUS: usize = 32;

/// A healthy run that is seen every minute. Each host is given as its name and its GPU's.
fn run(id: &str, start_s: f64, hours: f64, hosts: &[(&str, &str)]) -> Update {
    let pace = Pace {
        work: id.trim_end_matches(char::is_numeric).into(),
        has_timings: true,
        step_s: 1.0,
        compute_s: Some(0.8),
        step_bytes: Some(1e9),
        step_cycles: Some(700.0),
    };
    let seen = |minute: u32| Sighting {
        first_data_s: start_s,
        time_s: start_s + 60.0 * f64::from(minute),
        verdict: Verdict::Healthy,
        step_s: Some(1.0),
        host_count: hosts.len(),
        gpu_count: GPUS,
        pace: Some(pace.clone()),
        ..Sighting::default()
    };
    let end_s = start_s + hours * HOUR_S;
    let hardware =
        |gpu: &str| Hardware { gpu_uuids: vec![format!("GPU-{gpu}")], ..Hardware::default() };
    Update {
        key: JobKey { cluster: "default".into(), id: id.into(), attempt: 0 },
        sightings: (1..=(hours * 60.0) as u32).map(seen).collect(),
        survey: Some(Survey {
            hosts: hosts.iter().map(|(host, _)| (host.to_string(), Surveyed::default())).collect(),
            heat_map: Some(HeatMap { start_s, end_s, ..HeatMap::default() }),
        }),
        hardware: hosts.iter().map(|(host, gpu)| (host.to_string(), hardware(gpu))).collect(),
        view: Some(NewView {
            time_s: end_s,
            of_incident: None,
            is_last: true,
            body: pack(&json!({"of": id})).unwrap(),
        }),
    }
}

/// Eight of its GPUs are lost from `after_s` on, to `host` if that is given.
fn losing(mut run: Update, verdict: Verdict, after_s: f64, host: Option<&str>) -> Update {
    for seen in run.sightings.iter_mut().filter(|it| it.time_s > it.first_data_s + after_s) {
        (seen.verdict, seen.gpus_lost, seen.began_s) = (verdict, 8.0, seen.first_data_s + after_s);
        seen.named = Vec::from_iter(host.map(String::from));
        seen.shares = Vec::from_iter(host.map(|host| (host.into(), 1.0)));
    }
    run.view.iter_mut().for_each(|view| view.of_incident = Some(verdict));
    run
}

impl Story {
    fn hours_ago(&self, hours: f64) -> f64 {
        self.world().now_s - hours * HOUR_S
    }

    async fn remember(&self, updates: &[Update]) {
        let history = self.cases.history();
        history.hear(&[("default".into(), 4)].into()).await.unwrap();
        for update in updates {
            history.save(std::slice::from_ref(update)).await.unwrap();
        }
        history.review().await.unwrap();
    }

    async fn report_since(&self, hours: f64) -> LossReport {
        let query = ReportQuery { since_s: Some(self.hours_ago(hours)), ..ReportQuery::default() };
        self.cases.history().report(&query).await.unwrap()
    }

    async fn search(&self, find: &str) -> Found {
        let query = SearchQuery { since_s: Some(0.0), find: find.into(), ..SearchQuery::default() };
        self.cases.history().search(&query).await.unwrap()
    }

    async fn record_of(&self, host: &str) -> HostRecord {
        let query = HostQuery { host: host.into(), ..HostQuery::default() };
        self.cases.history().host(&query, None).await.unwrap().unwrap()
    }

    async fn past_run(&self, id: &str) -> Option<(PastRun, Vec<KeptView>)> {
        self.cases
            .history()
            .job(&RunQuery { id: Some(id.into()), ..RunQuery::default() }, false)
            .await
            .unwrap()
    }
}

fn rounded(lost: &Lost) -> Vec<f64> {
    lost.values().map(|hours| (hours * 1e6).round() / 1e6).collect()
}

#[tokio::test]
async fn the_report_and_the_counters_agree_and_a_restart_or_a_replica_counts_nothing_twice() {
    let mut story = Story::new(automatic()).await;
    let (ago, hosts) = (|hours| story.hours_ago(hours), [("n1", "a"), ("n2", "b")]);
    let updates = [
        losing(run("a", ago(30.0), 4.0, &hosts), Verdict::Straggler, HOUR_S, Some("n1")),
        losing(run("b", ago(20.0), 9.0, &hosts), Verdict::Straggler, 0.0, Some("n2")),
        losing(
            run("c", ago(10.0), 1.0, &[("renamed", "a")]),
            Verdict::Straggler,
            0.0,
            Some("renamed"),
        ),
        losing(run("d", ago(8.0), 2.0, &hosts), Verdict::Network, 0.0, None),
        losing(run("e", ago(5.0), 1.0, &hosts), Verdict::Hung, 1800.0, None),
        losing(run("f", ago(3.3), 3.0, &hosts), Verdict::Workload, 0.0, None),
    ];
    let first_part =
        |update: &Update| Update { sightings: update.sightings[..45].into(), ..update.clone() };
    story.remember(&updates.each_ref().map(first_part)).await;
    story.restart().await;
    if story.location.is_shared() {
        let replica = analyzer(&story.world, &story.config, &story.location);
        tokio::try_join!(replica.history().save(&updates), story.cases.history().save(&updates))
            .unwrap();
    }
    story.remember(&updates).await;
    story.remember(&updates[..3]).await;

    let report = story.report_since(48.0).await;
    assert_eq!(rounded(&report.lost_gpu_hours), [104.0, 0.0, 16.0, 4.0, 24.0]);
    assert_eq!((report.gpu_hours.round(), report.periods.len()), (640.0, 48));
    let in_periods: f64 = report.periods.iter().flat_map(|it| it.lost_gpu_hours.values()).sum();
    assert_eq!((in_periods.round(), &*report.jobs[0].key.id), (148.0, "b"));
    assert_eq!(rounded(&report.jobs[0].lost_gpu_hours), [72.0, 0.0, 0.0, 0.0, 0.0]);
    let offenders = Vec::from_iter(
        report.hosts.iter().map(|it| (&*it.host, it.jobs, it.lost_gpu_hours.round())),
    );
    assert_eq!(offenders, [("n1", 2, 32.0), ("n2", 1, 72.0)]);
    let totals = &story.cases.history().status().await.unwrap().totals["default"];
    let counted =
        LossCause::ALL.iter().map(|&cause| (cause, totals[&Some(cause)] / HOUR_S)).collect();
    assert_eq!(rounded(&counted), rounded(&report.lost_gpu_hours));
    // The range cuts a job, and an hour, in two.
    assert_eq!(rounded(&story.report_since(1.55).await.lost_gpu_hours), [0.0, 0.0, 0.0, 0.0, 10.0]);
}

#[tokio::test]
async fn a_past_job_opens_with_its_incident_and_an_id_that_comes_back_is_another_run() {
    let story = Story::new(automatic()).await;
    let slow = losing(
        run("7", story.hours_ago(30.0), 2.0, &[("n1", "a")]),
        Verdict::Straggler,
        HOUR_S,
        Some("n1"),
    );
    story.remember(&[slow]).await;
    let (past, views) = story.past_run("7").await.unwrap();
    let spells = Vec::from_iter(past.run.spells.iter().map(|it| (it.verdict, it.view)));
    assert_eq!(spells, [(Verdict::Healthy, None), (Verdict::Straggler, Some(1))]);
    assert_eq!((views[0].number, &views[0].view["of"], &*past.hosts[0]), (1, &json!("7"), "n1"));

    story.remember(&[run("7", story.hours_ago(3.0), 1.0, &[("n2", "b")])]).await;
    let (past, views) = story.past_run("7").await.unwrap();
    assert_eq!((past.run.run, past.run.verdict, views[0].number), (2, Verdict::Healthy, 0));
    // The verdict that was in force, in a time in which none changed.
    let [since_s, until_s] = [28.6, 28.5].map(|hours| Some(story.hours_ago(hours)));
    let found = story
        .cases
        .history()
        .search(&SearchQuery { since_s, until_s, find: "N1".into() })
        .await
        .unwrap();
    assert_eq!(
        Vec::from_iter(found.runs.iter().flat_map(|run| &run.spells).map(|it| it.verdict)),
        [Verdict::Straggler]
    );
}

#[tokio::test]
async fn any_part_of_a_name_or_an_id_finds_a_job_and_no_character_is_a_wildcard() {
    let story = Story::new(automatic()).await;
    let mut first = run("Élan_50%\0'", story.hours_ago(5.0), 1.0, &[("Gpu-17.example", "abc")]);
    first.hardware.values_mut().for_each(|it| it.instance_id = "8675309".into());
    let names = Vec::from_iter((0..60).map(|number| format!("wide-{number}")));
    let wide = Vec::from_iter(names.iter().map(|name| (&**name, &**name)));
    story.remember(&[first, run("other", story.hours_ago(3.0), 1.0, &wide)]).await;
    for (find, runs, hosts) in [
        ("éLAN", &[1][..], 0),
        ("u-17.", &[1], 1),
        ("7530", &[1], 1),
        ("gpu-abc", &[1], 1),
        ("%", &[1], 0),
        ("o_her", &[], 0),
        ("wide", &[2], 50),
        ("", &[2, 1], 0),
    ] {
        let found = story.search(find).await;
        assert_eq!(
            (Vec::from_iter(found.runs.iter().map(|it| it.run)), found.hosts.len()),
            (runs.into(), hosts),
            "{find}"
        );
    }
}

#[tokio::test]
async fn a_slightly_slow_gpu_is_found_across_names_and_its_replacement_inherits_nothing() {
    let story = Story::new(automatic()).await;
    let job = |number: u32, host: &str, gpu: &str| {
        let mut update = run(
            &format!("job{number}"),
            story.hours_ago(50.0 - f64::from(number)),
            0.1,
            &[(host, gpu), ("n2", "b")],
        );
        for (name, seen) in &mut update.survey.as_mut().unwrap().hosts {
            seen.standings = vec![if name == host {
                (format!("GPU-{gpu}"), 0.02)
            } else {
                ("GPU-b".into(), 0.004)
            }];
        }
        update
    };
    let mut noisy = Vec::from_iter((0..12).map(|number| job(number, "n3", "c")));
    for survey in noisy.iter_mut().filter_map(|update| update.survey.as_mut()) {
        survey.hosts.get_mut("n2").unwrap().standings[0].1 = -0.02;
    }
    noisy.iter_mut().for_each(|update| update.key.id += "-noisy");
    story.remember(&noisy).await;
    // The attempts of one job count once.
    let attempt = |attempt| Update {
        key: JobKey { attempt, ..job(0, "old", "a").key },
        ..job(attempt, "old", "a")
    };
    story.remember(&Vec::from_iter((0..12).map(attempt))).await;
    assert_eq!(story.report_since(99.0).await.slow_gpus, []);

    story
        .remember(&Vec::from_iter(
            (12..31).map(|number| job(number, if number < 20 { "old" } else { "n1" }, "a")),
        ))
        .await;
    let found = story.report_since(99.0).await.slow_gpus;
    let found = Vec::from_iter(
        found.iter().map(|it| (&*it.host, it.gpu_uuid.as_deref(), it.slow_jobs, it.slower)),
    );
    assert_eq!(found, [("n1", Some("GPU-a"), 20, 0.02)]);
    let record = story.record_of("old").await;
    assert_eq!((record.names.len(), record.jobs.len(), record.jobs[0].slower), (2, 31, Some(0.02)));

    story.remember(&[job(40, "n1", "new")]).await;
    let record = story.record_of("n1").await;
    assert_eq!((record.jobs.len(), record.slow_gpus.len(), record.namesakes.len()), (1, 0, 1));
}

#[tokio::test]
async fn two_names_for_one_machine_in_one_job_are_both_kept() {
    let story = Story::new(automatic()).await;
    story.remember(&[run("7", story.hours_ago(2.0), 1.0, &[("n1", "a"), ("n2", "a")])]).await;
    assert_eq!(story.past_run("7").await.unwrap().0.hosts, ["n1", "n2"]);
}

#[tokio::test]
async fn a_slower_rerun_names_its_new_hosts_and_does_not_become_normal() {
    let story = Story::new(automatic()).await;
    let night = |number: u32, hosts: &[(&str, &str)], step_s| {
        let mut update =
            run(&format!("night{number}"), story.hours_ago(20.0 - f64::from(number)), 0.2, hosts);
        let paces = update.sightings.iter_mut().filter_map(|seen| seen.pace.as_mut());
        paces.for_each(|pace| (pace.step_s, pace.compute_s) = (step_s, Some(step_s - 0.2)));
        update
    };
    story
        .remember(&[
            night(0, &[("n1", "a"), ("n2", "b")], 1.0),
            run("day", story.hours_ago(19.5), 0.2, &[("n3", "c")]),
        ])
        .await;
    story
        .remember(&Vec::from_iter(
            (1..6).map(|number| night(number, &[("n9", "a"), ("n3", "c")], 1.3)),
        ))
        .await;
    let rerun = story.past_run("night5").await.unwrap().0.run.rerun.unwrap();
    assert_eq!(
        (rerun.outcome, rerun.slowdown, rerun.earlier.len()),
        (RerunOutcome::Slower, 0.3, 1)
    );
    assert_says(rerun.text, "30% longer, in compute. New to this work: n3.");
    assert_eq!(story.past_run("day").await.unwrap().0.run.rerun, None);
    let report = story.report_since(99.0).await;
    assert_eq!(
        (report.slower_runs.len(), report.total_lost_gpu_hours, story.all().await.len()),
        (5, 0.0, 0)
    );
}

#[tokio::test]
async fn a_moved_job_says_so_wins_hours_back_and_its_host_has_its_case() {
    let story = Story::new(automatic()).await;
    let start_s = story.hours_ago(0.0);
    story.until(|case| case.test.as_ref().is_some_and(|test| test.moved_job.is_some())).await;
    let first = run("7", start_s - HOUR_S, 1.02, &[("n1", "n1")]);
    assert_eq!(story.cases.moving_case(&first.key), Some(1));
    let test = story
        .until(|case| case.test.as_ref().is_some_and(|test| test.outcome.is_some()))
        .await
        .test
        .unwrap();
    let second =
        Update { key: test.moved_job.unwrap(), ..run("7", start_s + 180.0, 10.0, &[("n4", "n4")]) };
    story.world().now_s += 11.0 * HOUR_S;
    story.remember(&[first, second.clone(), second]).await;

    let moved = Vec::from_iter(story.search("7").await.runs.iter().map(|it| it.moved_by_case));
    assert_eq!(moved, [None, Some(1)]);
    let (report, speedup) = (story.report_since(99.0).await, test.speedup.unwrap().estimate);
    let expected = GPUS as f64 * (10.0 * speedup - 120.0 / HOUR_S) / (1.0 + speedup);
    assert!(
        report.moves == 1 && (report.won_back_gpu_hours - expected).abs() < 0.01,
        "{report:?} {expected}"
    );
    assert_eq!(
        (story.record_of("n1").await.cases.len(), story.search("n1").await.cases.len()),
        (1, 1)
    );
}

#[tokio::test]
async fn what_is_past_a_limit_goes_oldest_first_and_the_counters_do_not_fall() {
    let story = Story::new(automatic()).await;
    let job = |days: u32| {
        let host = format!("n{days}");
        let update = run(
            &format!("d{days}"),
            story.hours_ago(24.0 * f64::from(days)),
            1.0,
            &[(&host, &host)],
        );
        losing(update, Verdict::Straggler, 0.0, Some(&host))
    };
    story.remember(&[100, 80, 3, 2, 1].map(job)).await;
    let (history, usual) = (story.cases.history(), Retention::default());
    let totals = history.status().await.unwrap().totals;
    for (retention, runs, machines, views) in [
        (usual, 4, 4, 1),
        (Retention { max_runs: 2, ..usual }, 2, 4, 1),
        (Retention { retention_days: 1.5, max_views_mib: 0, ..usual }, 1, 1, 0),
    ] {
        history.prune(retention).await.unwrap();
        let (found, kept) = (story.search("n").await, story.past_run("d1").await.unwrap().1);
        assert_eq!((found.runs.len(), found.hosts.len(), kept.len()), (runs, machines, views));
        assert_eq!(
            story.report_since(9999.0).await.total_lost_gpu_hours.round(),
            8.0 * runs as f64
        );
    }
    assert_eq!(history.status().await.unwrap().totals, totals);
}

#[tokio::test]
async fn a_notice_is_given_until_it_is_sent_and_again_only_once_it_has_been_over() {
    let mut story = Story::new(automatic()).await;
    let notice = [Notice { subject: "n1".into(), line: "n1 is slow".into() }];
    let claim = async |story: &Story, after_s: f64, present: &[Notice]| {
        story.world().now_s += after_s;
        story.cases.claim_notices(present, 8, (30.0, 1800.0)).await.unwrap().len()
    };
    assert_eq!(
        [
            claim(&story, 0.0, &notice).await,
            claim(&story, 10.0, &notice).await,
            claim(&story, 30.0, &[]).await
        ],
        [1, 0, 1]
    );
    story.cases.notices_sent(&notice).await.unwrap();
    story.restart().await;
    assert_eq!([claim(&story, 600.0, &[]).await, claim(&story, 9000.0, &notice).await], [0, 0]);
    assert_eq!([claim(&story, 1801.0, &[]).await, claim(&story, 10.0, &notice).await], [0, 1]);
}
