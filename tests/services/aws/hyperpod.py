"""A model of a SageMaker HyperPod cluster, from the API's reference. Methods in CamelCase are API calls."""

import uuid

from batch import AwsError

CLUSTER = "training"


class HyperPod:
    def __init__(self, count):
        self.hosts = [f"ip-10-1-0-{number}" for number in range(1, count + 1)]
        self.nodes = {host: self.launch(host) for host in self.hosts}
        #: Instance ids: each that a call has named, and each that a call has had replaced.
        self.requests, self.replaced = [], []
        self.loses_answers = False

    @staticmethod
    def launch(host):
        kind = {"InstanceGroupName": "workers", "InstanceType": "ml.p5.48xlarge", "LaunchTime": 0}
        names = {"InstanceId": f"i-{uuid.uuid4().hex[:17]}", "PrivateDnsHostname": f"{host}.ec2.internal"}
        return kind | names | {"InstanceStatus": {"Status": "Running"}}

    def finish_replacements(self):
        for host, node in self.nodes.items():
            if node["InstanceId"] in self.replaced:
                self.nodes[host] = self.launch(host)

    def ListClusterNodes(self, request):
        """One node on each page."""
        assert request["ClusterName"] == CLUSTER
        index = int(request.get("NextToken", 0))
        more = {"NextToken": str(index + 1)} if index + 1 < len(self.hosts) else {}
        return {"ClusterNodeSummaries": [self.nodes[self.hosts[index]]], **more}

    def BatchReplaceClusterNodes(self, request):
        (wanted,) = request["NodeIds"]
        assert request == {"ClusterName": CLUSTER, "NodeIds": [wanted]}
        self.requests.append(wanted)
        exists = any(node["InstanceId"] == wanted for node in self.nodes.values())
        if wanted in self.replaced or not exists:
            code = "InstanceIdInUse" if exists else "InstanceIdNotFound"
            return {"Failed": [{"NodeId": wanted, "ErrorCode": code, "Message": "Planted."}]}
        self.replaced.append(wanted)
        if self.loses_answers:
            raise AwsError(500, "InternalFailure", "Planted.")
        return {"Successful": [wanted]}
