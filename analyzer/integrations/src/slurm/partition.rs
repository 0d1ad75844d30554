//! A job's partition: its settings, its nodes, and which of them can take a suspect's place.

use super::hostlist;
use super::job::Job;
use super::tools::{Tools, field, unreadable};
use laggard_cases_core::outside::ActionError;
use std::collections::BTreeMap;

/// The states in which a node takes jobs, once it has room.
const IN_SERVICE: [&str; 6] = ["allocated", "completing", "idle", "mixed", "planned", "reserved"];

pub(super) struct Partition {
    /// What `scontrol show partition` prints.
    pub record: String,
    pub nodes: BTreeMap<String, Member>,
    /// The base block of each node. Empty unless the topology is `block`.
    blocks: BTreeMap<String, usize>,
}

/// A node as `sinfo` lists it.
pub(super) struct Member {
    state: String,
    cpus: u32,
    memory_mb: u64,
    gres: String,
    features: String,
    /// Why it is out of service.
    pub reason: Option<String>,
}

impl Partition {
    pub async fn read(tools: &Tools, name: &str) -> Result<Partition, ActionError> {
        let record = tools.ask("scontrol", &["--all", "show", "partition", name]).await?;
        let blocks = blocks(tools, field(&record, "Topology")).await?;
        Ok(Partition { nodes: members(tools, name).await?, record, blocks })
    }

    pub fn has_blocks(&self) -> bool {
        !self.blocks.is_empty()
    }

    /// A spare for each suspect, among the idle nodes that are `allowed`.
    pub fn spares(
        &self,
        job: &Job,
        suspects: &[String],
        allowed: impl Fn(&str) -> bool,
    ) -> Result<Vec<String>, ActionError> {
        let mut idle: Vec<_> =
            self.nodes.iter().filter(|(name, node)| node.is_idle() && allowed(name)).collect();
        // Slurm, too, takes the nodes that are powered up first.
        idle.sort_by_key(|(_, node)| node.state.ends_with(['~', '#']));
        let mut spares = Vec::new();
        for name in suspects {
            let fits = |(spare, node): &(&String, &Member)| {
                self.nodes.get(name).is_some_and(|suspect| node.can_replace(suspect, job))
                    && self.blocks.get(*spare) == self.blocks.get(name)
            };
            let Some(index) = idle.iter().position(fits) else {
                let place = if self.has_blocks() { " in the same block" } else { "" };
                return Err(ActionError::NoSpare(format!(
                    "partition {} has no idle node like {name}{place} that the job may use",
                    job.partition
                )));
            };
            spares.push(idle.remove(index).0.clone());
        }
        Ok(spares)
    }
}

pub(super) async fn members(
    tools: &Tools,
    partition: &str,
) -> Result<BTreeMap<String, Member>, ActionError> {
    let format = "%N|%T|%c|%m|%G|%f|%E";
    let arguments = ["--noheader", "--Node", "--partition", partition, "--format", format];
    Ok(tools.ask("sinfo", &arguments).await?.lines().filter_map(Member::parse).collect())
}

async fn blocks(
    tools: &Tools,
    topology: Option<&str>,
) -> Result<BTreeMap<String, usize>, ActionError> {
    let arguments: Vec<_> = ["show", "topology"].into_iter().chain(topology).collect();
    let mut output = tools.run("scontrol", &arguments).await?;
    // It exits 0 even when the controller does not answer.
    output.success &= !output.stderr.contains("slurm_load_topo");
    let mut blocks = BTreeMap::new();
    for (index, line) in output.checked()?.lines().enumerate() {
        if line.starts_with("BlockName=") {
            let nodes = hostlist::expand(field(line, "Nodes").unwrap_or_default());
            let nodes = nodes.ok_or_else(|| unreadable("scontrol", line))?;
            blocks.extend(nodes.into_iter().map(|node| (node, index)));
        }
    }
    Ok(blocks)
}

impl Member {
    fn parse(line: &str) -> Option<(String, Member)> {
        let [name, state, cpus, memory, gres, features, reason] =
            line.trim().splitn(7, '|').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        // The reason may be that of an earlier drain. A suffix other than these tells of a reboot,
        // a power-down or a node that does not answer.
        let in_service = IN_SERVICE.contains(&state.trim_end_matches(['~', '#', '+', '-', '$']));
        let member = Member {
            state: state.into(),
            cpus: cpus.parse().ok()?,
            memory_mb: memory.parse().ok()?,
            // The brackets tell which sockets the devices are on.
            gres: gres.split(['(', ')']).step_by(2).collect(),
            features: features.into(),
            reason: (!in_service).then(|| format!("{state:.30}, {reason:.300}")),
        };
        Some((name.into(), member))
    }

    /// A cloud node that is powered down (`~`) or powering up (`#`) is idle too, and so is one that
    /// backfill has `planned` for a queued job.
    pub fn is_idle(&self) -> bool {
        matches!(self.state.trim_end_matches(['~', '#']), "idle" | "planned" | "reserved")
    }

    /// Whether it is idle, or will be once its last job's epilog has run.
    pub fn is_free(&self) -> bool {
        self.is_idle() || self.state == "completing"
    }

    /// Whether Slurm knows of no difference in their hardware.
    pub fn is_like(&self, other: &Member) -> bool {
        (&self.gres, self.cpus) == (&other.gres, other.cpus)
    }

    /// From a `Gres` such as `gpu:h100:8,nic:4`.
    pub fn gpu_count(&self) -> Option<u32> {
        let gpus = self.gres.split(',').filter(|item| item.starts_with("gpu:"));
        gpus.filter_map(|item| item.rsplit(':').next()?.parse().ok()).reduce(u32::saturating_add)
    }

    /// Whether it has all that a job may be using on the suspect.
    fn can_replace(&self, suspect: &Member, job: &Job) -> bool {
        let has = |node: &Member, feature| node.features.split(',').any(|own| own == feature);
        let mut asked_for = job.constraint.split(['&', '|', ',', '*', '(', ')', '[', ']']);
        self.gres == suspect.gres
            && self.cpus >= suspect.cpus
            && self.memory_mb >= suspect.memory_mb
            && asked_for.all(|name| name.is_empty() || has(self, name) || !has(suspect, name))
    }
}
