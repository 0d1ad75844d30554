"""Laggard on a real control plane, with the shipped manifests and no rights but theirs."""

import json
import shutil
import signal
import subprocess

from cluster import URL, Cluster
from harness import BIN, ROOT
from kubelet import Kubelet
from scheduled import SLOW, SchedulerTest

MANIFESTS = ROOT / "deploy/kubernetes"
NODES = ["gpu-1", "gpu-2", "gpu-3", "gpu-4"]
SUSPECT, SPARE = "gpu-2", "gpu-4"
GPU_TAINT = {"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}
PODS = "/api/v1/namespaces/default/pods"
JOBS = "/apis/batch/v1/namespaces/default/jobs"
BUDGETS = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"
GKE_FAULT = "cloud.google.com/fault-behavior"
GKE_STATUS = "cloud.google.com/report-and-replace-status"


class Kubernetes(SchedulerTest):
    @classmethod
    def setUpClass(cls):
        cls.cluster = Cluster()
        cls.addClassCleanup(cls.cluster.doCleanups)
        cls.cluster.launch()
        cls.cluster.define("monitoring.coreos.com", "v1", "PodMonitor")
        cls.cluster.define("jobset.x-k8s.io", "v1alpha2", "JobSet")
        cls.cluster.define("kubeflow.org", "v1", "PyTorchJob")
        cls.cluster.kubectl("apply", "--kustomize", MANIFESTS, "--validate=strict", "--warnings-as-errors")
        cls.credentials = {account: cls.cluster.credentials(account) for account in ["laggard", "laggard-agent"]}

    def start_laggard(self):
        for name in NODES:
            room = {"cpu": "8", "memory": "8Gi", "pods": "20", "nvidia.com/gpu": "8"}
            spec = {"providerID": f"gce://p/z/{name}", "taints": [GPU_TAINT], "unschedulable": name == SPARE}
            status = {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]}
            self.cluster.create("/api/v1/nodes", {"metadata": {"name": name}, "spec": spec, "status": status})
        self.start_analyzer(
            f'[schedulers.kubernetes]\nurl = "{URL}"\ncredentials_dir = "{self.credentials["laggard"]}"\n'
            "timeout_s = 3\n[schedulers.kubernetes.gke]\n"
        )
        kubelet = Kubelet(self.cluster, self.dir / "proc")
        for name in NODES:
            access = [f"--kubernetes={URL}", "--kubernetes-credentials", self.credentials["laggard-agent"]]
            self.start_agent(name, *access, "--procfs", kubelet.procfs)
        kubelet.start()
        self.addCleanup(kubelet.close)
        self.fabric.slowness[SUSPECT] = SLOW

    def pod_spec(self, group, restart_policy):
        resources = {"limits": {"nvidia.com/gpu": "8"}}
        container = {"name": "rank", "image": "rank", "args": self.rank_arguments(group, 3), "resources": resources}
        return {"containers": [container], "restartPolicy": restart_policy, "tolerations": [GPU_TAINT]}

    def node(self):
        return self.cluster.get(f"/api/v1/nodes/{SUSPECT}")

    def conditions(self):
        return {condition["type"] for condition in self.node()["status"]["conditions"]}

    def placement(self):
        return {pod["spec"].get("nodeName"): pod["metadata"]["uid"] for pod in self.cluster.get(PODS)["items"]}

    def test_a_job_is_moved_only_when_that_is_safe_and_its_node_is_reported(self):
        self.start_laggard()
        self.check_that_jobsets_and_kubeflow_jobs_are_not_evicted_to_their_end()
        template = {"metadata": {"labels": {"app": "train"}}, "spec": self.pod_spec("train", "OnFailure")}
        spec = {"completions": 3, "parallelism": 3, "completionMode": "Indexed", "backoffLimit": 2}
        self.cluster.create(JOBS, {"metadata": {"name": "train"}, "spec": spec | {"template": template}})
        case = self.wait_for_case("the Job", SUSPECT, lambda case: case["job"]["id"] == "default/job/train")
        before = self.placement()
        self.expect_manual_step(case, "its backoffLimit is 2", f"kubectl cordon {SUSPECT}")

        self.cluster.patch(f"{JOBS}/train", {"spec": {"backoffLimit": 20}})
        budget = {"minAvailable": 3, "selector": {"matchLabels": {"app": "train"}}}
        self.cluster.create(BUDGETS, {"metadata": {"name": "keep-training"}, "spec": budget})
        self.cluster.server.send_signal(signal.SIGSTOP)
        try:
            self.order(case, "test")
            self.wait_for_problem(SUSPECT, "Kubernetes did not answer")
        finally:
            self.cluster.server.send_signal(signal.SIGCONT)
        self.wait_for_problem(SUSPECT, "disruption budget keep-training")
        self.cluster.delete(BUDGETS)
        self.wait_for_problem(SUSPECT, "room for 0 of the 1 pods")
        self.assertEqual((self.placement(), self.node()["spec"]["taints"]), (before, [GPU_TAINT]))

        server = {"metadata": {"name": "model"}, "spec": self.pod_spec("model", "Always") | {"nodeName": SUSPECT}}
        self.cluster.create("/api/v1/namespaces/laggard/pods", server)
        self.cluster.patch(f"/api/v1/nodes/{SPARE}", {"spec": {"unschedulable": False}})
        case = self.wait_for_outcome(SUSPECT, "confirmed")
        self.assertEqual(case["test"]["replacements"], [SPARE])
        del before[SUSPECT]
        self.assertLess(before.items(), self.placement().items(), "the other pods were left alone")
        ours = {"key": "laggard/suspect", "value": f"case-{case['id']}", "effect": "NoSchedule"}
        self.assertEqual(self.node()["spec"]["taints"], [GPU_TAINT, ours])
        self.assertEqual(self.conditions(), {"Ready", "LaggardSuspect"})
        self.expect_to_need_a_person(SUSPECT, "laggard/pod/model")
        self.assertNotIn("labels", self.node()["metadata"])

        self.order(case, "approve")
        self.wait_for_outcome_of_report({}, "labelled", "accepted")
        self.assertEqual(self.node()["metadata"]["labels"], {GKE_FAULT: "PERFORMANCE"})
        self.wait_for_outcome_of_report({GKE_STATUS: "OperationRUNNING"}, "running", "accepted")
        self.wait_for_outcome_of_report({GKE_STATUS: "OperationDONE", GKE_FAULT: None}, "running", "done")

        theirs = {"key": "repair", "effect": "NoSchedule"}
        self.cluster.patch(f"/api/v1/nodes/{SUSPECT}", {"spec": {"taints": [GPU_TAINT, ours, theirs]}})
        self.dismiss(case)
        self.assertEqual((self.node()["spec"]["taints"], self.conditions()), ([GPU_TAINT, theirs], {"Ready"}))

    def wait_for_outcome_of_report(self, labels, operation, status):
        """Sets labels as GKE would."""
        self.cluster.patch(f"/api/v1/nodes/{SUSPECT}", {"metadata": {"labels": labels}})

        def followed(case):
            return (case["report"]["operation"], case["report"]["status"]) == (operation, status)

        self.wait_for_case(f"the report to be {operation} and {status}", SUSPECT, followed)

    def check_that_jobsets_and_kubeflow_jobs_are_not_evicted_to_their_end(self):
        jobset = {"jobset.sigs.k8s.io/jobset-name": "llm", "jobset.sigs.k8s.io/restart-attempt": "2"}
        spent = {"spec": {"failurePolicy": {"maxRestarts": 2}}, "status": {"restarts": 2}}
        kubeflow = {"training.kubeflow.org/job-name": "llm"}
        for version, kind, fields, labels, owner, attempt, reason in [
            ("jobset.x-k8s.io/v1alpha2", "JobSet", spent, jobset, "Job", 2, "used 2 of its 2 maxRestarts"),
            ("kubeflow.org/v1", "PyTorchJob", {}, kubeflow, "PyTorchJob", 0, "restartPolicy"),
        ]:
            workload = {"apiVersion": version, "kind": kind, "metadata": {"name": "llm"}}
            self.cluster.create(f"/apis/{version}/namespaces/default/{kind.lower()}s", workload | fields)
            for rank in range(3):
                metadata = {
                    "name": f"{kind.lower()}-{rank}",
                    "labels": labels,
                    "annotations": {"batch.kubernetes.io/job-completion-index": str(rank)},
                    "ownerReferences": [{"apiVersion": version, "kind": owner, "name": "llm", "uid": "1"}],
                }
                self.cluster.create(PODS, {"metadata": metadata, "spec": self.pod_spec(kind, "Never")})
            job = {"cluster": "default", "id": f"default/{kind.lower()}/llm", "attempt": attempt}
            case = self.wait_for_case(kind, SUSPECT, lambda case, job=job: case["job"] == job)
            self.expect_manual_step(case, reason, "kubectl cordon")
            self.cluster.delete(PODS)

    def test_the_accounts_have_no_other_rights(self):
        def allowed(account, verb, resource):
            user = f"system:serviceaccount:laggard:{account}"
            review = {"spec": {"user": user, "resourceAttributes": {"verb": verb, "resource": resource}}}
            return self.cluster.create("/apis/authorization.k8s.io/v1/subjectaccessreviews", review)["status"][
                "allowed"
            ]

        rights = {
            (account, verb, resource)
            for account in self.credentials
            for verb in ["list", "create", "patch", "delete"]
            for resource in ["pods", "nodes", "secrets", "configmaps"]
            if allowed(account, verb, resource)
        }
        analyzer = {("laggard", "list", "pods"), ("laggard", "list", "nodes"), ("laggard", "patch", "nodes")}
        self.assertEqual(rights, analyzer | {("laggard-agent", "list", "pods")})

    def test_the_agent_leaves_a_node_while_the_gpu_operator_upgrades_its_driver(self):
        pods, node = "/api/v1/namespaces/laggard/pods", "/api/v1/nodes/upgraded"
        agents = f"{pods}?labelSelector=app.kubernetes.io/name%3Dlaggard-agent"

        def running():
            here = self.cluster.get(f"{agents}&fieldSelector=spec.nodeName%3Dupgraded")["items"]
            return [pod for pod in here if "deletionTimestamp" not in pod["metadata"]]

        # The operator's driver manager pauses these, whichever its release has.
        labels = [f"nvidia.com/gpu.deploy.{name}" for name in ["operator-validator", "dcgm-exporter", "client"]]
        room = {"cpu": "8", "memory": "8Gi", "pods": "20"}
        self.cluster.create("/api/v1/nodes", {"metadata": {"name": "upgraded"}, "status": {"allocatable": room}})
        self.addCleanup(self.cluster.delete, f"{agents}&gracePeriodSeconds=0")
        self.addCleanup(self.cluster.delete, node)
        self.cluster.patch(node, {"metadata": {"labels": {"nvidia.com/gpu.present": "true"}}})
        for label in labels:
            self.wait_for("the agent's pod", running)
            self.cluster.patch(node, {"metadata": {"labels": {label: "paused-for-driver-upgrade"}}})
            self.wait_for(f"{label} to take the agent away", lambda: not running())
            self.cluster.delete(f"{agents}&gracePeriodSeconds=0")
            self.cluster.patch(node, {"metadata": {"labels": {label: "true"}}})

    def test_a_runtime_class_takes_away_the_agents_privileges(self):
        copy = shutil.copytree(MANIFESTS, self.dir / "manifests")
        with (copy / "kustomization.yaml").open("a") as choices:
            choices.write("patches: [{path: agent-runtime-class.yaml}]\n")
        applied = self.cluster.kubectl("apply", "-k", copy, "--dry-run=server", "--validate=strict", "-o", "json")
        (pod,) = (it["spec"]["template"]["spec"] for it in json.loads(applied)["items"] if it["kind"] == "DaemonSet")
        self.assertEqual(
            (pod["runtimeClassName"], pod["containers"][0]["securityContext"]["privileged"]), ("nvidia", False)
        )

    def test_the_example_job_loads_the_plugin_from_where_it_is_copied(self):
        example = MANIFESTS / "training-job.yaml"
        applied = self.cluster.kubectl("apply", "-f", example, "--dry-run=server", "--validate=strict", "-o", "json")
        pod = json.loads(applied)["spec"]["template"]["spec"]
        (copier,), (trainer,) = pod["initContainers"], pod["containers"]
        _, source, folder = copier["command"]
        self.assertIn(source.removeprefix("/").rsplit("/", 1)[0], (ROOT / "deploy/debian/build").read_text())
        self.assertEqual(trainer["env"][0]["value"], folder + source.rsplit("/", 1)[1])
        mounts = [{it["mountPath"]: it["name"] for it in container["volumeMounts"]} for container in [copier, trainer]]
        self.assertLess(mounts[0].items(), mounts[1].items())
        self.assertEqual(mounts[1].keys(), {folder.rstrip("/"), "/run/laggard", "/dev/shm"})

    def test_the_programs_take_what_the_manifests_give_them(self):
        copy = shutil.copytree(MANIFESTS, self.dir / "manifests")
        choices = (copy / "kustomization.yaml").read_text()
        (copy / "kustomization.yaml").write_text(choices.replace("# - ", "- ").replace("# patches", "patches"))
        applied = self.cluster.kubectl("apply", "-k", copy, "--dry-run=server", "--validate=strict", "-o", "json")
        objects = {item["kind"]: item for item in json.loads(applied)["items"]}
        self.assertIn("PodMonitor", objects)
        agent, analyzer = (
            objects[kind]["spec"]["template"]["spec"]["containers"][0] for kind in ["DaemonSet", "StatefulSet"]
        )
        self.assertTrue(agent["securityContext"]["privileged"])
        self.assertIn("LAGGARD_GOOGLE_METADATA", [variable["name"] for variable in agent["env"]])
        for container in [agent, analyzer]:
            command = [BIN / container["command"][0], *container["args"], "--help"]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

        for role in ["agent", "reader"]:
            (self.dir / role).write_text(role * 8)
        config = objects["ConfigMap"]["data"]["laggard.toml"].replace("/run/secrets/laggard", str(self.dir))
        (self.dir / "laggard.toml").write_text(f'{config}credentials_dir = "{self.credentials["laggard"]}"\n')
        check = ["serve", "--check", "--config", self.dir / "laggard.toml", "--data-dir", self.dir / "data"]
        subprocess.run([BIN / "laggard", *check], check=True)
