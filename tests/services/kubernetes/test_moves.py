"""Moves of each kind of job, and moves that are cut short."""

import contextlib
import signal
import time

from operators import collection, owned_by, rank_pod
from rig import GPU_TAINT, NODES, PODS, SPARE, SUSPECT, Running

BUDGETS = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"
GKE_FAULT = "cloud.google.com/fault-behavior"
GKE_STATUS = "cloud.google.com/report-and-replace-status"
NO_SCALE_DOWN = "cluster-autoscaler.kubernetes.io/scale-down-disabled"


class Moves(Running):
    def test_a_job_with_no_retries_is_moved_once_that_is_safe_and_its_node_is_reported(self):
        # `auto` mode reports only hardware that has been slow in two jobs.
        self.check_that_a_job_which_would_come_back_is_not_moved()
        spec = self.job_spec()
        spec["template"]["spec"]["volumes"] = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
        self.create_volume("data", NODES)
        self.submit("job", spec)
        case, before = self.wait_for_job("job"), self.placement()

        budget = {"minAvailable": 2, "selector": {"matchLabels": {"app": "llm"}}}
        self.cluster.create(BUDGETS, {"metadata": {"name": "keep-training"}, "spec": budget})
        with self.stalled_api_server():
            self.order(case, "test")
            self.wait_for_problem(SUSPECT, "Kubernetes did not answer")
        self.wait_for_problem(SUSPECT, "disruption budget keep-training")
        self.cluster.delete(BUDGETS)
        self.wait_for_problem(SUSPECT, "room for 0 of the 1 pods")
        self.assertEqual((self.placement(), self.marked_nodes()), (before, []))

        server = {"metadata": {"name": "model"}, "spec": self.pod_spec("Always") | {"nodeName": SUSPECT}}
        self.cluster.create("/api/v1/namespaces/laggard/pods", server)
        self.cluster.patch(f"/api/v1/nodes/{SPARE}", {"spec": {"unschedulable": False}})
        case = self.expect_one_move()
        self.expect_a_clean_record("llm")
        ours = {"key": "laggard/suspect", "value": f"case-{case['id']}", "effect": "NoSchedule"}
        self.assertEqual(self.node()["spec"]["taints"], [GPU_TAINT, ours])
        self.assertEqual(self.node()["metadata"]["annotations"][NO_SCALE_DOWN], "true")
        self.assertEqual(self.conditions(), {"Ready", "LaggardSuspect"})
        self.expect_to_need_a_person(SUSPECT, "laggard/pod/model")
        self.assertNotIn(GKE_FAULT, self.node()["metadata"]["labels"])

        self.order(case, "approve")
        self.wait_for_outcome_of_report({}, "labelled", "accepted")
        self.assertEqual(self.node()["metadata"]["labels"][GKE_FAULT], "PERFORMANCE")
        self.wait_for_outcome_of_report({GKE_STATUS: "OperationRUNNING"}, "running", "accepted")
        self.wait_for_outcome_of_report({GKE_STATUS: "OperationDONE", GKE_FAULT: None}, "running", "done")

        theirs = {"key": "repair", "effect": "NoSchedule"}
        self.cluster.patch(f"/api/v1/nodes/{SUSPECT}", {"spec": {"taints": [GPU_TAINT, ours, theirs]}})
        self.dismiss(case)
        self.assertEqual((self.node()["spec"]["taints"], self.conditions()), ([GPU_TAINT, theirs], {"Ready"}))
        self.assertNotIn(NO_SCALE_DOWN, self.node()["metadata"]["annotations"])

    def check_that_a_job_which_would_come_back_is_not_moved(self):
        spec = self.job_spec()
        spec["template"]["spec"]["tolerations"].append({"key": "laggard/suspect", "operator": "Exists"})
        self.submit("job", spec, {"name": "tolerant"})
        case = self.wait_for_suspect(SUSPECT)
        self.expect_manual_step(case, "tolerate the taint", f"rules out {SUSPECT}")
        self.cluster.delete(collection("job"))
        self.cluster.delete(PODS)
        self.wait_for("its pods to go", lambda: not self.placement() and not self.kubelet.processes)
        self.kubelet.started.clear()

    def test_a_job_that_its_failure_policy_would_end_is_left_running(self):
        rule = {"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": [42]}}
        self.submit("job", self.job_spec() | {"podFailurePolicy": {"rules": [rule]}})
        case, before = self.wait_for_job("job"), self.placement()
        self.open_free_nodes()
        self.expect_manual_step(case, "podFailurePolicy", f"kubectl cordon {SUSPECT}")
        self.assertEqual((self.placement(), self.marked_nodes()), (before, []))

        # The refusal is needed: the Job controller applies the rule to a suspended Job too.
        self.kubelet.is_slow = True
        self.cluster.patch(f"{collection('job')}/llm", {"spec": {"suspend": True}})
        self.wait_for_pods_to_be_stopping()
        self.kubelet.fail(f"{PODS}/{self.cluster.get(PODS)['items'][0]['metadata']['name']}", 143)

        def has_failed():
            return "PodFailurePolicy" in [it["reason"] for it in self.read("job")["status"].get("conditions", [])]

        self.wait_for("the Job to fail", has_failed)

    def test_a_jobset_with_no_restarts_is_restarted_once_through_a_crash_of_the_analyzer(self):
        self.submit("jobset", self.jobset_spec())
        self.begin_slow_move("jobset")
        self.analyzer.kill()
        self.analyzer.wait()
        self.assertTrue(self.read("jobset")["spec"]["suspend"])
        self.kubelet.is_slow = False
        self.start_laggard()
        self.expect_one_move()
        self.expect_a_clean_record("llm-node-0")
        self.assertNotIn("annotations", self.read("jobset")["metadata"])

    def test_a_queued_train_job_is_moved_through_its_workload_and_a_stall_of_the_api_server(self):
        train_job = self.submit("trainjob", {})
        labels = {"labels": {"kueue.x-k8s.io/job-uid": train_job["metadata"]["uid"]}}
        admitted = {"admission": {"clusterQueue": "team"}}
        self.submit("workload", {"active": True}, labels | owned_by(train_job), status=admitted)
        self.submit("jobset", self.jobset_spec(), owned_by(train_job))
        self.begin_slow_move("jobset")
        self.assertFalse(self.read("workload")["spec"]["active"])
        with self.stalled_api_server():
            self.wait_for_problem(SUSPECT, "Kubernetes did not answer")
        self.kubelet.is_slow = False
        self.expect_one_move()
        self.expect_a_clean_record("llm-node-0")

    def test_a_pytorch_job_whose_test_is_called_off_is_resumed_only_once_its_pods_have_gone(self):
        workers = {"replicas": 3, "restartPolicy": "Never", "template": {"spec": self.pod_spec()}}
        self.submit("pytorchjob", {"runPolicy": {}, "pytorchReplicaSpecs": {"Worker": workers}})
        case = self.begin_slow_move("pytorchjob")
        self.call_off_during_a_stall(case)
        time.sleep(3)  # Time enough to resume it too early.
        self.assertTrue(self.read("pytorchjob")["spec"]["runPolicy"]["suspend"])
        self.kubelet.is_slow = False
        self.wait_for("the job to run again", lambda: len(self.kubelet.started) == 6)
        self.wait_for("every mark to go", lambda: not self.marked_nodes())
        job = self.read("pytorchjob")
        self.assertEqual((job["spec"]["runPolicy"], job.get("status")), ({"suspend": False}, None))

    def test_a_job_that_its_owner_suspends_in_mid_move_is_not_resumed(self):
        self.submit("job", self.job_spec())
        case = self.begin_slow_move("job")
        # An apply shares a field that it sets to its present value.
        wish = '{"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "llm"}, "spec": {"suspend": true}}'
        (self.dir / "wish.json").write_text(wish)
        self.cluster.kubectl("apply", "--server-side", "-f", self.dir / "wish.json")
        self.kubelet.is_slow = False
        self.wait_for_problem(case["host"], "someone else has suspended")
        self.wait_for("every mark to go", lambda: not self.marked_nodes())
        job = self.read("job")
        self.assertTrue(job["spec"]["suspend"])
        self.assertNotIn("laggard/move", job["metadata"].get("annotations", {}))

    def test_a_volcano_jobs_node_is_cordoned_for_a_person_to_move_it(self):
        def create_pods():
            for rank in range(3):
                self.cluster.create(PODS, rank_pod(job, "volcano.sh/job-name", rank, self.pod_spec()))

        job = self.submit("vcjob", {})
        create_pods()
        self.order(self.wait_for_job("vcjob"), "test")
        case = self.wait_for_problem(SUSPECT, "cannot tell whether job default/vcjob/llm")
        self.assertIn("vcctl job suspend -n default -N llm", case["problem"]["manual_step"])
        self.assertEqual(self.marked_nodes(), [SUSPECT])
        self.cluster.patch(f"/api/v1/nodes/{SPARE}", {"spec": {"unschedulable": False}})
        self.cluster.delete(PODS)
        self.wait_for("the old ranks to end", lambda: not self.kubelet.processes)
        create_pods()
        self.expect_one_move()

    def jobset_spec(self):
        return {"replicatedJobs": [{"name": "node", "template": {"spec": self.job_spec()}}]}

    def begin_slow_move(self, kind):
        """Starts a test, and returns while the job is suspended and its pods are terminating."""
        case = self.wait_for_job(kind)
        self.open_free_nodes()
        before = self.placement()
        plan = self.wait_for("a plan", lambda: self.plan(case))
        self.assertEqual((plan["spares"], self.marked_nodes(), self.placement()), ([SPARE], [], before))
        self.kubelet.is_slow = True
        self.order(case, "test")
        self.wait_for_pods_to_be_stopping()
        return case

    def wait_for_pods_to_be_stopping(self):
        def are_stopping():
            return ["deletionTimestamp" in pod["metadata"] for pod in self.cluster.get(PODS)["items"]] == [True] * 3

        self.wait_for("the pods to be told to stop", are_stopping, 30)

    def call_off_during_a_stall(self, case):
        with self.stalled_api_server():
            self.wait_for_problem(SUSPECT, "Kubernetes did not answer")
            self.order(case, "dismiss")
            self.wait_for_case("a try at restoring", SUSPECT, lambda it: (it["problem"] or {}).get("task") == "restore")

    @contextlib.contextmanager
    def stalled_api_server(self):
        self.cluster.server.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.cluster.server.send_signal(signal.SIGCONT)

    def expect_a_clean_record(self, name):
        status = self.read("job", name)["status"]
        self.assertEqual((status["active"], status.get("failed"), status.get("succeeded")), (3, None, None))

    def create_volume(self, name, nodes):
        """A claim that is bound to a volume which only these nodes can mount."""
        term = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": nodes}]}
        size, modes = {"storage": "1Gi"}, {"accessModes": ["ReadWriteMany"]}
        place = {"hostPath": {"path": "/data"}, "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}}
        volume = {"metadata": {"name": name}, "spec": modes | place | {"capacity": size}}
        self.cluster.create("/api/v1/persistentvolumes", volume)
        metadata = {"name": name, "annotations": {"pv.kubernetes.io/bind-completed": "yes"}}
        claim = {"metadata": metadata, "spec": modes | {"volumeName": name, "resources": {"requests": size}}}
        self.cluster.create("/api/v1/namespaces/default/persistentvolumeclaims", claim)

    def conditions(self):
        return {condition["type"] for condition in self.node()["status"]["conditions"]}

    def wait_for_outcome_of_report(self, labels, operation, status):
        """Sets labels as GKE would."""
        self.cluster.patch(f"/api/v1/nodes/{SUSPECT}", {"metadata": {"labels": labels}})

        def followed(case):
            return (case["report"]["operation"], case["report"]["status"]) == (operation, status)

        self.wait_for_case(f"the report to be {operation} and {status}", SUSPECT, followed)
