//! The store's faults, its log, and analyzers that share it.

use super::filing::has_report;
use super::*;
use crate::case::ReportStatus;
use crate::{LogEntry, LogFilter};

impl Story {
    /// Runs SQL behind the analyzer's back.
    async fn tamper(&self, sql: &'static str) {
        let pool = self.database().await;
        sqlx::raw_sql(sql).execute(&pool).await.unwrap();
        pool.close().await;
    }

    async fn messages(&self, filter: LogFilter) -> String {
        self.cases.logs(&filter).await.unwrap().iter().map(|entry| entry.to_string()).collect()
    }
}

#[tokio::test]
async fn a_report_that_cannot_be_stored_is_not_sent() {
    let story = Story::new(on_request(Mode::Approve)).await;
    story.pass(30).await;
    story.approve_unconfirmed().await.unwrap();
    story.tamper("ALTER TABLE sent RENAME COLUMN request_id TO x; ALTER TABLE sent ADD COLUMN request_id TEXT").await;
    story.cases.step().await;
    assert_eq!((story.reports(), story.case().await.report.unwrap().sent_s), (0, None));
    story.tamper("ALTER TABLE sent DROP COLUMN request_id; ALTER TABLE sent RENAME COLUMN x TO request_id").await;
    story.until(has_report(ReportStatus::Done)).await;
    assert_eq!(story.reports(), 1);
}

#[tokio::test]
async fn a_damaged_record_is_an_error_and_stops_all_action() {
    let story = Story::new(automatic()).await;
    story.pass(50).await;
    story.tamper("UPDATE controls SET record = '{\"pauses\": 3'").await;
    for _ in 0..10 {
        story.evaluate();
        story.cases.step().await;
    }
    assert_says(story.cases.status().store_error.unwrap(), "a record is damaged");
    assert!(matches!(story.act(Action::Test).await, Err(Error::Store(_))));
    assert_eq!(story.changes(), [""; 0]);
}

#[tokio::test]
async fn a_corrupt_file_is_named_and_left_as_it_is() {
    let (dir, world) = (scratch(), Arc::new(Mutex::new(World::new())));
    let (location, file) = (Location::Directory(dir.path().into()), dir.path().join("laggard.db"));
    let first = analyzer(&world, &automatic(), &location);
    first.pause(true, order()).await.unwrap();
    first.close().await;
    drop(first);
    let mut bytes = std::fs::read(&file).unwrap();
    bytes[8192..].fill(0xa5);
    std::fs::write(&file, &bytes).unwrap();

    let cases = analyzer(&world, &automatic(), &location);
    cases.step().await;
    assert_says(cases.status().store_error.unwrap(), "laggard.db: ");
    assert!(std::fs::read(&file).unwrap() == bytes);
    std::fs::remove_file(&file).unwrap();
    cases.step().await;
    assert_eq!(cases.status().store_error, None);
}

#[tokio::test]
async fn a_store_of_a_later_release_is_refused() {
    let mut story = Story::new(automatic()).await;
    story.pass(10).await;
    story.tamper("INSERT INTO migrations SELECT MAX(version) + 1 FROM migrations").await;
    story.restart().await;
    assert_says(story.cases.show(1).await.unwrap_err(), "a later release wrote it");
}

/// On SQLite the second is locked out, and on PostgreSQL it stands by.
#[tokio::test]
async fn of_two_analyzers_on_one_store_only_one_acts() {
    let mut story = Story::new(automatic()).await;
    story.pass(10).await;
    let second = analyzer(&story.world, &story.config, &story.location);
    for _ in 0..8 {
        let (now_s, seen) = story.world().advance();
        for cases in [&story.cases, &second] {
            cases.0.submit(now_s, [("default".into(), seen.clone())].into());
        }
        tokio::join!(second.step(), story.cases.step());
    }
    assert_eq!((story.cases.status().acting_on.len(), second.status().acting_on.len()), (1, 0));
    story.cases.close().await;
    story.cases = second;
    story.until(has_report(ReportStatus::Done)).await;
    assert_eq!(story.changes(), ["cordon n1", "move 7 off n1", "report n1"]);
}

