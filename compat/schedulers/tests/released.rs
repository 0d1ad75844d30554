//! A program written against release 0.1.0, with the paths and the shapes that it had.

use laggard_cases::case::{Action, Case, CaseFilter, Order, Report};
use laggard_cases::command::{Command, plain_name, run};
use laggard_cases::config::{GoogleCredentials, Mode, SlurmConfig, TestPolicy};
use laggard_cases::outside::{
    ActionError, Cordon, Filing, Instance, Migration, Placement, Progress, Request, async_trait,
};
use laggard_cases::status::Stop;
use laggard_cases::{Cases, Config, Error, Location, LogFilter, Provider, Scheduler, Setup};
use laggard_detect::result::{JobKey, ProposedReport};
use serde_json::{Value, json};
use std::sync::Arc;
use std::time::Duration;

/// Has only the methods that the release asked for.
struct Own;

#[async_trait]
impl Scheduler for Own {
    fn name(&self) -> &'static str {
        "own"
    }
    async fn placement(&self, _: &str) -> Result<Placement, ActionError> {
        Ok(Placement::Ended)
    }
    async fn jobs_on(&self, _: &str) -> Result<Vec<String>, ActionError> {
        Ok(Vec::new())
    }
    async fn cordon(&self, _: &str, _: i64) -> Result<Cordon, ActionError> {
        Ok(Cordon::Ours)
    }
    async fn uncordon(&self, _: &str) -> Result<bool, ActionError> {
        Ok(true)
    }
    async fn plan(&self, _: &JobKey, _: &[String]) -> Result<Value, ActionError> {
        Ok(Value::Null)
    }
    async fn migrate(
        &self,
        Migration { job: _, hosts: _, plan: _ }: &Migration,
    ) -> Result<(), ActionError> {
        Ok(())
    }
    async fn restore(&self, _: &Migration) -> Result<(), ActionError> {
        Ok(())
    }
}

#[async_trait]
impl Provider for Own {
    fn name(&self) -> &'static str {
        "own"
    }
    async fn look_up(&self, host: &str) -> Result<Instance, ActionError> {
        Ok(Instance { id: "1".into(), resource: host.into(), physical_host: String::new() })
    }
    fn request(&self, Filing { request_id, instance: _, case: _ }: Filing<'_>) -> Request {
        Request {
            method: "POST".into(),
            url: request_id.into(),
            body: json!(ProposedReport::straggler()),
        }
    }
    async fn send(&self, _: &Report) -> Result<Progress, ActionError> {
        Ok(Progress::Done)
    }
    async fn find(&self, _: &Report) -> Result<Option<Progress>, ActionError> {
        Ok(None)
    }
    async fn follow(&self, _: &Report, _: &str) -> Result<Progress, ActionError> {
        Ok(Progress::Done)
    }
}

#[derive(clap::Parser)]
struct Cli {
    #[command(subcommand)]
    command: laggard_cases::cli::Command,
}

#[tokio::test]
async fn cases_are_kept_served_and_commanded() {
    let cases = Cases::new(Setup {
        config: Config { mode: Mode::Approve, test: TestPolicy::Auto, ..Config::default() },
        detect: Default::default(),
        store: Location::Memory,
        clock: Arc::new(|| 1000.0),
        scheduler: Some(Arc::new(Own)),
        provider: Some(Arc::new(Own)),
        on_entry: Arc::new(|_| ()),
    });
    let order = || Order { by: "ana".into(), reason: String::new(), unconfirmed: false };
    let Some(Stop { by, .. }) = cases.pause(true, order()).await.unwrap().paused else { panic!() };
    assert_eq!((&*by, cases.status().mode), ("ana", Mode::Approve));
    assert_eq!(cases.list(&CaseFilter::default()).await.unwrap(), Vec::<Case>::new());
    assert_eq!(cases.logs(&LogFilter::default()).await.unwrap().len(), 1);
    let error: Error = cases.act(1, Action::Dismiss, order()).await.unwrap_err();
    assert_eq!(axum::response::IntoResponse::into_response(error).status(), 404);

    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap()).parse().unwrap();
    let routes = laggard_cases::api::reading(cases.clone())
        .merge(laggard_cases::api::actions(cases.clone()));
    tokio::spawn(axum::serve(listener, routes).into_future());
    let client = laggard_cases::http::client(&url, Duration::from_secs(60)).build().unwrap();
    let Cli { command } = clap::Parser::parse_from(["laggard", "resume"]);
    command.run(true, || Ok((client, url))).await.unwrap();
    assert_eq!(cases.status().paused, None);
}

#[test]
fn both_tables_build_their_scheduler_and_provider() {
    let google = "[compute_engine]\nproject = 'p'\nzones = ['z']\ncredentials = 'application-default'\n\
                  endpoint = 'http://127.0.0.1:1'";
    let slurm = Some(SlurmConfig { bin_dir: None, timeout_s: 30.0 });
    let config = Config { slurm, ..toml::from_str(google).unwrap() };
    config.check().unwrap();
    assert_eq!(
        config.compute_engine.as_ref().unwrap().credentials,
        GoogleCredentials::ApplicationDefault
    );
    assert_eq!(config.scheduler().unwrap().unwrap().name(), "slurm");
    assert_eq!(config.provider().unwrap().unwrap().name(), "compute_engine");

    let outside: laggard_schedulers::Outside =
        laggard_schedulers::Config::default().build(&config).unwrap();
    assert!(outside.scheduler.is_some() && outside.provider.is_some());
    let condor: laggard_schedulers::Config = toml::from_str("[htcondor]").unwrap();
    let rivals = laggard_schedulers::ConfigError::Rivals("slurm", "htcondor");
    assert_eq!(condor.build(&config).err(), Some(rivals));
}

#[tokio::test]
async fn the_helpers_for_schedulers_are_where_they_were() {
    let mut echo = Command::new("echo");
    let output = run(echo.arg(plain_name("n1").unwrap()), Duration::from_secs(60)).await.unwrap();
    assert_eq!(laggard_cases::cli::plain(&output.checked().unwrap()), r"n1\n");
}
