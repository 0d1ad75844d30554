//! Which job each pod on this node belongs to, from the API server.

use super::process::job;
use crate::board::Panel;
use crate::reason::{Fault, Reason};
use crate::{Agent, client, lock};
use laggard_telemetry::pod::Metadata;
use laggard_telemetry::sample::JobRef;
use reqwest::{Client, Url};
use serde::Deserialize;
use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::sync::Notify;

const MAX_REPLY_BYTES: usize = 32 << 20;
const METADATA_ONLY: &str =
    "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";
/// The pause after a listing, which doubles while listings fail or bring nothing new.
const LEAST_PAUSE: Duration = Duration::from_secs(1);
const MOST_PAUSE: Duration = Duration::from_secs(30);

/// The pods of this node by UID, as of the last listing.
#[derive(Default)]
pub struct Pods {
    pub(super) jobs: Mutex<HashMap<String, Option<JobRef>>>,
    wanted: Notify,
}

impl Pods {
    /// `None` until the pod has been listed. A pod's labels are set once, so only a miss asks.
    pub fn job(&self, uid: &str) -> Option<Option<JobRef>> {
        let job = lock(&self.jobs).get(uid).cloned();
        if job.is_none() {
            self.wanted.notify_one();
        }
        job
    }
}

#[derive(Deserialize)]
struct List {
    items: Option<Vec<Pod>>,
}

#[derive(Deserialize)]
struct Pod {
    metadata: Metadata,
}

pub(super) fn parse(list: &[u8]) -> serde_json::Result<HashMap<String, Option<JobRef>>> {
    let pods = serde_json::from_slice::<List>(list)?.items.into_iter().flatten();
    let entry = |Pod { metadata }| {
        // A static pod runs under the UID of its file, not that of its mirror.
        let uid = metadata.annotation("kubernetes.io/config.mirror").unwrap_or(&metadata.uid);
        let named = metadata.job().and_then(|id| job(&id.to_string(), Some(metadata.attempt())));
        (uid.to_owned(), named)
    };
    Ok(pods.map(entry).collect())
}

pub struct Lister {
    agent: Arc<Agent>,
    client: Client,
    url: Url,
    panel: Panel,
}

impl Lister {
    pub fn new(agent: &Arc<Agent>, url: &Url) -> anyhow::Result<Self> {
        let client = client::build(url, Some(&agent.args.kubernetes_credentials.join("ca.crt")))?;
        let panel = agent.board.panel("kubernetes", "", f64::INFINITY);
        Ok(Lister { agent: agent.clone(), client, url: url.clone(), panel })
    }

    pub async fn run(self) {
        let Some(pods) = &self.agent.jobs.pods else { return };
        let mut pause = LEAST_PAUSE;
        loop {
            let listed = self.list().await;
            pause = (pause * 2).min(MOST_PAUSE);
            match &listed {
                Ok(jobs) => {
                    if std::mem::replace(&mut *lock(&pods.jobs), jobs.clone()) != *jobs {
                        pause = LEAST_PAUSE;
                    }
                    self.panel.show([]);
                }
                Err(fault) => self.panel.fail(fault.clone()),
            }
            tokio::time::sleep(pause.mul_f64(rand::random_range(0.5..1.0))).await;
            if listed.is_ok() {
                pods.wanted.notified().await;
            }
        }
    }

    async fn list(&self) -> Result<HashMap<String, Option<JobRef>>, Fault> {
        let node = format!("spec.nodeName={}", self.agent.name);
        let request = (self.client.get(client::below(&self.url, "/api/v1/pods")))
            // Version 0 is answered from the server's cache, which spares etcd.
            .query(&[("fieldSelector", &*node), ("resourceVersion", "0")])
            .header(reqwest::header::ACCEPT, METADATA_ONLY);
        let token_file = self.agent.args.kubernetes_credentials.join("token");
        let response = client::send(request, Some(&token_file)).await?;
        parse(&client::body(response, MAX_REPLY_BYTES).await?).map_err(|error| {
            Fault::new(Reason::Unreachable, format!("{} sent no list of pods: {error}", self.url))
        })
    }
}
