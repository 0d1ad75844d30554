//! Which job each pod on this node belongs to, from the API server.

use super::process::job;
use crate::board::Panel;
use crate::reason::{Fault, Reason};
use crate::{Agent, client, lock};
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

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    uid: String,
    namespace: String,
    labels: HashMap<String, String>,
    annotations: HashMap<String, String>,
    owner_references: Vec<Owner>,
}

#[derive(Deserialize)]
struct Owner {
    kind: String,
    name: String,
}

impl Metadata {
    /// Replicas of a Deployment and the like do not wait for each other, so they form no job.
    fn job(&self) -> Option<JobRef> {
        let label = |name: &str| self.labels.get(name).map(String::as_str);
        let named = |kind: &str, name: &str, attempt| {
            job(&format!("{}/{}/{name}", self.namespace, kind.to_lowercase()), attempt)
        };
        if let Some(name) = label("jobset.sigs.k8s.io/jobset-name") {
            let attempt = label("jobset.sigs.k8s.io/restart-attempt").and_then(|n| n.parse().ok());
            return named("jobset", name, attempt);
        }
        let owner = self.owner_references.iter().find(|owner| owner.kind.ends_with("Job"));
        if let Some(name) = label("training.kubeflow.org/job-name") {
            // An MPIJob's launcher belongs to a plain Job.
            let kind = match (owner, label("training.kubeflow.org/operator-name")) {
                (Some(owner), _) if owner.kind != "Job" => &owner.kind,
                (_, Some("mpi-operator")) => "mpijob",
                (_, operator) => operator?.trim_end_matches("-controller"),
            };
            return named(kind, name, None);
        }
        let name = label("batch.kubernetes.io/job-name");
        let owned = owner.map(|owner| (&*owner.kind, &*owner.name));
        let (kind, name) = owned.or(name.map(|name| ("job", name)))?;
        named(kind, name, None)
    }
}

pub(super) fn parse(list: &[u8]) -> serde_json::Result<HashMap<String, Option<JobRef>>> {
    let pods = serde_json::from_slice::<List>(list)?.items.into_iter().flatten();
    let entry = |Pod { metadata }| {
        // A static pod runs under the UID of its file, not that of its mirror.
        let uid = metadata.annotations.get("kubernetes.io/config.mirror").unwrap_or(&metadata.uid);
        (uid.clone(), metadata.job())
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
