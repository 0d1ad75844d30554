//! Which host, device and job a series is of.

use laggard_telemetry::pod::{LABELS, Metadata};
use laggard_telemetry::sample::JobRef;

/// A series' labels, or a row's cells by their columns. Letter case does not count.
#[derive(Clone, Copy)]
pub struct Labels<'a>(pub &'a [(String, String)]);

/// The job that a GPU's labels give.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Workload {
    /// Under the id that its scheduler and our agents give it.
    Named(JobRef),
    /// Made from a pod's name, which the scheduler does not know as a job's.
    Guessed(JobRef),
}

impl Workload {
    pub fn job(&self) -> &JobRef {
        let (Workload::Named(job) | Workload::Guessed(job)) = self;
        job
    }
}

pub const HOST: &[&str] =
    &["hostname", "host", "node", "nodename", "node_name", "kubernetes_node", "instance"];
pub const GPU: &[&str] = &["gpu", "gpu_id", "gpu_index", "device", "uuid"];

/// The letters of the random part of a pod's name.
const RANDOM_LETTERS: &str = "bcdfghjklmnpqrstvwxz2456789";
/// The parts of a pod's name that say what it does in its job.
const ROLES: [&str; 7] = ["master", "worker", "workers", "launcher", "chief", "head", "leader"];

impl<'a> Labels<'a> {
    /// The first of these labels that has a value.
    pub fn any(self, names: &[&str]) -> Option<&'a str> {
        let find = |name: &&str| {
            let is_it = |(key, value): &&(String, String)| {
                key.eq_ignore_ascii_case(name) && !value.is_empty()
            };
            self.0.iter().find(is_it).map(|(_, value)| &**value)
        };
        names.iter().find_map(find)
    }

    /// The scraped address, without its port.
    pub fn address(self) -> Option<&'a str> {
        let instance = self.any(&["instance"])?;
        let host = instance.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok());
        Some(host.map_or(instance, |(host, _)| host))
    }

    /// In a pod that is not told its node, the exporter gives its pod's name as the host's.
    pub fn host(self) -> Option<&'a str> {
        let is_a_host = |name: &&str| !name.contains("dcgm-exporter") && *name != "localhost";
        let mut named = HOST[..HOST.len() - 1].iter().filter_map(|name| self.any(&[name]));
        named.find(is_a_host).or(self.address()).or(self.any(HOST))
    }

    pub fn workload(self) -> Option<Workload> {
        if let Some(id) = self.any(&["hpc_job", "exported_hpc_job", "job_id"]) {
            return Some(Workload::Named(JobRef { id: id.into(), attempt: 0 }));
        }
        // Unless Prometheus honours the exporter's labels, `pod` is the exporter's own.
        let pod =
            self.any(&["exported_pod", "pod", "pod_name"]).filter(|it| !it.contains("dcgm"))?;
        let namespace = self.any(&["exported_namespace", "namespace", "pod_namespace"]);
        let mut metadata = Metadata::default();
        metadata.namespace = namespace.unwrap_or("default").into();
        for label in LABELS {
            let spelled = label.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
            let spellings = ["", "label_", "pod_label_"].map(|prefix| format!("{prefix}{spelled}"));
            let value = self.any(&spellings.each_ref().map(|it| &**it));
            metadata.labels.extend(value.map(|value| (label.into(), value.into())));
        }
        let job = |id: String| JobRef { id: id.into(), attempt: metadata.attempt() };
        match metadata.job() {
            Some(id) => Some(Workload::Named(job(id.to_string()))),
            None => {
                let stem = shared_stem(pod)?;
                Some(Workload::Guessed(job(format!("{}/pods/{stem}", metadata.namespace))))
            }
        }
    }
}

/// What the names of one job's pods have in common. `None` for a Deployment's replica, which waits
/// for no other.
fn shared_stem(pod: &str) -> Option<&str> {
    fn without(name: &str, last: impl Fn(&str) -> bool) -> &str {
        name.rsplit_once('-').filter(|(_, part)| last(part)).map_or(name, |(stem, _)| stem)
    }
    let is_random = |part: &str| part.chars().all(|letter| RANDOM_LETTERS.contains(letter));
    let name = without(pod, |part| part.len() == 5 && is_random(part));
    let is_template_hash = |part: &str| (8..=10).contains(&part.len()) && is_random(part);
    if name != pod && without(name, is_template_hash) != name {
        return None;
    }
    // Only one index goes: the number before it may be what tells one run from the next.
    let name = without(name, |part| part.parse::<u16>().is_ok());
    Some(without(name, |part| ROLES.contains(&part)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn job(labels: &[(&str, &str)]) -> Option<String> {
        let labels: Vec<_> =
            labels.iter().map(|&(key, value)| (key.into(), value.into())).collect();
        Labels(&labels).workload().map(|it| format!("{} {}", it.job().id, it.job().attempt))
    }

    #[test]
    fn the_pods_of_one_job_share_a_stem_and_those_of_two_runs_do_not() {
        for (pod, stem) in [
            ("llama-master-0", Some("llama")),
            ("llama-worker-12", Some("llama")),
            ("sweep-7-3-x7k2p", Some("sweep-7")),
            ("sweep-8-worker-3", Some("sweep-8")),
            ("train-20260100", Some("train-20260100")),
            ("notebook", Some("notebook")),
            ("serving-7d9f8c6b5d-x7k2p", None),
        ] {
            assert_eq!(shared_stem(pod), stem, "{pod}");
        }
    }

    #[test]
    fn a_job_comes_from_the_workloads_labels_and_never_from_the_exporters_pod() {
        let exporter = [("pod", "nvidia-dcgm-exporter-x7k2p"), ("namespace", "gpu-operator")];
        assert_eq!(job(&exporter), None);
        let pod = [("exported_pod", "a-w-0-1-x7k2p"), ("exported_namespace", "ml")];
        assert_eq!(job(&[exporter, pod].concat()).unwrap(), "ml/pods/a-w-0 0");
        let set =
            [("jobset_sigs_k8s_io_jobset_name", "a"), ("jobset_sigs_k8s_io_restart_attempt", "2")];
        assert_eq!(job(&[exporter, pod, set].concat()).unwrap(), "ml/jobset/a 2");
        assert_eq!(job(&[("hpc_job", "4711")]).unwrap(), "4711 0");
    }
}
