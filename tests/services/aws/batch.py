"""A model of AWS Batch's multi-node jobs, which moto lacks. It follows the Batch User Guide and the API models."""

import json
import re
import subprocess
import sys
import time
import uuid

CLUSTER = "gpu_Batch"
VCPUS = 2


class AwsError(Exception):
    def __init__(self, status, code, message):
        super().__init__(message)
        self.status, self.code = status, code


def now_ms():
    return int(time.time() * 1000)


def page(items, request, field):
    """One item on each page, which the API allows."""
    index = int(request.get("nextToken", "page-0").removeprefix("page-"))
    more = {"nextToken": f"page-{index + 1}"} if index + 1 < len(items) else {}
    return {field: items[index : index + 1], **more}


class Batch:
    """One job of three nodes, in the second of two compute environments. Methods in CamelCase are API calls."""

    def __init__(self, ecs, ec2, arguments):
        self.ecs, self.arguments = ecs, arguments
        self.clusters = [
            ecs.create_cluster(clusterName=name)["cluster"]["clusterArn"] for name in ["cpu_Batch", CLUSTER]
        ]
        self.arns = {}
        for instance in ec2.run_instances(ImageId="ami-12345678", MinCount=4, MaxCount=4)["Instances"]:
            self.arns[instance["InstanceId"]] = ecs.register_container_instance(
                cluster=CLUSTER, instanceIdentityDocument=json.dumps({"instanceId": instance["InstanceId"]})
            )["containerInstance"]["containerInstanceArn"]
        self.hosts = list(self.arns)
        #: The nodes of other jobs.
        self.others = []
        self.job = {
            "jobId": str(uuid.uuid4()),
            "jobName": "train",
            "jobQueue": "gpu",
            "jobDefinition": "train:1",
            "status": "RUNNABLE",
            "startedAt": 0,
            "attempts": [],
            "retryStrategy": {"attempts": 2},
            "nodeProperties": {"numNodes": 3, "mainNode": 1, "nodeRangeProperties": [{"targetNodes": "0:"}]},
        }
        self.nodes = []

    def instance(self, host):
        reply = self.ecs.describe_container_instances(cluster=CLUSTER, containerInstances=[self.arns[host]])
        return reply["containerInstances"][0]

    def start_attempt(self):
        self.kill()
        hosts = [host for host in self.hosts if self.instance(host)["status"] == "ACTIVE"]
        attempt, started, nodes = len(self.job["attempts"]) + 1, now_ms(), []
        for index, host in enumerate(hosts[:3]):
            env = {"AWS_BATCH_JOB_ID": f"{self.job['jobId']}#{index}", "AWS_BATCH_JOB_ATTEMPT": str(attempt)}
            process = subprocess.Popen(
                [sys.executable, *self.arguments], env=env | {"RANK": str(index), "MACHINE": host}
            )
            nodes.append(self.node(host, env) | {"process": process})
        self.nodes = nodes
        self.job |= {"status": "RUNNING", "startedAt": started}

    def node(self, host, env):
        task = f"{self.clusters[1].replace(':cluster/', ':task/')}/{uuid.uuid4().hex}"
        return {"host": host, "task": task, "env": env, "running": True}

    def fail_attempt(self, reason):
        """The newest attempt is listed first."""
        self.nodes[1]["process"].terminate()
        for node in self.nodes:
            node["running"] = False
        ended = {"startedAt": self.job["startedAt"], "stoppedAt": now_ms(), "statusReason": reason}
        self.job["attempts"].insert(0, ended)
        retried = len(self.job["attempts"]) < self.job["retryStrategy"]["attempts"]
        self.job["status"] = "RUNNABLE" if retried else "FAILED"

    def kill(self):
        for node in self.nodes:
            node["process"].kill()
            node["process"].wait()

    def tasks_on(self, arn):
        return [node["task"] for node in self.nodes + self.others if node["running"] and self.arns[node["host"]] == arn]

    def DescribeJobs(self, request):
        if len(request["jobs"]) > 100:
            raise AwsError(400, "ClientException", "Maximum number of jobs supported is 100")
        details = {self.job["jobId"]: self.job}
        for index, node in enumerate(self.nodes):
            shared = {key: self.job[key] for key in ["jobName", "jobQueue", "jobDefinition", "startedAt"]}
            details[node["env"]["AWS_BATCH_JOB_ID"]] = shared | {
                "jobId": node["env"]["AWS_BATCH_JOB_ID"],
                "status": "RUNNING" if node["running"] else "FAILED",
                "nodeDetails": {"nodeIndex": index, "isMainNode": index == 1},
                "container": {"containerInstanceArn": self.arns[node["host"]], "taskArn": node["task"]},
            }
        return {"jobs": [detail for name, detail in reversed(details.items()) if name in request["jobs"]]}

    def DescribeComputeEnvironments(self, request):
        resources = {"type": "EC2", "subnets": [], "maxvCpus": 4 * VCPUS, "desiredvCpus": 4 * VCPUS}
        environments = [
            {"computeEnvironmentName": "env", "computeEnvironmentArn": "env", "status": "VALID"}
            | {"ecsClusterArn": cluster, "computeResources": resources}
            for cluster in self.clusters
        ]
        return page(environments, request, "computeEnvironments")

    def ListContainerInstances(self, request):
        arns = self.ecs.list_container_instances(cluster=request["cluster"])["containerInstanceArns"]
        if found := re.fullmatch(r"ec2InstanceId == (i-\w+)", request["filter"]):
            arns = [arn for arn in arns if arn == self.arns.get(found[1])]
        elif request["filter"] == "runningTasksCount == 0":
            arns = [arn for arn in arns if not self.tasks_on(arn)]
        else:
            raise AwsError(400, "InvalidParameterException", "Could not parse expression")
        return page(arns, request, "containerInstanceArns")

    def DeleteAttributes(self, request):
        """The API says to leave the value out, and moto wants it."""
        (wanted,) = request["attributes"]
        assert "value" not in wanted
        (host,) = (host for host, arn in self.arns.items() if arn == wanted["targetId"])
        stored = [wanted | item for item in self.instance(host)["attributes"] if item["name"] == wanted["name"]]
        self.ecs.delete_attributes(cluster=request["cluster"], attributes=stored)
        return {"attributes": stored}

    def DescribeTasks(self, request):
        def describe(node):
            environment = [{"name": name, "value": value} for name, value in node["env"].items()]
            return {"taskArn": node["task"], "overrides": {"containerOverrides": [{"environment": environment}]}}

        return {"tasks": [describe(node) for node in self.nodes + self.others if node["task"] in request["tasks"]]}

    def ListTasks(self, request):
        return page(self.tasks_on(request["containerInstance"]), request, "taskArns")

    def StopTask(self, request):
        """Only the main node's end fails the attempt."""
        main = self.nodes[1]
        if (request["cluster"], request["task"]) != (CLUSTER, main["task"]):
            raise AwsError(400, "InvalidParameterException", "The referenced task was not found.")
        if main["running"]:
            self.fail_attempt(request["reason"])
        return {"task": {"taskArn": main["task"]}}
