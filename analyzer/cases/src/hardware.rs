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
fn agree(a: &str, b: &str) -> Option<bool> {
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

    /// The GPUs and the physical host, by which history is kept.
    pub(crate) fn parts(&self) -> impl Iterator<Item = &String> {
        self.gpu_uuids.iter().chain(Some(&self.physical_host).filter(|host| !host.is_empty()))
    }

    /// Whether the two have a GPU or the physical host in common.
    pub(crate) fn overlaps(&self, other: &Hardware) -> bool {
        self.parts().any(|part| other.parts().any(|theirs| theirs == part))
    }

    /// Takes what is known in a later sighting of the same machine.
    pub(crate) fn update(&mut self, seen: &Hardware) {
        if !seen.gpu_uuids.is_empty() {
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
