"""Laggard against moto and a strict mock of AWS Batch. Nothing here has met the real AWS."""

import json
import os
import sys
import time
import urllib.request

from harness import SERVICES
from scheduled import SLOW, SchedulerTest
from scheduled.fabric import COMPUTE_S, TRANSFER_S

sys.path.append(str(SERVICES / "aws"))
for variable in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
    del os.environ[variable]
os.environ |= {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull}
os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "MOTO_EC2_LOAD_DEFAULT_AMIS": "false"}

import boto3
from batch import AwsError, Batch
from front import REGION, SECRET, SESSION, Front, allowed_by
from hyperpod import CLUSTER, HyperPod

MOTO = "http://127.0.0.1:15000"


def call_moto(path, headers, body):
    kept = {name: headers[name] for name in ["Authorization", "Content-Type", "X-Amz-Target"] if name in headers}
    with urllib.request.urlopen(urllib.request.Request(MOTO + path, body, kept), timeout=120) as reply:
        return reply.read().decode()


def start_front(test, model, page):
    front = Front(model, call_moto, allowed_by(page))
    test.addCleanup(front.server_close)
    test.addCleanup(front.shutdown)
    test.addCleanup(lambda: test.assertEqual(front.violations, []))
    return front


class Aws(SchedulerTest):
    def setUp(self):
        super().setUp()
        moto = ["-m", "moto.server", "-H", "127.0.0.1", "-p", "15000"]
        self.start("moto", sys.executable, *moto, env={"PYTHONPATH": str(SERVICES / "aws")})
        self.wait_for("moto", lambda: urllib.request.urlopen(f"{MOTO}/moto-api/").close() or True, 120)
        session = boto3.Session("test", "test", region_name=REGION)
        ecs, ec2 = (session.client(name, endpoint_url=MOTO) for name in ["ecs", "ec2"])
        self.batch = Batch(ecs, ec2, self.rank_arguments("train", 3))
        self.addCleanup(self.batch.kill)
        self.front = start_front(self, self.batch, "aws-batch.md")
        self.analyzer = None

    def restart_analyzer(self, source, drain=False):
        """Every source is on offer each time, on loopback, and only the one that is named may be used."""
        (self.dir / "identity").write_text("made-up-identity")
        keys = f"aws_access_key_id = profile\naws_secret_access_key = {SECRET}\naws_session_token = {SESSION}\n"
        (self.dir / "keys").write_text(f"[default]\n{keys}")
        env = {
            "AWS_ACCESS_KEY_ID": "environment",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_SESSION_TOKEN": SESSION,
            "AWS_SHARED_CREDENTIALS_FILE": str(self.dir / "keys"),
            "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{self.front.url}/task-role",
            "AWS_ROLE_ARN": "arn:aws:iam::123456789012:role/laggard",
            "AWS_WEB_IDENTITY_TOKEN_FILE": str(self.dir / "identity"),
            "AWS_ENDPOINT_URL_STS": f"{self.front.url}/sts",
            "AWS_EC2_METADATA_DISABLED": "false",
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": self.front.url,
        }
        if self.analyzer:
            self.stop(self.analyzer)
        self.analyzer = self.start_analyzer(
            f'[schedulers.aws]\nregion = "{REGION}"\ncredentials = "{source}"\nendpoint = "{self.front.url}"\n'
            f"[schedulers.aws.batch]\ndrain = {json.dumps(drain)}\n[schedulers.aws.ec2]\n",
            env,
        )
        since_s = time.time()
        return self.wait_for_case("the suspect", self.suspect, lambda case: case["last_slow_s"] > since_s)

    def state(self):
        instance = self.batch.instance(self.suspect)
        return instance["status"], [item["value"] for item in instance["attributes"] if item["name"] == "laggard.case"]

    def test_a_job_is_retried_off_its_suspect_only_when_that_is_safe(self):
        batch, front, job = self.batch, self.front, self.batch.job
        self.suspect, spare = batch.hosts[2:]
        for host in batch.hosts:
            self.start_agent(host)
        self.fabric.slowness[self.suspect] = SLOW
        batch.start_attempt()

        self.restart_analyzer("environment")
        case = self.wait_for_suspect(self.suspect)
        self.assertEqual((case["job"]["id"], case["job"]["attempt"]), (job["jobId"], 1))
        self.assertEqual(front.key, "environment")
        batch.fail_attempt("Essential container in task exited")
        batch.start_attempt()
        self.wait_for_case("the second attempt", self.suspect, lambda case: case["job"]["attempt"] == 2)
        fatal = [{"onStatusReason": "Host EC2*", "action": "RETRY"}, {"onReason": "*", "action": "EXIT"}]
        for source, strategy, reason, step in [
            ("profile", {"attempts": 2}, "attempt 2 of 2", "submit it again"),
            ("container", {"attempts": 3, "evaluateOnExit": fatal}, "evaluateOnExit rule 2", "submit it again"),
            ("web-identity", {"attempts": 3}, "drain is off", f"{batch.arns[self.suspect]} --status DRAINING"),
        ]:
            job["retryStrategy"] = strategy
            self.expect_manual_step(self.restart_analyzer(source), reason, step)
            self.assertEqual(front.key, source)
        self.assertEqual({call for call in front.calls if not call.startswith(("Describe", "List"))}, set())

        # A move that is refused halfway leaves the instance as it was.
        self.restart_analyzer("instance-metadata", drain=True)
        front.errors["StopTask"] = AwsError(400, "AccessDeniedException", "not authorized")
        self.order(case, "test")
        self.wait_for_problem(self.suspect, "AccessDeniedException not authorized")
        self.wait_for_case("the drain to be undone", self.suspect, lambda case: not case["cordoned"])
        self.assertEqual(front.calls.count("UpdateContainerInstancesState"), 2)
        self.assertEqual((self.state(), front.key), (("ACTIVE", []), "instance-metadata"))

        front.errors = {"DescribeJobs": AwsError(500, "ServerException", "try later")}
        batch.others = [batch.node(host, {"AWS_BATCH_JOB_ID": "other#0"}) for host in [self.suspect, spare]]
        self.order(case, "test")
        self.wait_for_problem(self.suspect, "AWS Batch answered 500: try later")
        front.errors = {}
        self.wait_for_problem(self.suspect, "has 0 instances idle")
        batch.others.pop()

        for status in ["RUNNABLE", "STARTING"]:
            self.wait_for_case(status, self.suspect, lambda case, status=status: case["summary"].endswith(status))
            time.sleep(2)
            job["status"] = "STARTING"
        self.assertEqual(self.state(), ("DRAINING", [str(case["id"])]))
        batch.start_attempt()
        case = self.wait_for_outcome(self.suspect, "confirmed")
        self.assertEqual((case["test"]["replacements"], case["test"]["moved_job"]["attempt"]), ([spare], 3))
        self.assertAlmostEqual(case["test"]["before"]["mean_s"], SLOW * COMPUTE_S + TRANSFER_S, delta=0.003)
        self.assertAlmostEqual(case["test"]["after"]["mean_s"], COMPUTE_S + TRANSFER_S, delta=0.003)
        self.expect_to_need_a_person(self.suspect, "other")
        self.assertEqual((front.calls.count("StopTask"), front.reports), (1, []))

        self.order(case, "approve")
        self.wait_for_case("the report", self.suspect, lambda case: case["report"]["status"] == "done")
        (report,) = front.reports
        expected = {"Instances": [self.suspect], "Status": "impaired", "ReasonCodes": ["performance-other"]}
        self.assertEqual(report, report | expected)

        self.dismiss(case)
        self.assertEqual(self.state(), ("ACTIVE", []))


