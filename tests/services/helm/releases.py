"""Releases on one real control plane with two GPU nodes, and their programs."""

import atexit
import base64
import functools
import json
import re
import ssl
import subprocess
import urllib.error
import urllib.request

from chart import CHART, ChartTest
from containers import NETWORK, Container
from kubernetes.cluster import URL, Cluster

NODES = ["gpu-1", "gpu-2"]
# So that a test waits for a second, and not for fifteen.
QUICK = {"analyzer": {"config": {"detect": {"interval_s": 0.5}}}, "agent": {"extraArgs": ["--report-interval=1"]}}


def merged(base, more):
    both = {key: merged(base[key], more[key]) for key in base.keys() & more.keys() if isinstance(more[key], dict)}
    return base | more | both


@functools.cache
def control_plane():
    cluster = Cluster()
    atexit.register(cluster.doCleanups)
    cluster.launch("daemonset,statefulset")
    subprocess.run(["ip", "route", "add", "local", NETWORK, "dev", "lo"], check=True)
    # Pods reach it as kubernetes.default.svc.
    cluster.start("service", "socat", "TCP-LISTEN:443,bind=127.0.0.1,fork", f"TCP:{URL.removeprefix('https://')}")
    for kind in ["PodMonitor", "PrometheusRule"]:
        cluster.define("monitoring.coreos.com", "v1", kind)
    room = {"cpu": "64", "memory": "64Gi", "pods": "100"}
    for name in NODES:
        metadata = {"name": name, "labels": {"nvidia.com/gpu.present": "true"}}
        cluster.create("/api/v1/nodes", {"metadata": metadata, "status": {"allocatable": room}})
    return cluster


class Analyzer(Container):
    def start(self):
        """Tells Kubernetes that the pod is ready once its readiness probe passes."""
        super().start()
        probe = self.spec["readinessProbe"]["httpGet"]
        (port,) = (it["containerPort"] for it in self.spec["ports"] if it["name"] == probe["port"])
        self.url = f"{probe['scheme'].lower()}://{self.address}:{port}"
        self.test.wait_for(f"{self.name} to be ready", lambda: self.ask(probe["path"], None)[0] == 200)
        status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
        self.cluster.patch(f"{self.namespace}/pods/{self.pod['metadata']['name']}/status", {"status": status})
        return self

    def ask(self, path, token, body=None):
        """The reply's status and text. Like the kubelet it takes any certificate; the agents check that."""
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls))
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {token}"} if token else {})
        request = urllib.request.Request(self.url + path, body and json.dumps(body).encode(), headers)
        try:
            with opener.open(request, timeout=60) as reply:
                return reply.status, reply.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def get(self, path):
        status, text = self.ask(path, self.read("/run/secrets/laggard/reader"))
        self.test.assertEqual(status, 200, text)
        return text

    def hosts(self):
        """Those that it has heard of, as CLUSTER/HOST."""
        labels = re.findall(r"^laggard_host_up\{(.*)\}", self.get("/metrics"), re.MULTILINE)
        return {"{cluster}/{host}".format(**dict(re.findall(r'(\w+)="(.*?)"', it))) for it in labels}

    def wait_for_hosts(self, *hosts, cluster="default"):
        expected = {f"{cluster}/{host}" for host in hosts}
        self.test.wait_for(f"{self.name} to know just {expected}", lambda: self.hosts() == expected)


class ReleaseTest(ChartTest):
    def setUp(self):
        super().setUp()
        self.cluster = control_plane()

    def helm_env(self):
        return super().helm_env() | {"KUBECONFIG": str(self.cluster.dir / "kubeconfig")}

    def use_namespace(self, name):
        self.namespace, self.api = name, f"/api/v1/namespaces/{name}"

    def create_namespace(self, name):
        self.use_namespace(name)
        self.cluster.create("/api/v1/namespaces", {"metadata": {"name": name}})

    def deploy(self, values, *flags, release="laggard", chart=CHART):
        """Installs or upgrades, and returns the notes."""
        command = ["upgrade", "--install", release, chart, "--namespace", self.namespace, *flags]
        return self.helm(*command, values=merged(QUICK, values))

    def create_secret(self, name, data):
        self.cluster.create(f"{self.api}/secrets", {"metadata": {"name": name}, "stringData": data})

    def secret(self, name):
        data = self.cluster.get(f"{self.api}/secrets/{name}")["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def workload(self, kind, name):
        return self.cluster.get(f"/apis/apps/v1/namespaces/{self.namespace}/{kind}/{name}")

    def pod(self, field, value, app, old=None):
        """Waits for a pod that a controller makes. With `old`, for the one that it replaces that pod with."""

        def find():
            query = f"labelSelector=app.kubernetes.io/name%3D{app}&fieldSelector={field}%3D{value}"
            for pod in self.cluster.get(f"{self.api}/pods?{query}")["items"]:
                if "deletionTimestamp" in pod["metadata"]:
                    self.cluster.delete(f"{self.api}/pods/{pod['metadata']['name']}")
                elif not old or pod["metadata"]["uid"] != old["metadata"]["uid"]:
                    return pod
            return None

        return self.wait_for(f"a pod of {app} with {field} {value}", find)

    def agent_pod(self, node, old=None, app="laggard-agent"):
        return self.pod("spec.nodeName", node, app, old)

    def start_analyzer(self, number=0, old=None, app="laggard"):
        pod = self.pod("metadata.name", f"{app}-{number}", app, old and old.pod)
        if old:
            self.stop(old.process)
        return Analyzer(self, pod).start()

    def start_agent(self, node, old=None, app="laggard-agent"):
        return Container(self, self.agent_pod(node, old, app)).start()
