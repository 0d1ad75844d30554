//! This VM's identity and place, from Compute Engine's metadata service.

use crate::board::Panel;
use crate::reason::{Fault, Reason};
use crate::{Agent, client, lock};
use laggard_telemetry::wire::{MAX_LABELS, MAX_NAME_BYTES};
use reqwest::{Client, Url};
use std::sync::Arc;
use std::time::Duration;

/// A live migration changes the physical host under a running VM.
const REFRESH: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_secs(5);
const MAX_REPLY_BYTES: usize = 4096;

#[derive(Default, serde::Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Topology {
    cluster: String,
    block: String,
    #[serde(alias = "subblock")]
    sub_block: String,
    host: String,
}

pub struct Metadata {
    agent: Arc<Agent>,
    client: Client,
    url: Url,
    panel: Panel,
}

impl Metadata {
    pub fn new(agent: &Arc<Agent>, url: &Url) -> anyhow::Result<Self> {
        let panel = agent.board.panel("google_metadata", "", f64::INFINITY);
        Ok(Self {
            agent: agent.clone(),
            client: client::build(url, None)?,
            url: url.clone(),
            panel,
        })
    }

    pub async fn run(self) {
        loop {
            let wait = match self.refresh().await {
                Ok(()) => {
                    self.panel.show([]);
                    REFRESH
                }
                Err(fault) => {
                    self.panel.fail(fault);
                    RETRY
                }
            };
            tokio::time::sleep(wait).await;
        }
    }

    async fn get(&self, key: &str) -> Result<String, Fault> {
        let request = self.client.get(client::below(&self.url, "/computeMetadata/v1/") + key);
        let response = client::send(request.header("Metadata-Flavor", "Google"), None).await?;
        let body = client::body(response, MAX_REPLY_BYTES).await?;
        Ok(String::from_utf8_lossy(&body).trim().into())
    }

    async fn refresh(&self) -> Result<(), Fault> {
        let instance_id = self.get("instance/id").await?;
        let project = self.get("project/project-id").await?;
        let zone = self.get("instance/zone").await?.rsplit('/').take(1).collect();
        let Topology { cluster, block, sub_block, host: physical_host } =
            match self.get("instance/attributes/physical_host_topology").await {
                Ok(json) => serde_json::from_str(&json).unwrap_or_default(),
                // Only reserved and placed VMs have a topology.
                Err(fault) if fault.reason == Reason::Unsupported => Topology::default(),
                Err(fault) => return Err(fault),
            };
        let names = [&instance_id, &project, &zone, &cluster, &block, &sub_block, &physical_host];
        if instance_id.parse::<u64>().is_err() || names.iter().any(|n| n.len() > MAX_NAME_BYTES) {
            let detail = format!("{} is not Compute Engine's metadata service", self.url);
            return Err(Fault::new(Reason::Unreachable, detail));
        }
        let mut host = lock(&self.agent.host);
        (host.instance_id, host.project, host.zone) = (instance_id, project, zone);
        host.physical_host = physical_host;
        host.topology = self.agent.args.topology.iter().cloned().collect();
        for (key, value) in [("subblock", sub_block), ("block", block), ("cluster", cluster)] {
            if !value.is_empty() && host.topology.len() < MAX_LABELS {
                host.topology.entry(key.into()).or_insert(value);
            }
        }
        Ok(())
    }
}
