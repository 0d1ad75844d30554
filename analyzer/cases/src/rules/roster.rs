//! The hosts of a slow job, by which a move is told from other changes.

use crate::observation::SeenJob;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Roster {
    pub hosts: BTreeSet<String>,
    pub pattern: Option<u32>,
    /// Which machine each host was, where that is known.
    machines: BTreeMap<String, String>,
    /// Since when each host that has joined or left the job has done so.
    changing_s: BTreeMap<String, f64>,
}

impl Roster {
    /// Takes the job as it runs with its suspects. Hosts leave and join one by one as a move begins,
    /// so a change counts only once it has lasted for `grace_s`.
    pub fn update(&mut self, job: &SeenJob, now_s: f64, grace_s: f64) {
        if self.hosts.is_empty() {
            self.hosts.clone_from(&job.hosts);
        }
        let since =
            |host: &String| (host.clone(), self.changing_s.get(host).copied().unwrap_or(now_s));
        self.changing_s = self.hosts.symmetric_difference(&job.hosts).map(since).collect();
        for (host, _) in self.changing_s.extract_if(.., |_, since_s| now_s - *since_s >= grace_s) {
            if !self.hosts.remove(&host) {
                self.hosts.insert(host);
            }
        }
        self.machines.extend(job.machines.clone());
        self.machines.retain(|host, _| self.hosts.contains(host));
        self.pattern = job.result.pattern.or(self.pattern);
    }

    /// A host that the job has kept by name only, as when a cloud node was powered down meanwhile.
    pub fn rebuilt_host<'a>(&self, job: &'a SeenJob) -> Option<&'a String> {
        let differs = |host: &&String| {
            self.machines.get(*host).is_some_and(|was| *was != job.machines[*host])
        };
        job.machines.keys().find(differs)
    }
}
