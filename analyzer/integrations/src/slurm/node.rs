//! A node as `scontrol show node` has it, and Laggard's drain of it.

use super::tools::{Tools, field, unreadable};
use crate::command::plain_name;
use laggard_cases_core::outside::{ActionError, Cordon};
use std::net::{IpAddr, Ipv4Addr};

/// How Laggard's drain reasons start. Google's Slurm files a report by itself for the reasons
/// `PERFORMANCE`, `SDC`, `XID` and `unspecified`, and HyperPod acts on `Action:Replace`, so a trial
/// drain must never look like those.
const MARK: &str = "straggler: laggard case ";
/// The reason that Cluster Toolkit's `slurmsync.py` gives a node whose VM has stopped.
const VM_STOPPED: &str = "Instance terminated";
/// Lines of free text, in which anything may look like a field.
const TEXT_LINES: [&str; 4] = ["Reason=", "Comment=", "Extra=", "OS="];

pub(super) struct Node {
    name: String,
    /// Why it is out of service.
    pub reason: Option<String>,
    /// The rest of its record.
    fields: String,
}

pub(super) async fn drain(tools: &Tools, host: &str, case: i64) -> Result<Cordon, ActionError> {
    let node = Node::read(tools, host).await?;
    let node = node.ok_or_else(|| ActionError::Refused(format!("Slurm has no node {host}")))?;
    // A second drain would replace the first one's reason.
    if let Some(reason) = node.reason.as_ref().filter(|_| !node.is_marked()) {
        return Ok(Cordon::Theirs(reason.clone()));
    }
    let (node, reason) = (format!("NodeName={host}"), format!("Reason={MARK}{case}"));
    tools.scontrol(&["update", &node, "State=DRAIN", &reason]).await?;
    Ok(Cordon::Ours)
}

/// Ends a drain if it is Laggard's, and says whether it was.
pub(super) async fn resume(tools: &Tools, host: &str) -> Result<bool, ActionError> {
    let ours = Node::read(tools, host).await?.is_some_and(|node| node.is_marked());
    if ours {
        tools.scontrol(&["update", &format!("NodeName={host}"), "State=RESUME"]).await?;
    }
    Ok(ours)
}

impl Node {
    /// `None` if Slurm has no such node. Unlike `sinfo`, this finds one that is in no partition.
    pub async fn read(tools: &Tools, host: &str) -> Result<Option<Node>, ActionError> {
        let output = tools.run("scontrol", &["--all", "show", "node", plain_name(host)?]).await?;
        if output.stdout.trim() == format!("Node {host} not found") {
            return Ok(None);
        }
        let record = output.checked()?;
        Node::parse(host, &record).map(Some).ok_or_else(|| unreadable("scontrol", &record))
    }

    fn parse(host: &str, record: &str) -> Option<Node> {
        let lines = || record.lines().map(str::trim);
        let is_text = |line: &&str| TEXT_LINES.iter().any(|start| line.starts_with(start));
        let fields = lines().filter(|line| !is_text(line)).collect::<Vec<_>>().join(" ");
        // Who gave the reason, and when, follows it in brackets.
        let reason = lines().find_map(|line| line.strip_prefix("Reason=")).unwrap_or("none given");
        let reason = reason.rsplit_once(" [").map_or(reason, |(text, _)| text);
        // Slurm 24.11 goes on showing the reason of a node that has been resumed.
        let mut flags = field(&fields, "State")?.split(['+', '*']);
        let is_out = flags.any(|flag| matches!(flag, "DRAIN" | "DOWN" | "FAIL"));
        let reason = is_out.then(|| format!("{reason:.300}"));
        (field(&fields, "NodeName")? == host).then(|| Node { name: host.into(), reason, fields })
    }

    pub fn is_marked(&self) -> bool {
        self.reason.as_ref().is_some_and(|reason| reason.starts_with(MARK))
    }

    pub fn address(&self) -> Option<&str> {
        field(&self.fields, "NodeAddr")
    }

    pub fn partitions(&self) -> impl Iterator<Item = &str> {
        field(&self.fields, "Partitions").into_iter().flat_map(|list| list.split(','))
    }

    /// What a person must do before it works again, apart from ending Laggard's drain.
    pub fn remaining_steps(&self) -> Vec<String> {
        let (name, state) = (&self.name, field(&self.fields, "State").unwrap_or_default());
        let resume = format!("`scontrol update NodeName={name} State=RESUME`");
        let step = match self.reason.as_deref().filter(|_| !self.is_marked()) {
            Some(VM_STOPPED) => {
                format!(
                    "The VM of {name} has stopped. Once it is repaired, start it and run {resume}."
                )
            }
            Some(reason) => format!(
                "{name} is out of service for a reason that is not Laggard's, {reason:?}. Once that \
                 is dealt with, run {resume}."
            ),
            None if state.contains("NOT_RESPONDING") && !state.contains("POWER") => {
                format!("{name} does not answer Slurm. Start its machine, or its slurmd.")
            }
            None => return Vec::new(),
        };
        vec![step]
    }

    /// Its machine's id, host name or IPv4 address, where that says more than the node's name.
    pub async fn instance_name(&self, tools: &Tools) -> Result<Option<String>, ActionError> {
        let name = &self.name;
        if let Some(id) = field(&self.fields, "InstanceId") {
            return Ok(Some(id.into()));
        }
        let [host_name, address] = ["NodeHostName", "NodeAddr"].map(|key| field(&self.fields, key));
        let own_name = host_name.filter(|host| is_name(host) && !extends(host, name, &['.']));
        // An address often names one of the machine's interfaces, as in `gpu01-ib`.
        let address_name = address.filter(|address| {
            let of = |machine| extends(address, machine, &['.', '-']);
            is_name(address) && !of(name) && !own_name.is_some_and(of)
        });
        match (own_name, address_name) {
            (Some(host), Some(address)) => Err(ActionError::Refused(format!(
                "Slurm has node {name} on {host} but at the address {address}; set its InstanceId"
            ))),
            (Some(host), None) => self.alone_on(tools, host).await.map(|()| Some(host.into())),
            (None, Some(address)) => Ok(Some(address.into())),
            (None, None) => Ok(address
                .filter(|address| address.parse().is_ok_and(|ip: Ipv4Addr| !ip.is_loopback()))
                .map(Into::into)),
        }
    }

    /// A report of a machine that runs several nodes would end the jobs of them all.
    async fn alone_on(&self, tools: &Tools, host: &str) -> Result<(), ActionError> {
        let arguments = ["--noheader", "--all", "--Node", "--format", "%N|%n"];
        let listing = tools.ask("sinfo", &arguments).await?;
        let mut nodes = listing.lines().filter_map(|line| line.trim().split_once('|'));
        match nodes.find(|(node, machine)| *machine == host && *node != self.name) {
            Some((other, _)) => Err(ActionError::Refused(format!(
                "Slurm has both {} and {other} on the machine {host}",
                self.name
            ))),
            None => Ok(()),
        }
    }
}

/// Whether a text can name one machine among others.
fn is_name(text: &str) -> bool {
    text.parse::<IpAddr>().is_err() && short(text) != "localhost"
}

fn short(name: &str) -> &str {
    name.split('.').next().unwrap_or_default()
}

/// Whether a name is a machine's short name, alone or with a suffix.
fn extends(name: &str, machine: &str, separators: &[char]) -> bool {
    let suffix = name.strip_prefix(short(machine));
    suffix.is_some_and(|suffix| suffix.is_empty() || suffix.starts_with(separators))
}
