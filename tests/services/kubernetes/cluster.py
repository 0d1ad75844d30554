"""A real control plane: etcd, kube-apiserver, the scheduler and the Job, DaemonSet and disruption controllers."""

import json
import secrets
import ssl
import subprocess
import urllib.error
import urllib.request

from harness import SERVICES, ServiceTest

PROGRAMS = SERVICES / "kubernetes/bin"
URL = "https://127.0.0.1:16443"


class Cluster(ServiceTest):
    def launch(self, controllers="job,daemonset,disruption"):
        self.setUp()
        self.token, self.ca = secrets.token_hex(16), self.dir / "certs/apiserver.crt"
        key, tokens = self.dir / "accounts.key", self.dir / "tokens.csv"
        subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
        tokens.write_text(f"{self.token},admin,1,system:masters\n")
        etcd, peer = "http://127.0.0.1:12379", "http://127.0.0.1:12380"
        self.start(
            "etcd",
            PROGRAMS / "etcd",
            *[f"--data-dir={self.dir}/etcd", f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"],
            *[f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"],
            f"--initial-cluster=default={peer}",
        )
        self.server = self.start(
            "apiserver",
            PROGRAMS / "kube-apiserver",
            *[f"--etcd-servers={etcd}", "--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"],
            *["--secure-port=16443", f"--cert-dir={self.dir}/certs", f"--token-auth-file={tokens}"],
            *["--authorization-mode=RBAC", "--endpoint-reconciler-type=none", "--allow-privileged"],
            *[f"--service-account-issuer={URL}", f"--service-account-key-file={key}"],
            *[f"--service-account-signing-key-file={key}", "--service-cluster-ip-range=10.0.0.0/24"],
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
        )
        self.addCleanup(self.server.kill)
        self.wait_for("the API server", self._connect, 180)
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": {"server": URL, "certificate-authority": str(self.ca)}}],
            "users": [{"name": "admin", "user": {"token": self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
            "current-context": "test",
        }
        (self.dir / "kubeconfig").write_text(json.dumps(config))
        common = [f"--kubeconfig={self.dir}/kubeconfig", "--secure-port=0", "--leader-elect=false"]
        self.start("scheduler", PROGRAMS / "kube-scheduler", *common)
        self.start("controllers", PROGRAMS / "kube-controller-manager", *common, f"--controllers={controllers}")

    def _connect(self):
        tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=self.ca))
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), tls)
        return self._send("GET", "/readyz")

    def _send(self, method, path, body=None, kind="application/json"):
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": kind}
        data = None if body is None else json.dumps(body).encode()
        try:
            with self._opener.open(urllib.request.Request(URL + path, data, headers, method=method), timeout=60) as r:
                return r.read()
        except urllib.error.HTTPError as error:
            raise OSError(f"{method} {path}: {error.read()[:500]}") from None

    def get(self, path):
        return json.loads(self._send("GET", path))

    def create(self, path, body):
        return json.loads(self._send("POST", path, body))

    def patch(self, path, body):
        self._send("PATCH", path, body, "application/merge-patch+json")

    def delete(self, path, grace_s=0):
        self._send("DELETE", path, {"gracePeriodSeconds": grace_s, "propagationPolicy": "Background"})

    def kubectl(self, *arguments):
        options = [f"--kubeconfig={self.dir}/kubeconfig", f"--cache-dir={self.dir}/cache"]
        return subprocess.check_output([PROGRAMS / "kubectl", *options, *arguments], text=True, timeout=120)

    def define(self, group, version, kind):
        """Defines a custom resource that takes any fields."""
        plural = f"{kind.lower()}s"
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        spec = {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        }
        definition = {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}
        self.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
        self.wait_for(kind, lambda: self.get(f"/apis/{group}/{version}/{plural}"))

    def credentials(self, account):
        """The folder that a pod of one of Laggard's service accounts would have."""
        folder = self.dir / account
        folder.mkdir()
        path = f"/api/v1/namespaces/laggard/serviceaccounts/{account}/token"
        (folder / "token").write_text(self.create(path, {"spec": {}})["status"]["token"])
        (folder / "ca.crt").symlink_to(self.ca)
        return folder
