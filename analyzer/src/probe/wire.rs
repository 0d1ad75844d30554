//! What the leading host and a member tell each other, as lines of JSON.

use anyhow::{Context, Result, ensure};
use laggard_probe::{HostLog, HostResult, Reading, Test, Trouble};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::net::IpAddr;
use std::time::Duration;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// A whole log of eight devices has about 20 KiB.
const MAX_LINE_BYTES: u64 = 1 << 20;
pub const HEARTBEAT: Duration = Duration::from_secs(1);
/// A leading host that is silent for this long is given up.
pub const SILENCE: Duration = Duration::from_secs(10);
/// How long PyTorch may take to load from a cold disk, and to open the devices.
pub const START_TIME: Duration = Duration::from_secs(45);

#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub key: String,
    pub number: usize,
    pub host: String,
}

/// From a member, after its [`Hello`].
#[derive(Serialize, Deserialize)]
pub enum Answer {
    /// With all that it has measured under earlier leaders.
    Ready {
        log: HostLog,
        store_port: u16,
    },
    Done {
        readings: Vec<Reading>,
        trouble: Option<(Trouble, String)>,
    },
}

/// From the leading host.
#[derive(Clone, Serialize, Deserialize)]
pub enum Message {
    /// The number, name and address of each host that may lead.
    Alive(Vec<(usize, String, IpAddr)>),
    Run(Order),
    Result(Box<HostResult>),
    /// The run has begun without this host, which must not take that for a leader's failure.
    TooLate,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Order {
    pub test: Test,
    pub round: usize,
    pub seconds: f64,
    /// After this it has hung.
    pub timeout_s: f64,
    pub partner: Option<usize>,
    pub group: Group,
}

/// How the members of a collective find each other.
#[derive(Clone, Serialize, Deserialize)]
pub struct Group {
    pub name: String,
    pub store: (IpAddr, u16),
    /// The member's address as its partner can reach it.
    pub own_address: IpAddr,
    pub rank_in_pair: Option<usize>,
}

pub async fn send(stream: &mut (impl AsyncWrite + Unpin), message: &impl Serialize) -> Result<()> {
    Ok(stream.write_all((serde_json::to_string(message)? + "\n").as_bytes()).await?)
}

pub async fn receive<T: DeserializeOwned>(stream: &mut (impl AsyncBufRead + Unpin)) -> Result<T> {
    let mut line = Vec::new();
    ensure!(stream.take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await? > 0, "it has ended");
    serde_json::from_slice(&line).context("what it said cannot be read")
}
