//! What tells one machine from another when names are reused.

use laggard_detect::view::HostInfo;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A host's identity. Empty means unknown.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Hardware {
    pub gpu_uuids: Vec<String>,
    pub physical_host: String,
    pub instance_id: String,
}

/// Whether two texts are equal, if both are known.
pub(crate) fn agree(a: &str, b: &str) -> Option<bool> {
    (!a.is_empty() && !b.is_empty()).then_some(a == b)
}

impl Hardware {
    pub(crate) fn of(host: &HostInfo) -> Self {
        Hardware {
            gpu_uuids: host.gpu_uuids.iter().filter(|uuid| !uuid.is_empty()).cloned().collect(),
            physical_host: host.identity.physical_host.clone(),
            instance_id: host.identity.instance_id.clone(),
        }
    }

    /// Whether this is the same machine, by the best identity that both have.
    pub(crate) fn is(&self, other: &Hardware) -> Option<bool> {
        if !self.gpu_uuids.is_empty() && !other.gpu_uuids.is_empty() {
            return Some(self.gpu_uuids.iter().any(|uuid| other.gpu_uuids.contains(uuid)));
        }
        agree(&self.physical_host, &other.physical_host)
            .or_else(|| agree(&self.instance_id, &other.instance_id))
    }

    /// All that is known of it, the best identity first. History is kept by these.
    pub(crate) fn parts(&self) -> impl Iterator<Item = &String> {
        let others = [&self.physical_host, &self.instance_id];
        self.gpu_uuids.iter().chain(others).filter(|part| !part.is_empty())
    }

    /// The [`Self::parts`] of a host's hardware, without a copy of it.
    pub(crate) fn parts_of(host: &HostInfo) -> impl Iterator<Item = &String> {
        let others = [&host.identity.physical_host, &host.identity.instance_id];
        host.gpu_uuids.iter().chain(others).filter(|part| !part.is_empty())
    }

    /// Whether the two are one machine, or are on one physical host. An instance may move to other
    /// hardware, so its id counts only where nothing better is known.
    pub(crate) fn overlaps(&self, other: &Hardware) -> bool {
        self.is(other) == Some(true)
            || agree(&self.physical_host, &other.physical_host) == Some(true)
    }

    /// A GPU that is only missing has fallen off the bus, and is still part of the machine.
    fn lacks_a_gpu_of(&self, seen: &Hardware) -> bool {
        seen.gpu_uuids.iter().any(|uuid| !self.gpu_uuids.contains(uuid))
    }

    /// The indices of its GPUs that `seen` has others in place of.
    pub(crate) fn replaced_gpus(&self, seen: &Hardware) -> Vec<usize> {
        let has_new = self.lacks_a_gpu_of(seen);
        let gone = |index: &usize| has_new && !seen.gpu_uuids.contains(&self.gpu_uuids[*index]);
        (0..self.gpu_uuids.len()).filter(gone).collect()
    }

    /// Takes what is known in a later sighting of the same machine.
    pub(crate) fn update(&mut self, seen: &Hardware) {
        if self.lacks_a_gpu_of(seen) {
            self.gpu_uuids.clone_from(&seen.gpu_uuids);
        }
        if !seen.physical_host.is_empty() {
            self.physical_host.clone_from(&seen.physical_host);
        }
        if !seen.instance_id.is_empty() {
            self.instance_id.clone_from(&seen.instance_id);
        }
    }
}
