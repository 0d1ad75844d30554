"""The shipped manifests, on a real control plane."""

import json
import shutil
import subprocess

from harness import BIN, ROOT
from rig import MANIFESTS, Installed


class Manifests(Installed):
    def test_the_accounts_have_no_other_rights(self):
        def rights(user):
            """As the server reckons them, with those of every account."""
            review = self.dir / "review.json"
            kind = {"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectRulesReview"}
            review.write_text(json.dumps(kind | {"spec": {"namespace": "default"}}))
            options = [f"--as=system:serviceaccount:laggard:{user}", "--validate=false", "--output=json"]
            rules = json.loads(self.cluster.kubectl("create", "-f", review, *options))["status"]["resourceRules"]
            return {
                (verb, f"{resource}.{group}".rstrip("."))
                for rule in rules
                for verb in rule["verbs"]
                for resource in rule["resources"]
                for group in rule["apiGroups"]
            }

        kubeflow = [f"{kind}jobs.kubeflow.org" for kind in ["jax", "mpi", "paddle", "pytorch", "tf", "xgboost"]]
        workloads = "workloads.kueue.x-k8s.io"
        suspended = ["jobs.batch", "jobsets.jobset.x-k8s.io", "trainjobs.trainer.kubeflow.org", workloads, *kubeflow]
        by_hand = ["jobs.batch.volcano.sh", "rayclusters.ray.io", "leaderworkersets.leaderworkerset.x-k8s.io"]
        read = ["nodes", "persistentvolumeclaims", "persistentvolumes", "clusterqueues.kueue.x-k8s.io"]
        expected = {
            "create": ["tokenreviews.authentication.k8s.io"],
            "get": read + suspended + by_hand,
            "list": ["nodes", "pods", "poddisruptionbudgets.policy", workloads],
            "patch": ["nodes", "nodes/status", *suspended],
        }
        anyones = rights("nobody")
        self.assertEqual(rights("laggard") - anyones, {(verb, it) for verb in expected for it in expected[verb]})
        self.assertEqual(rights("laggard-agent") - anyones, {("list", "pods")})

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
        self.assertIn(source, (ROOT / "deploy/package/files.sh").read_text())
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
        credentials = f'.kubernetes]\ncredentials_dir = "{self.credentials["laggard"]}"\n'
        (self.dir / "laggard.toml").write_text(config.replace(".kubernetes]\n", credentials))
        check = ["serve", "--check", "--config", self.dir / "laggard.toml", "--data-dir", self.dir / "data"]
        subprocess.run([BIN / "laggard", *check], check=True)
