//! What each release has stored and exported, from `tests/releases`. All of it must stay readable.

use super::*;
use crate::case::{Problem, TaskKind};
use crate::history::{HostQuery, ReportQuery, RunQuery};
use crate::{LogFilter, bundle};
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

/// The folders `RELEASE/STATE`, each with a `laggard.db` and the `bundle.json` of its first case.
fn samples() -> Vec<PathBuf> {
    let folders = |path: &Path| -> Vec<PathBuf> {
        let entries = path.read_dir().unwrap().map(|entry| entry.unwrap().path());
        entries.filter(|path| path.is_dir()).collect()
    };
    let releases = folders(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/releases"));
    let samples: Vec<_> = releases.iter().flat_map(|release| folders(release)).collect();
    assert!(samples.len() >= 3);
    samples
}

/// A later release may add fields, and must keep those that there were.
fn assert_keeps(now: &Value, then: &Value, path: &str) {
    match (now, then) {
        (_, Value::Object(fields)) => {
            for (key, value) in fields {
                let path = format!("{path}/{key}");
                assert_keeps(
                    now.get(key).unwrap_or_else(|| panic!("{path} is gone")),
                    value,
                    &path,
                );
            }
        }
        (Value::Array(now), Value::Array(then)) => {
            assert_eq!(now.len(), then.len(), "{path}");
            now.iter().zip(then).for_each(|(now, then)| assert_keeps(now, then, path));
        }
        (Value::Number(now), Value::Number(then)) => {
            let (now, then) = (now.as_f64().unwrap(), then.as_f64().unwrap());
            assert!((now - then).abs() <= 1e-6 * then.abs().min(1e3), "{path}: {now}, not {then}");
        }
        _ => assert_eq!(now, then, "{path}"),
    }
}

#[test]
fn every_releases_bundles_give_their_verdict_again() {
    for sample in samples() {
        let replayed = bundle::replay(std::fs::File::open(sample.join("bundle.json")).unwrap());
        let replayed = replayed.unwrap();
        assert!(replayed.reproduced && replayed.replayed.suspects.len() == 1, "{replayed:#?}");
    }
}

#[test]
fn a_damaged_bundle_is_refused_or_found_out() {
    let text = std::fs::read_to_string(samples()[0].join("bundle.json")).unwrap();
    let changed = |pointer: &str, value: Value| {
        let mut bundle: Value = text.parse().unwrap();
        *bundle.pointer_mut(pointer).unwrap() = value;
        bundle::replay(bundle.to_string().as_bytes())
    };
    assert_says(bundle::replay(&text.as_bytes()[..500]).unwrap_err(), "not an evidence bundle");
    assert_says(changed("/laggard_bundle", json!(1000)).unwrap_err(), "a later release");
    assert_says(changed("/window", Value::Null).unwrap_err(), "it has no window");
    assert_says(changed("/window/batches/0", json!("AAAA")).unwrap_err(), "window is damaged");
    assert_says(changed("/window/batches", json!([])).unwrap_err(), "no data of the job");
    assert!(!changed("/window/result/suspects/0/host", json!("other")).unwrap().reproduced);
}

/// A sample's store, ten minutes on, and its bundle. On PostgreSQL, the store is copied there first.
async fn open(sample: &Path) -> (Story, Value) {
    let then: Value = std::fs::read_to_string(sample.join("bundle.json")).unwrap().parse().unwrap();
    let story = Story::with(on_request(Mode::Approve), |world| world.jobs.clear()).await;
    story.world().now_s = then["case"]["changed_s"].as_f64().unwrap() + 600.0;
    std::fs::copy(sample.join("laggard.db"), story.dir.path().join("laggard.db")).unwrap();
    if story.location.is_shared() {
        crate::store::copy(story.dir.path(), &story.location).await.unwrap();
    }
    (story, then)
}

/// `history.json` has what its own release answered. `UPDATE_RELEASES=1` writes any that is missing.
#[tokio::test]
async fn every_releases_history_gives_the_same_answers() {
    let mut compared = 0;
    for sample in samples() {
        let (story, file) = (open(&sample).await.0, sample.join("history.json"));
        let history = story.cases.history();
        let first_run = RunQuery { run: Some(1), ..RunQuery::default() };
        let Some((run, views)) = history.job(&first_run, true).await.unwrap() else {
            assert!(!file.exists(), "{sample:?} has lost its runs");
            continue;
        };
        let suspect = HostQuery { host: story.case().await.host, ..HostQuery::default() };
        let host = history.host(&suspect, None).await.unwrap().unwrap();
        let since_s = Some(run.run.start_s);
        let report = history.report(&ReportQuery { since_s, ..Default::default() }).await.unwrap();
        assert!(report.total_lost_gpu_hours > 0.0 && !views.is_empty());
        let views = Vec::from_iter(views.iter().map(|it| json!([it.number, it.view["job"]])));
        let now = json!({"run": run, "views": views, "host_jobs": host.jobs, "report": report});
        if !file.exists() && std::env::var_os("UPDATE_RELEASES").is_some() {
            std::fs::write(&file, now.to_string()).unwrap();
        }
        assert_keeps(&now, &std::fs::read_to_string(file).unwrap().parse().unwrap(), "");
        compared += 1;
    }
    assert!(compared >= 3);
}

#[tokio::test]
async fn every_releases_stores_are_read_and_carried_on() {
    for sample in samples() {
        let (story, then) = open(&sample).await;
        let exported = story.cases.export(1).await.unwrap();
        let mut now: Value = exported.parse().unwrap();
        // The analyzer went on polling between the export and its stop.
        now["case"]["tasks"] = then["case"]["tasks"].clone();
        assert_keeps(&now["case"], &then["case"], "");
        assert!(bundle::replay(exported.as_bytes()).unwrap().reproduced);
        let host = Some(story.case().await.host);
        let entries = story.cases.logs(&LogFilter { host, ..Default::default() }).await.unwrap();
        assert!(entries.iter().any(|entry| entry["kind"] == "verdict"));

        let (stored, reported) = (story.all().await.len(), then["case"]["state"] == "reported");
        story.world().run("7", 0, &["n0", "n1"]);
        story.pass(30).await;
        let status = story.cases.status();
        assert_eq!((&*status.holds[0].host, status.reports_today), ("held-host", reported.into()));
        assert_eq!((story.all().await[stored].id, story.reports()), (stored as i64 + 1, 0));
    }
}

/// `cases.jsonl` has one record of each shape that the stories of store version 1 wrote: in the
/// middle of a test, of a send and of an undoing, with and without a failure.
#[tokio::test]
async fn a_case_of_version_1_is_kept_whole_and_carried_on_from_any_moment() {
    let records = include_str!("../../tests/releases/0.1.0/cases.jsonl");
    assert!(records.lines().count() > 80);
    for record in records.lines() {
        let mut then: Value = record.parse().unwrap();
        let old: Case = serde_json::from_str(record).unwrap();
        let story = Story::with(on_request(Mode::Approve), |world| world.jobs.clear()).await;
        write_version_1(&story, record, "").await;
        let case = story.cases.show(old.id).await.unwrap().case;

        let kinds = |case: &Case| BTreeSet::from_iter(case.tasks.iter().map(|task| task.kind));
        let mut expected = kinds(&old);
        if let Some(problem) = old.problem.as_ref().filter(|problem| problem.task.is_undo()) {
            // What version 1 had given up undoing is tried again.
            expected.insert(problem.task);
            expected.extend(old.cordoned.then_some(TaskKind::Uncordon));
            then["problem"]["given_up"] = false.into();
        }
        if old.problem.as_ref().is_some_and(|problem| !expected.contains(&problem.task)) {
            // It could say of a step that it had dropped that it would try it again.
            then["problem"]["given_up"] = true.into();
        }
        assert_eq!(kinds(&case), expected, "{record}");
        then["tasks"] = json!(case.tasks);
        if old.report.as_ref().is_some_and(|it| !it.in_doubt)
            && case.report.as_ref().is_some_and(|it| it.sent_s.is_none())
        {
            // Version 1 took a try that was turned away for a sending.
            then["report"]["sent_s"] = Value::Null;
        }
        assert_keeps(&json!(case), &then, record);

        let arrived =
            old.report.iter().filter(|report| report.in_doubt || old.state == State::Reported);
        story.world().reports.extend(arrived.map(|report| report.request_id.clone()));
        story.world().now_s = old.changed_s.max(old.last_slow_s) + 2.0 * 86_400.0;
        story.pass(30).await;
        let case = story.cases.show(old.id).await.unwrap().case;
        assert!(
            case.state == State::Reported || !case.state.is_open() && !case.cordoned,
            "{case:#?}"
        );
        assert!(story.changes().iter().all(|change| !change.starts_with("report")), "{record}");
        story.cases.close().await;
    }
}

#[tokio::test]
async fn a_problem_that_version_1_left_on_an_ended_case_can_be_dismissed() {
    let records = include_str!("../../tests/releases/0.1.0/cases.jsonl").lines();
    let mut records = records.map(|record| serde_json::from_str::<Case>(record).unwrap());
    let mut old = records.find(|it| it.id == 1 && it.state == State::Cleared).unwrap();
    let (task, reason) = (TaskKind::LookUp, "there is no such VM".into());
    old.problem = Some(Problem { task, reason, manual_step: None, given_up: true });
    (old.cordoned, old.tasks) = (false, Vec::new());
    let story = Story::with(automatic(), |world| world.jobs.clear()).await;
    write_version_1(&story, &json!(old).to_string(), "").await;
    assert_eq!(story.case().await.problem, old.problem);
    assert_eq!(story.act(Action::Dismiss).await.unwrap().problem, None);
}

#[tokio::test]
async fn the_pause_holds_and_snapshots_of_version_1_are_kept() {
    let story = Story::new(automatic()).await;
    let record = include_str!("../../tests/releases/0.1.0/cases.jsonl").lines().next().unwrap();
    let rest = r#"
        UPDATE controls SET body = '{"last_case": 9, "paused": {"by": "ana"},
            "breakers": {"default": {"by": "laggard"}}, "holds": [{"cluster": "default", "host": "n1", "by": "ben"}]}';
        INSERT INTO events (case_id, body) SELECT id, '{"text": "Opened."}' FROM cases;
        INSERT INTO snapshots SELECT id, 'steps_before', '[{"time_s": 1.0, "step_s": 2.5}]' FROM cases"#;
    write_version_1(&story, record, rest).await;
    let detail = story.cases.show(story.all().await[0].id).await.unwrap();
    assert_eq!((detail.case.version, detail.snapshot.steps_before[0].step_s), (1, 2.5));
    let status = story.cases.pause(true, order()).await.unwrap();
    let stops = status.pauses.iter().chain(status.breakers.values()).chain([&status.holds[0].stop]);
    let stops: Vec<_> = stops.map(|stop| (&*stop.by, stop.id)).collect();
    assert_eq!(stops, [("ana", 1), ("oncall", 4), ("laggard", 2), ("ben", 3)]);
}

/// Makes the story's store one of version 1, with one case, and then runs the statements in `rest`.
async fn write_version_1(story: &Story, record: &str, rest: &'static str) {
    let (pool, id) = (story.database().await, serde_json::from_str::<Case>(record).unwrap().id);
    let key =
        if story.location.is_shared() { "BIGSERIAL PRIMARY KEY" } else { "INTEGER PRIMARY KEY" };
    let schema = include_str!("../store/0001.sql").replace("AUTO_KEY", key)
        + "CREATE TABLE migrations (version BIGINT PRIMARY KEY); INSERT INTO migrations VALUES (1)";
    sqlx::raw_sql(sqlx::AssertSqlSafe(schema)).execute(&pool).await.unwrap();
    let insert =
        "INSERT INTO cases VALUES ($1, 'default', '', '', '', 0, '', 0, 0, 0, 0, 1e308, '', $2)";
    sqlx::query(insert).bind(id).bind(record).execute(&pool).await.unwrap();
    sqlx::raw_sql(rest).execute(&pool).await.unwrap();
    pool.close().await;
}
