"""A probe's pods on the real scheduler. Nothing runs them, so the test sends the result."""

import subprocess

from cluster import URL
from harness import BIN, fetch
from rig import KEPT, MANIFESTS, SPARE, SUSPECT, TEMPTING, Running, collection
from scheduled import ANALYZER

PODS = "/api/v1/namespaces/laggard-probe/pods"


class Probes(Running):
    def start_laggard(self):
        self.cluster.kubectl("apply", "-f", MANIFESTS / "probe.yaml", "--validate=strict", "--warnings-as-errors")
        self.analyzer = self.start_analyzer(
            'probe_command = ["laggard", "probe"]\n'
            f'[schedulers.kubernetes]\nurl = "{URL}"\ncredentials_dir = "{self.credentials["laggard"]}"\n'
            'probe_namespace = "laggard-probe"\n'
        )

    def pods(self):
        pods = self.cluster.get(PODS)["items"]
        return {pod["spec"].get("nodeName"): pod for pod in pods if "deletionTimestamp" not in pod["metadata"]}

    def test_the_scheduler_places_a_probe_on_the_tainted_node_and_nothing_else(self):
        self.submit("job", self.job_spec())
        self.order(self.wait_for_job("job"), "probe")
        case = self.wait_for_case("the cordon", SUSPECT, lambda case: case["probing"]["phase"] == "waiting")
        self.assertEqual((self.pods(), len(self.kubelet.started)), ({}, 3))

        # Of the other nodes, one is held, one has other GPUs and one has work.
        fetch(f"{ANALYZER}/api/v1/holds", {"host": KEPT[0]}, {"Authorization": f"Bearer {self.token}"})
        self.cluster.patch(f"/api/v1/nodes/{KEPT[1]}/status", {"status": {"allocatable": {"nvidia.com/gpu": "4"}}})
        self.open_free_nodes()
        for name, node in [("busy", SPARE), ("waiting", SUSPECT)]:
            spec = self.pod_spec() | {"nodeSelector": {"kubernetes.io/hostname": node}}
            self.cluster.create("/api/v1/namespaces/laggard/pods", {"metadata": {"name": name}, "spec": spec})
        self.cluster.delete(collection("job"))
        self.cluster.delete(collection("pod"))

        self.wait_for("the probe's pods", lambda: self.pods().keys() == {SUSPECT, *TEMPTING})
        self.assertNotIn("nodeName", self.cluster.get("/api/v1/namespaces/laggard/pods/waiting")["spec"])
        self.assertIn("laggard/suspect", [taint["key"] for taint in self.node()["spec"]["taints"]])
        spec = self.pods()[SUSPECT]["spec"]
        program, *arguments = spec["containers"][0]["command"]
        self.assertIn(f"{SUSPECT}={spec['hostname']}.{spec['subdomain']},", " ".join(arguments))
        subprocess.run([BIN / program, *arguments, "--help"], check=True, capture_output=True)

        result = {"run": case["probing"]["run"], "cluster": "default", "host": SUSPECT, "result": "slow"}
        fetch(f"{ANALYZER}/api/v1/probes", result | {"findings": ["It is 20% slow."]})
        case = self.wait_for_case("the end", SUSPECT, lambda case: case["state"] == "confirmed" and not self.pods())
        self.assertTrue(case["cordoned"], case)
