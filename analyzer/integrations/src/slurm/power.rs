//! Power saving. A cloud node that is powered down comes back as a new VM under its old name, and
//! with `idle_on_node_suspend` it loses its drain too (Slurm's `power_save.c`).

use super::hostlist;
use super::node::Node;
use super::tools::{Tools, field, set};
use laggard_cases_core::outside::ActionError;
use std::collections::BTreeSet;

/// The first release in which `scontrol` changes `SuspendExcNodes`.
const FIRST_TO_EXCLUDE: (u32, u32) = (23, 2);

/// What `scontrol show config` prints.
pub(super) struct PowerSaving(String);

impl PowerSaving {
    pub async fn read(tools: &Tools) -> Result<PowerSaving, ActionError> {
        tools.ask("scontrol", &["show", "config"]).await.map(PowerSaving)
    }

    fn setting(&self, key: &str) -> Option<&str> {
        let mut settings = self.0.lines().filter_map(|line| line.split_once('='));
        set(settings.find(|(name, _)| name.trim() == key)?.1)
    }

    fn lists(&self, key: &str, item: &str) -> bool {
        self.setting(key).is_some_and(|list| list.split(',').any(|listed| listed == item))
    }

    /// Whether it powers down the idle nodes of the partition with this record.
    pub fn applies_to(&self, partition: &str) -> bool {
        let time = field(partition, "SuspendTime").filter(|time| *time != "GLOBAL");
        let time = time.or(self.setting("SuspendTime")).unwrap_or_default();
        let name = field(partition, "PartitionName").unwrap_or_default();
        self.setting("SuspendProgram").is_some()
            && time.starts_with(|c: char| c.is_ascii_digit())
            && !self.lists("SuspendExcParts", name)
    }

    /// The nodes that `SuspendExcNodes` names. An entry `NODES:COUNT` promises none of its nodes.
    pub fn excluded(&self) -> BTreeSet<String> {
        let list = self.setting("SuspendExcNodes").filter(|list| !list.contains(':'));
        list.and_then(hostlist::expand).into_iter().flatten().collect()
    }

    /// Why Laggard cannot add to `SuspendExcNodes`.
    pub fn obstacle(&self) -> Option<&'static str> {
        let version = self.setting("SLURM_VERSION").unwrap_or_default();
        let mut numbers = version.split('.').map_while(|number| number.parse::<u32>().ok());
        if numbers.next().zip(numbers.next()).is_none_or(|release| release < FIRST_TO_EXCLUDE) {
            return Some("Slurm before 23.02 cannot change SuspendExcNodes while it runs");
        }
        let has_count = self.setting("SuspendExcNodes").is_some_and(|list| list.contains(':'));
        has_count.then_some("Slurm cannot add to a SuspendExcNodes that has a count")
    }
}

pub(super) async fn exclude(tools: &Tools, nodes: &str) -> Result<(), ActionError> {
    if nodes.is_empty() {
        return Ok(());
    }
    tools.scontrol(&["update", &format!("SuspendExcNodes+={nodes}")]).await
}

/// Takes nodes out of `SuspendExcNodes` again, but for the suspects that Laggard still keeps
/// drained, whose VMs a report will need. Says whether none is left.
pub(super) async fn include(
    tools: &Tools,
    nodes: &str,
    suspects: &[String],
) -> Result<bool, ActionError> {
    let mut nodes = hostlist::expand(nodes).unwrap_or_default();
    if !nodes.is_empty() {
        let excluded = PowerSaving::read(tools).await?.excluded();
        nodes.retain(|node| excluded.contains(node));
    }
    let mut done = Vec::new();
    for name in &nodes {
        let is_needed = suspects.contains(name)
            && Node::read(tools, name).await?.is_some_and(|node| node.is_marked());
        done.extend((!is_needed).then(|| name.clone()));
    }
    if !done.is_empty() {
        let setting = format!("SuspendExcNodes-={}", hostlist::compress(&done));
        tools.scontrol(&["update", &setting]).await?;
    }
    Ok(done.len() == nodes.len())
}
