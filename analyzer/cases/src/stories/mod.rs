//! Stories that run the rules, the store and the actor together, in a made-up world.
//!
//! They use SQLite, or new databases on the PostgreSQL server that `LAGGARD_TEST_POSTGRES` names.

mod chaos;
mod filing;
mod fleet;
mod guards;
mod history;
mod migration;
mod orders;
mod probes;
mod releases;
mod store;
mod suspects;
mod world;

use crate::case::{Action, Case, CaseFilter, Order, State};
use crate::config::{Mode, TestPolicy};
use crate::{Cases, Config, Error, Location, Setup};
use std::sync::{Arc, Mutex, MutexGuard};
use world::{Fake, Fault, World};

/// An analyzer, and the world that it watches.
struct Story {
    world: Arc<Mutex<World>>,
    config: Config,
    location: Location,
    cases: Cases,
    dir: tempfile::TempDir,
}

/// Tests and files by itself, and soon.
fn automatic() -> Config {
    let (test_after_s, settle_s, measure_s) = (Some(60.0), Some(10.0), Some(60.0));
    let (mode, test) = (Mode::Auto, TestPolicy::Auto);
    Config {
        mode,
        test,
        test_after_s,
        settle_s,
        measure_s,
        close_after_s: Some(120.0),
        ..Config::default()
    }
}

fn on_request(mode: Mode) -> Config {
    Config { mode, test: TestPolicy::OnRequest, ..automatic() }
}

fn order() -> Order {
    Order { by: "oncall".into(), ..Order::default() }
}

async fn new_database(server: &str) -> Location {
    sqlx::any::install_default_drivers();
    let name = format!("story_{}", uuid::Uuid::new_v4().simple());
    let pool = sqlx::AnyPool::connect(&format!("{server}/postgres")).await.unwrap();
    sqlx::raw_sql(sqlx::AssertSqlSafe(format!("CREATE DATABASE {name}")))
        .execute(&pool)
        .await
        .unwrap();
    pool.close().await;
    Location::Postgres(format!("{server}/{name}"))
}

/// In memory where there is a file system for that: the stories commit thousands of times.
fn scratch() -> tempfile::TempDir {
    tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap()
}

fn analyzer(world: &Arc<Mutex<World>>, config: &Config, location: &Location) -> Cases {
    let (clock, log) = (world.clone(), world.clone());
    let fake = Arc::new(Fake(world.clone(), world.lock().unwrap().provider));
    Cases::new(Setup {
        config: config.clone(),
        detect: Default::default(),
        store: location.clone(),
        clock: Arc::new(move || clock.lock().unwrap().now_s),
        scheduler: Some(fake.clone()),
        provider: Some(fake),
        on_entry: Arc::new(move |entry| log.lock().unwrap().log.push(entry.json.clone())),
    })
}

impl Story {
    /// Job 7 runs on n0 to n3, and n1 throttles.
    async fn new(config: Config) -> Story {
        let dir = scratch();
        let location = match std::env::var("LAGGARD_TEST_POSTGRES") {
            Ok(server) => new_database(&server).await,
            Err(_) => Location::Directory(dir.path().into()),
        };
        let world = Arc::new(Mutex::new(World::new()));
        Story { cases: analyzer(&world, &config, &location), world, config, location, dir }
    }

    async fn with(config: Config, change: impl FnOnce(&mut World)) -> Story {
        let story = Story::new(config).await;
        change(&mut story.world());
        story
    }

    fn world(&self) -> MutexGuard<'_, World> {
        self.world.lock().unwrap()
    }

    /// A way into the store behind the analyzer's back.
    async fn database(&self) -> sqlx::AnyPool {
        sqlx::any::install_default_drivers();
        let url = match &self.location {
            Location::Directory(dir) => format!("sqlite://{}/laggard.db?mode=rwc", dir.display()),
            Location::Postgres(url) => url.clone(),
            Location::Memory => unreachable!(),
        };
        sqlx::AnyPool::connect(&url).await.unwrap()
    }

    /// Replaces the analyzer with one that knows only what the store does.
    async fn restart(&mut self) {
        self.cases.close().await;
        self.cases = analyzer(&self.world, &self.config, &self.location);
    }

    /// One evaluation, ten seconds after the last.
    fn evaluate(&self) {
        let (now_s, seen) = self.world().advance();
        self.cases.0.submit(now_s, [(self.config.cluster.clone(), seen)].into());
    }

    async fn pass(&self, seconds: u32) {
        for _ in 0..seconds / 10 {
            self.evaluate();
            self.cases.step().await;
            assert_eq!(self.cases.status().store_error, None);
        }
    }

    async fn until(&self, what: impl Fn(&Case) -> bool) -> Case {
        for _ in 0..300 {
            self.pass(10).await;
            let case = self.case().await;
            if what(&case) {
                return case;
            }
        }
        panic!("it never happened: {:#?}", self.cases.show(1).await.unwrap().timeline);
    }

    async fn until_state(&self, state: State) -> Case {
        self.until(|case| case.state == state).await
    }

    /// The first case.
    async fn case(&self) -> Case {
        self.cases.show(1).await.unwrap().case
    }

    /// Oldest first.
    async fn all(&self) -> Vec<Case> {
        let filter = CaseFilter { all: true, ..CaseFilter::default() };
        self.cases.list(&filter).await.unwrap().into_iter().rev().collect()
    }

    async fn act(&self, action: Action) -> Result<Case, Error> {
        self.cases.act(1, action, order()).await
    }

    async fn approve_unconfirmed(&self) -> Result<Case, Error> {
        self.cases.act(1, Action::Approve, Order { unconfirmed: true, ..order() }).await
    }

    /// What was changed outside, in order.
    fn changes(&self) -> Vec<String> {
        self.world().changes.clone()
    }

    fn reports(&self) -> usize {
        self.world().reports.len()
    }
}

#[track_caller]
fn assert_says(text: impl ToString, phrase: &str) {
    let text = text.to_string();
    assert!(text.contains(phrase), "{text:?} lacks {phrase:?}");
}
