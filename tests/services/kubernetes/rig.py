"""Laggard on a real control plane, with the shipped manifests and no rights but theirs."""

from cluster import URL, Cluster
from harness import ROOT
from kubelet import Kubelet
from operators import KINDS, Operators, collection
from scheduled import SLOW, SchedulerTest

MANIFESTS = ROOT / "deploy/kubernetes"
KEPT, SUSPECT, SPARE = ["gpu-1", "gpu-3"], "gpu-2", "gpu-4"
# Free nodes that the job would rather be on, so it keeps its own only if Laggard sees to that.
TEMPTING = ["gpu-5", "gpu-6"]
NODES = [*KEPT, SUSPECT, SPARE, *TEMPTING]
GPU_TAINT = {"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}
PODS = "/api/v1/namespaces/default/pods"


class Installed(SchedulerTest):
    @classmethod
    def setUpClass(cls):
        cls.cluster = Cluster()
        cls.addClassCleanup(cls.cluster.doCleanups)
        cls.cluster.launch()
        cls.cluster.define("monitoring.coreos.com", "v1", "PodMonitor")
        cls.cluster.kubectl("apply", "--kustomize", MANIFESTS, "--validate=strict", "--warnings-as-errors")
        cls.credentials = {account: cls.cluster.credentials(account) for account in ["laggard", "laggard-agent"]}


class Running(Installed):
    """Each test has six nodes with agents, of which a job of three pods can use only the first three at first."""

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        for version, kind in KINDS.values():
            if version not in ["v1", "batch/v1"]:
                cls.cluster.define(*version.split("/"), kind)

    def setUp(self):
        super().setUp()
        self.addCleanup(self.clear)
        for name in NODES:
            room = {"cpu": "8", "memory": "8Gi", "pods": "20", "nvidia.com/gpu": "8"}
            is_closed = name not in [*KEPT, SUSPECT]
            spec = {"providerID": f"gce://p/z/{name}", "taints": [GPU_TAINT], "unschedulable": is_closed}
            status = {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]}
            metadata = {"name": name, "labels": {"kubernetes.io/hostname": name}}
            self.cluster.create("/api/v1/nodes", {"metadata": metadata, "spec": spec, "status": status})
        self.start_laggard()
        self.kubelet = Kubelet(self.cluster, self.dir / "proc")
        for name in NODES:
            access = [f"--kubernetes={URL}", "--kubernetes-credentials", self.credentials["laggard-agent"]]
            self.start_agent(name, *access, "--procfs", self.kubelet.procfs)
        for stand_in in [self.kubelet, Operators(self.cluster)]:
            stand_in.start()
            self.addCleanup(stand_in.close)
        self.fabric.slowness[SUSPECT] = SLOW

    def clear(self):
        for path in [*map(collection, KINDS), PODS, "/api/v1/namespaces/laggard/pods", "/api/v1/nodes"]:
            self.cluster.delete(path)
        self.wait_for("the pods to go", lambda: not self.cluster.get(PODS)["items"])

    def start_laggard(self):
        self.analyzer = self.start_analyzer(
            f'[schedulers.kubernetes]\nurl = "{URL}"\ncredentials_dir = "{self.credentials["laggard"]}"\n'
            "timeout_s = 3\n[schedulers.kubernetes.gke]\n"
        )

    def pod_spec(self, restart_policy="Never"):
        resources = {"limits": {"nvidia.com/gpu": "8"}}
        container = {"name": "rank", "image": "rank", "args": self.rank_arguments("llm", 3), "resources": resources}
        tempting = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": TEMPTING}]}
        preferred = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": tempting}]}
        placing = {"tolerations": [GPU_TAINT], "affinity": {"nodeAffinity": preferred}}
        return {"containers": [container], "restartPolicy": restart_policy} | placing

    def job_spec(self):
        """That of a Job which one failed pod ends."""
        template = {"metadata": {"labels": {"app": "llm"}}, "spec": self.pod_spec()}
        return {
            "completions": 3,
            "parallelism": 3,
            "completionMode": "Indexed",
            "backoffLimit": 0,
            "template": template,
        }

    def submit(self, kind, spec, metadata=None, **fields):
        version, name = KINDS[kind]
        body = {"apiVersion": version, "kind": name, "metadata": {"name": "llm"} | (metadata or {}), "spec": spec}
        return self.cluster.create(collection(kind), body | fields)

    def read(self, kind, name="llm"):
        return self.cluster.get(f"{collection(kind)}/{name}")

    def wait_for_job(self, kind):
        return self.wait_for_case(
            f"the {kind}", SUSPECT, lambda case: case["job"]["id"] == f"default/{kind}/llm" and case["scheduler_agrees"]
        )

    def open_free_nodes(self):
        for name in [SPARE, *TEMPTING]:
            self.cluster.patch(f"/api/v1/nodes/{name}", {"spec": {"unschedulable": False}})

    def node(self, name=SUSPECT):
        return self.cluster.get(f"/api/v1/nodes/{name}")

    def placement(self):
        return {pod["spec"].get("nodeName"): pod["metadata"]["uid"] for pod in self.cluster.get(PODS)["items"]}

    def marked_nodes(self):
        """Those that differ from how they were made."""

        def is_marked(node):
            metadata = node["metadata"]
            return node["spec"]["taints"] != [GPU_TAINT] or metadata.get("annotations") or len(metadata["labels"]) > 1

        return [name for name in NODES if is_marked(self.node(name))]

    def expect_one_move(self):
        """The case is confirmed by a single restart that swapped only the suspect."""
        case = self.wait_for_outcome(SUSPECT, "confirmed")
        self.assertEqual(case["test"]["replacements"], [SPARE])
        self.assertEqual(self.placement().keys(), {*KEPT, SPARE})
        self.assertEqual(len(self.kubelet.started), 6)
        self.wait_for("the move's marks to go", lambda: self.marked_nodes() == [SUSPECT])
        return case