#[tokio::test]
async fn clusters_share_the_caps_and_the_pause() {
    let config = Config { max_reports_per_day: 1, max_cordoned_hosts: 2, ..automatic() };
    let mut story = Story::new(config).await;
    story.until(has_report(ReportStatus::Done)).await;
    for (cluster, host) in [("b", "b1"), ("c", "c1")] {
        story.config.cluster = cluster.into();
        story.restart().await;
        story.world().run("7", 0, &["n0", host]);
        story.world().fault = Fault::hosts(&[host]);
        story.pass(200).await;
    }
    let cases = story.all().await;
    assert_says(&cases[1].next_step, "the cap of 1 reports");
    assert_says(&cases[2].next_step, "the cap of 2 hosts cordoned");
    story.cases.pause(true, order()).await.unwrap();
    story.config.cluster = "b".into();
    story.restart().await;
    story.pass(10).await;
    assert_says(&story.all().await[1].next_step, "oncall paused");
}

#[tokio::test]
async fn any_name_is_stored_as_text() {
    let name = "'; DROP TABLE cases; --\0<script>$1";
    let story =
        Story::with(on_request(Mode::DryRun), |world| world.run(name, 0, &["a", name])).await;
    story.world().fault = Fault::hosts(&[name]);
    story.pass(20).await;
    let (host, job) = (Some(name.to_owned()), Some(name.to_owned()));
    let found = story
        .cases
        .list(&CaseFilter { host: host.clone(), job, ..Default::default() })
        .await
        .unwrap();
    assert_eq!(found[0].host, name);
    assert_eq!(
        story.cases.logs(&LogFilter { host, ..Default::default() }).await.unwrap()[0]["host"],
        name
    );
}

#[tokio::test]
async fn the_log_is_searched_by_job_host_instance_and_time_until_it_is_too_old() {
    let story = Story::with(automatic(), |world| world.jobs.clear()).await;
    let start_s = story.world().now_s;
    let entry = |n: u32| LogEntry {
        time_s: start_s + f64::from(n),
        kind: "verdict".into(),
        job_id: (n % 2).to_string(),
        hosts: vec![(format!("n{}", n % 3), format!("i{n}")), ("all".into(), String::new())],
        json: n.to_string(),
        ..LogEntry::default()
    };
    story.cases.append_log((0..6).map(entry).collect());
    story.pass(10).await;
    let (any, some) = (LogFilter::default, |text: &str| Some(text.to_owned()));
    for (filter, found) in [
        (any(), "012345"),
        (LogFilter { limit: Some(2), ..any() }, "45"),
        (LogFilter { job_id: some("1"), ..any() }, "135"),
        (LogFilter { job_id: some("1"), host: some("n0"), ..any() }, "3"),
        (LogFilter { instance_id: some("i4"), ..any() }, "4"),
        (LogFilter { kind: some("case"), ..any() }, ""),
        (LogFilter { since_s: Some(start_s + 1.0), until_s: Some(start_s + 2.0), ..any() }, "12"),
    ] {
        assert_eq!(story.messages(filter).await, found);
    }
    story.world().now_s = start_s + 30.0 * 86_400.0 - 7.5;
    story.pass(10).await;
    assert_eq!(story.messages(any()).await, "345");
}

#[tokio::test]
async fn an_ended_case_is_kept_for_a_year_and_its_number_for_ever() {
    let story = Story::new(on_request(Mode::DryRun)).await;
    story.pass(20).await;
    story.act(Action::Dismiss).await.unwrap();
    story.world().jobs.clear();
    for (days, kept) in [(364.0, 1), (2.0, 0)] {
        story.world().now_s += days * 86_400.0;
        story.pass(10).await;
        assert_eq!(story.all().await.len(), kept);
    }
    story.world().run("8", 0, &["n0", "n1"]);
    story.pass(10).await;
    assert_eq!(story.all().await[0].id, 2);
}

#[tokio::test]
async fn a_pause_gets_through_while_readers_have_every_connection_that_they_can_get() {
    let story = Story::new(automatic()).await;
    story.pass(20).await;
    let _readers = story.cases.0.store().await.unwrap().exhaust_readers().await;
    let status = story.cases.pause(true, order()).await.unwrap();
    assert_eq!((status.paused.is_some(), status.store_error), (true, None));
}
