"""Stands in for the controllers of JobSet, Kubeflow and Kueue, as far as suspending goes."""

import sys
import threading

KINDS = {
    "workload": ("kueue.x-k8s.io/v1beta2", "Workload"),
    "trainjob": ("trainer.kubeflow.org/v1alpha1", "TrainJob"),
    "jobset": ("jobset.x-k8s.io/v1alpha2", "JobSet"),
    "pytorchjob": ("kubeflow.org/v1", "PyTorchJob"),
    "vcjob": ("batch.volcano.sh/v1alpha1", "Job"),
    "job": ("batch/v1", "Job"),
    "pod": ("v1", "Pod"),
}


def collection(kind):
    version, name = KINDS[kind]
    return f"/{'api' if version == 'v1' else 'apis'}/{version}/namespaces/default/{name.lower()}s"


def owned_by(owner):
    reference = {key: owner[key] for key in ["apiVersion", "kind"]} | {"controller": True}
    return {"ownerReferences": [reference | {key: owner["metadata"][key] for key in ["name", "uid"]}]}


def rank_pod(owner, label, rank, spec):
    name = owner["metadata"]["name"]
    annotations = {"batch.kubernetes.io/job-completion-index": str(rank)}
    metadata = {"name": f"{name}-worker-{rank}", "labels": {label: name}, "annotations": annotations}
    return {"metadata": metadata | owned_by(owner), "spec": spec}


class Operators(threading.Thread):
    def __init__(self, cluster):
        super().__init__(daemon=True)
        self.cluster, self.ending = cluster, threading.Event()

    def run(self):
        while not self.ending.wait(0.3):
            try:
                for kind in ["workload", "trainjob", "jobset", "pytorchjob"]:
                    for item in self.all(kind):
                        getattr(self, f"sync_{kind}")(item)
            except OSError as error:
                print(f"operators: {error}", file=sys.stderr)

    def close(self):
        self.ending.set()
        self.join()

    def all(self, kind):
        return self.cluster.get(collection(kind))["items"]

    def suspend_all(self, kind, suspend):
        """Each of these controllers undoes any other change to the field."""
        for item in self.all(kind):
            if item["spec"].get("suspend", False) != suspend:
                self.cluster.patch(f"{collection(kind)}/{item['metadata']['name']}", {"spec": {"suspend": suspend}})

    def sync_workload(self, workload):
        self.suspend_all(workload["metadata"]["ownerReferences"][0]["kind"].lower(), not workload["spec"]["active"])

    def sync_trainjob(self, trainjob):
        self.suspend_all("jobset", trainjob["spec"].get("suspend", False))

    def sync_jobset(self, jobset):
        if not self.all("job"):
            spec, name = jobset["spec"]["replicatedJobs"][0]["template"]["spec"], jobset["metadata"]["name"]
            labels = {"jobset.sigs.k8s.io/jobset-name": name, "jobset.sigs.k8s.io/restart-attempt": "0"}
            spec["template"]["metadata"]["labels"] |= labels
            metadata = {"name": f"{name}-node-0"} | owned_by(jobset)
            self.cluster.create(collection("job"), {"metadata": metadata, "spec": spec})
        self.suspend_all("job", jobset["spec"].get("suspend", False))

    def sync_pytorchjob(self, job):
        """Unless the job is suspended, a pod that has failed or is terminating fails it."""
        pods, workers = self.all("pod"), job["spec"]["pytorchReplicaSpecs"]["Worker"]
        live = [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]
        if job["spec"]["runPolicy"].get("suspend"):
            for pod in live:
                self.cluster.delete(f"{collection('pod')}/{pod['metadata']['name']}", grace_s=30)
        elif live != pods or any(pod["status"]["phase"] == "Failed" for pod in pods):
            failed = {"status": {"conditions": [{"type": "Failed", "status": "True"}]}}
            self.cluster.patch(f"{collection('pytorchjob')}/{job['metadata']['name']}", failed)
        elif not pods and "status" not in job:
            for rank in range(workers["replicas"]):
                pod = rank_pod(job, "training.kubeflow.org/job-name", rank, workers["template"]["spec"])
                self.cluster.create(collection("pod"), pod)
