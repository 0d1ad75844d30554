//! A host's earlier results: with the analyzer if one is named, and else in a folder.

use super::Args;
use crate::cases::cli::fetch;
use crate::commands::Remote;
use crate::run::say;
use crate::server::probes::{PATH, ProbeList};
use anyhow::{Context, Result, anyhow};
use laggard_cases_core::Hardware;
use laggard_cases_core::probe::{ProbeFilter, ProbeRecord};
use laggard_probe::{HostResult, MAX_EARLIER};
use reqwest::{Client, RequestBuilder, Url};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

/// How long a host waits to read its results, or to keep one. It does without if that fails.
const PATIENCE: Duration = Duration::from_secs(6);
/// A case waits for its result, so that is sent until an analyzer has had time to restart.
const PATIENCE_FOR_A_CASE: Duration = Duration::from_secs(45);
const RETRY: Duration = Duration::from_secs(2);
/// Of the quick form and of the long one.
const MAX_FILES: usize = 2 * MAX_EARLIER;

pub struct History {
    host: String,
    cluster: String,
    place: Place,
    is_for_a_case: bool,
}

enum Place {
    /// Replicas, of which any will do.
    Analyzers(Vec<(Client, Url)>),
    Folder(PathBuf),
    /// There is no home folder.
    Nowhere,
}

impl History {
    pub fn new(args: &Args, remote: &Remote, host: &str) -> Result<History> {
        let variable = |name| std::env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from);
        let state =
            variable("XDG_STATE_HOME").or(variable("HOME").map(|it| it.join(".local/state")));
        let folder = args.history.clone().or(state.map(|it| it.join("laggard/probes")));
        let place = match remote.connect_to_named()? {
            analyzers if !analyzers.is_empty() => Place::Analyzers(analyzers),
            _ => folder.map_or(Place::Nowhere, Place::Folder),
        };
        Ok(History {
            host: host.into(),
            cluster: args.cluster.clone(),
            place,
            is_for_a_case: args.run.is_some(),
        })
    }

    /// Hosts may share a home folder, so each machine has its own within it.
    fn own_folder(&self, root: &Path, hardware: &Hardware) -> PathBuf {
        let identity = hardware.gpu_uuids.first().unwrap_or(&self.host);
        let hash = ring::digest::digest(&ring::digest::SHA256, identity.as_bytes());
        root.join(hex::encode(&hash.as_ref()[..16]))
    }

    /// Newest first.
    pub async fn earlier(&self, hardware: &Hardware) -> Vec<HostResult> {
        let reading = async {
            match &self.place {
                Place::Analyzers(analyzers) => {
                    let (host, cluster) = (self.host.clone(), Some(self.cluster.clone()));
                    let filter =
                        ProbeFilter { host, cluster, gpu: hardware.gpu_uuids.first().cloned() };
                    let body =
                        ask_any(analyzers, |client, url| client.get(url).query(&filter)).await?;
                    let ProbeList { probes } = serde_json::from_slice(&body)?;
                    Ok(probes.into_iter().map(|probe| probe.result).collect())
                }
                Place::Folder(root) => {
                    let folder = self.own_folder(root, hardware);
                    let read = |file: &PathBuf| serde_json::from_slice(&fs::read(file).ok()?).ok();
                    Ok(spawn_blocking(move || files(&folder).iter().filter_map(read).collect())
                        .await?)
                }
                Place::Nowhere => Ok(Vec::new()),
            }
        };
        self.attempt("read its earlier results", PATIENCE, reading).await
    }

    pub async fn keep(&self, hardware: Hardware, result: HostResult) {
        let keeping = async {
            match &self.place {
                Place::Analyzers(analyzers) => {
                    let record = ProbeRecord { cluster: self.cluster.clone(), hardware, result };
                    loop {
                        match ask_any(analyzers, |client, url| client.post(url).json(&record)).await
                        {
                            Err(error) if self.is_for_a_case && error.is::<reqwest::Error>() => {
                                sleep(RETRY).await
                            }
                            sent => break sent.map(drop),
                        }
                    }
                }
                Place::Folder(root) if !result.measurements.is_empty() => {
                    let folder = self.own_folder(root, &hardware);
                    spawn_blocking(move || save(&folder, &result)).await?
                }
                _ => Ok(()),
            }
        };
        let patience = if self.is_for_a_case { PATIENCE_FOR_A_CASE } else { PATIENCE };
        self.attempt("keep its result", patience, keeping).await
    }

    async fn attempt<T: Default>(
        &self,
        what: &str,
        patience: Duration,
        work: impl Future<Output = Result<T>>,
    ) -> T {
        let done = timeout(patience, work).await.context("no answer came").flatten();
        let warn = |error: &_| {
            say(&crate::text::plain(&format!("{} cannot {what}: {error:#}", self.host)))
        };
        done.inspect_err(warn).unwrap_or_default()
    }
}

async fn ask_any(
    analyzers: &[(Client, Url)],
    request: impl Fn(&Client, Url) -> RequestBuilder,
) -> Result<Vec<u8>> {
    let mut answer = Err(anyhow!("no analyzer is named"));
    for (client, url) in analyzers {
        let request = request(client, url.join(PATH.trim_start_matches('/'))?);
        answer = fetch(request.timeout(PATIENCE / analyzers.len() as u32)).await;
        if answer.is_ok() {
            break;
        }
    }
    answer
}

/// Newest first.
fn files(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut files =
        Vec::from_iter(paths.filter(|path| path.extension().is_some_and(|it| it == "json")));
    files.sort_by(|a, b| b.cmp(a));
    files
}

fn save(folder: &Path, result: &HostResult) -> Result<()> {
    fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    fs::write(folder.join(format!("{:015.3}.json", result.time_s)), serde_json::to_vec(result)?)?;
    Ok(files(folder).iter().skip(MAX_FILES).try_for_each(fs::remove_file)?)
}
