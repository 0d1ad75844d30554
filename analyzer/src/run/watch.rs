//! The watcher: judges the job or joins the node that does, until its input closes.

use super::agent::Agent;
use super::folder::Folder;
use super::judge::{self, Judge, Shared};
use super::last_calls::LastCalls;
use super::link::{LOOPBACK, Offer, digest_of};
use super::say;
use crate::commands::{block_on, print};
use crate::server::{raise_file_limit, random_hex};
use crate::{clock, text};
use anyhow::Result;
use laggard_detect::Config;
use laggard_detect::result::{Document, JobResult, Verdict};
use std::net::TcpListener;
use std::path::PathBuf;
use std::time::Duration;
use tokio::io::AsyncReadExt;
use tokio::time::{Instant, sleep};

const POLL: Duration = Duration::from_millis(100);
const HOLD_EVERY: Duration = Duration::from_secs(1);
/// How long the judge stays for nodes whose shares of the job end after its own.
const LINGER: Duration = Duration::from_secs(5);

struct Watcher {
    folder: Folder,
    token: String,
    agent: Option<Agent>,
    role: Role,
}

enum Role {
    /// No rank has formed a process group.
    Waiting,
    Judging(Shared),
    /// With the judge's URL.
    Following(Offer, String),
}

pub fn run(folder: Folder, config: Config, html: Option<PathBuf>, json: bool) -> Result<()> {
    let mut watcher = Watcher { folder, token: random_hex()?, agent: None, role: Role::Waiting };
    let (folder, mut last_calls) = (Folder(watcher.folder.0.clone()), LastCalls::default());
    block_on(async {
        let hold = async {
            loop {
                last_calls.hold(&folder);
                sleep(HOLD_EVERY).await;
            }
        };
        let watch = async {
            if let Err(error) = watcher.watch(config).await {
                say(&format!("this node's ranks are not watched: {error:#}"));
            }
            std::future::pending().await
        };
        let mut input = tokio::io::stdin();
        tokio::select! {
            () = watch => {}
            () = hold => {}
            _ = input.read_u8() => {}
        }
        let outcome = watcher.finish(last_calls.lines(), html, json).await;
        // The launcher may have been killed.
        watcher.folder.remove();
        outcome
    })
}

impl Watcher {
    async fn watch(&mut self, config: Config) -> Result<()> {
        let digest = digest_of(&self.token);
        self.folder.write("digest", &digest)?;
        self.folder.write(&format!("admitted/{digest}"), "")?;
        loop {
            if let Some(hosts) = self.folder.read("lead") {
                return self.judge(hosts.lines().map(Into::into).collect(), config).await;
            }
            if let Some(offer) = self.folder.read("offer") {
                let offer: Offer = serde_json::from_str(&offer)?;
                let url = offer.find().await?;
                self.agent = Agent::start(&self.folder, &offer, &url, &self.token)?;
                self.role = Role::Following(offer, url);
                return Ok(());
            }
            sleep(POLL).await;
        }
    }

    /// `hosts` are the names by which other nodes may reach this one.
    async fn judge(&mut self, hosts: Vec<String>, config: Config) -> Result<()> {
        let listener = match hosts.iter().all(|host| host == LOOPBACK) {
            true => TcpListener::bind((LOOPBACK, 0)),
            false => TcpListener::bind("[::]:0").or_else(|_| TcpListener::bind("0.0.0.0:0")),
        }?;
        listener.set_nonblocking(true)?;
        raise_file_limit();
        let (offer, tls) = Offer::new(hosts, listener.local_addr()?.port())?;
        let interval = Duration::from_secs_f64(config.interval_s);
        let judge = Shared::new(Judge::new(config, clock::steady()).into());
        let admitted = self.folder.file("admitted");
        tokio::spawn(judge::serve(judge.clone(), listener.try_into()?, tls, admitted));
        self.role = Role::Judging(judge.clone());
        self.agent = Agent::start(&self.folder, &offer, &offer.url(LOOPBACK), &self.token)?;
        self.folder.write("offer", &serde_json::to_string(&offer)?)?;

        let mut told = headline(&JobResult::default());
        loop {
            sleep(interval).await;
            if let Some(job) = judge.lock().await.evaluate().filter(|job| headline(job) != told) {
                told = headline(job);
                say(&change(job));
            }
        }
    }

    async fn finish(
        &mut self,
        last_calls: Vec<String>,
        html: Option<PathBuf>,
        json: bool,
    ) -> Result<()> {
        if let Some(agent) = self.agent.take() {
            agent.stop().await;
        }
        let document = match &self.role {
            Role::Waiting if self.folder.count("ranks") == 0 => {
                say("no PyTorch process group was seen, so there is nothing to judge");
                Document::default()
            }
            Role::Waiting => {
                say("this node did not reach the one that has rank 0, or the job ended first");
                Document::default()
            }
            Role::Following(offer, url) => {
                let result = offer.leave(url, &self.token, &last_calls).await;
                result.inspect_err(|error| say(&error.to_string())).unwrap_or_default()
            }
            Role::Judging(judge) => {
                judge.lock().await.left.insert(digest_of(&self.token), last_calls);
                self.sum_up(judge, html).await?
            }
        };
        // The job's last line may have had no end.
        match document.jobs.first() {
            _ if json => print(&format!("\n{}\n", serde_json::to_string(&document)?)),
            Some(job) if matches!(self.role, Role::Judging(_)) => {
                print(&format!("\nlaggard: {}\n", line(job)))
            }
            _ => Ok(()),
        }
    }

    async fn sum_up(&self, judge: &Shared, html: Option<PathBuf>) -> Result<Document> {
        let (launchers, until) = (self.folder.count("admitted"), Instant::now() + LINGER);
        while judge.lock().await.left.len() < launchers && Instant::now() < until {
            sleep(POLL).await;
        }
        // The last of them has yet to get its answer.
        sleep(POLL).await;
        let mut judge = judge.lock().await;
        judge.take_last_calls()?;
        judge.evaluate();
        let document = judge.result();
        let Some(job) = document.jobs.first() else {
            say("the job ended before any of its calls was reported");
            return Ok(document);
        };
        let mut summary = String::new();
        text::answer(&mut summary, job)?;
        let dated =
            || jiff::Timestamp::now().strftime("laggard-%Y%m%d-%H%M%S.html").to_string().into();
        let path = html.unwrap_or_else(dated);
        say(&match judge.write_report(&path) {
            Ok(()) => format!("{summary}  Report: {}", path.display()),
            Err(error) => format!("{summary}  No report: {error:#}"),
        });
        Ok(document)
    }
}

/// What must change for a new line to be printed.
fn headline(job: &JobResult) -> impl PartialEq + use<> {
    let suspects = job.suspects.iter().map(|it| (it.host.clone(), it.ranks.clone(), it.cause));
    (job.verdict, suspects.collect::<Vec<_>>())
}

fn line(job: &JobResult) -> String {
    format!("{}: {}", job.verdict.name(), text::plain(&job.summary))
}

/// A hung job may never come to its summary, so its stacks are shown at once.
fn change(job: &JobResult) -> String {
    let mut out = line(job);
    if job.verdict == Verdict::Hung && text::stacks(&mut out, job).is_ok() {
        out.truncate(out.trim_end().len());
    }
    out
}