class SageMaker(SchedulerTest):
    def test_a_node_is_replaced_once_though_answers_are_lost_and_the_analyzer_dies(self):
        cluster = HyperPod(3)
        front, suspect = start_front(self, cluster, "hyperpod.md"), cluster.hosts[2]
        first_id = cluster.nodes[suspect]["InstanceId"]
        tables = (
            f'[schedulers.aws]\nregion = "{REGION}"\ncredentials = "environment"\nendpoint = "{front.url}"\n'
            f'[schedulers.aws.hyperpod]\ncluster = "{CLUSTER}"\n'
        )
        keys = {"AWS_ACCESS_KEY_ID": "environment", "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_SESSION_TOKEN": SESSION}
        analyzer = self.start_analyzer(tables, keys)
        self.fabric.slowness[suspect] = SLOW
        for rank, host in enumerate(cluster.hosts):
            self.start_agent(host)
            env = {"SLURM_JOB_ID": "7", "RANK": str(rank), "MACHINE": host}
            self.start("ranks", sys.executable, *self.rank_arguments("train", 3), env=env)
        case = self.wait_for_case("the instance", suspect, lambda case: case["instance"])
        self.assertEqual(case["instance"]["id"], first_id)

        # The call has its effect, its answer is lost, and the listing does not show that yet.
        cluster.loses_answers = True
        self.order(case, "approve", unconfirmed=True)
        self.wait_for("the call to be repeated", lambda: len(cluster.requests) > 1)
        analyzer.kill()
        analyzer.wait()

        # By the analyzer's return, a new instance has the old one's name.
        with front.lock:
            cluster.finish_replacements()
        self.start_analyzer(tables, keys)
        self.wait_for_case("the report", suspect, lambda case: case["report"]["status"] == "done")
        self.assertEqual((cluster.replaced, set(cluster.requests)), ([first_id], {first_id}))
        self.assertNotEqual(cluster.nodes[suspect]["InstanceId"], first_id)
