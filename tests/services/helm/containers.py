"""Stands in for a kubelet: runs a pod's command as its user, in a root folder that has the pod's volumes.

Every path, name and port is the one in the pod. Pods share a network, so each gets an address in place of 0.0.0.0.
"""

import base64
import os
import subprocess

from harness import BIN

NETWORK = "192.0.2.0/24"
# Only the process sees these mounts, so the root folder is safe to remove.
ENTER = """
for folder in /bin /lib /lib64 /usr; do
  [ ! -d $folder ] || { mkdir -p "$0$folder" && mount --bind -o ro $folder "$0$folder"; }
done
mkdir -p "$0/dev" "$0/proc" "$0/opt/laggard"
mount --rbind /dev "$0/dev"
mount --rbind /proc "$0/proc"
mount --bind -o ro "$1" "$0/opt/laggard"
shift
exec "$@"
"""
_addresses = {}


def address_of(pod):
    key = pod["metadata"]["namespace"], pod["metadata"]["name"]
    return _addresses.setdefault(key, NETWORK.replace("0/24", str(len(_addresses) + 1)))


def request_token(cluster, pod, audiences, is_bound=True):
    """As the kubelet asks for it."""
    meta, account = pod["metadata"], pod["spec"]["serviceAccountName"]
    owner = {"apiVersion": "v1", "kind": "Pod", "name": meta["name"], "uid": meta["uid"]}
    spec = {"audiences": audiences} | ({"boundObjectRef": owner} if is_bound else {})
    path = f"/api/v1/namespaces/{meta['namespace']}/serviceaccounts/{account}/token"
    return cluster.create(path, {"spec": spec})["status"]["token"]


class Container:
    def __init__(self, test, pod, name=None):
        self.test, self.cluster, self.pod = test, test.cluster, pod
        self.name, self.address = name or pod["metadata"]["name"], address_of(pod)
        self.namespace = f"/api/v1/namespaces/{pod['metadata']['namespace']}"
        (self.spec,) = pod["spec"]["containers"]
        self.user = (pod["spec"].get("securityContext", {}) | self.spec.get("securityContext", {})).get("runAsUser", 0)
        self.env = {it["name"]: self._value(it) for it in self.spec.get("env", [])}
        self.root = test.dir / f"{self.name}-{pod['metadata']['uid']}"
        self.write("/etc", {"hosts": self._hosts()})
        if pod["spec"].get("automountServiceAccountToken", True):
            account = {"token": request_token(self.cluster, pod, []), "ca.crt": self.cluster.ca.read_text()}
            self.write("/var/run/secrets/kubernetes.io/serviceaccount", account)
        volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
        for mount in self.spec["volumeMounts"]:
            folder = self.write(mount["mountPath"], self._files(volumes[mount["name"]]))
            if not mount.get("readOnly"):
                os.chown(folder, self.user, self.user)

    def _value(self, variable):
        if "value" in variable:
            return variable["value"]
        section, field = variable["valueFrom"]["fieldRef"]["fieldPath"].split(".")
        return self.pod[section][field]

    def _hosts(self):
        """Each Service of the namespace stands for the first pod that it selects."""
        lines = ["127.0.0.1 localhost kubernetes.default.svc"]
        pods = self.cluster.get(f"{self.namespace}/pods")["items"]
        for service in self.cluster.get(f"{self.namespace}/services")["items"]:
            wanted = service["spec"]["selector"].items()
            selected = [pod for pod in pods if wanted <= pod["metadata"].get("labels", {}).items()]
            lines += [
                "{} {name}.{namespace}.svc".format(address_of(pod), **service["metadata"]) for pod in selected[:1]
            ]
        return "\n".join(lines) + "\n"

    def _files(self, volume):
        if "projected" in volume:
            tokens = [source["serviceAccountToken"] for source in volume["projected"]["sources"]]
            return {it["path"]: request_token(self.cluster, self.pod, [it["audience"]]) for it in tokens}
        if source := volume.get("configMap"):
            data = self.cluster.get(f"{self.namespace}/configmaps/{source['name']}")["data"]
        elif source := volume.get("secret"):
            data = self.cluster.get(f"{self.namespace}/secrets/{source['secretName']}")["data"]
            data = {key: base64.b64decode(value).decode() for key, value in data.items()}
        else:
            return {}
        return {item["path"]: data[item["key"]] for item in source["items"]} if "items" in source else data

    def _expand(self, text):
        for name, value in self.env.items():
            text = text.replace(f"$({name})", value)
        return text.replace("0.0.0.0", self.address)

    def write(self, folder, files):
        folder = self.root / folder.lstrip("/")
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text.replace("0.0.0.0", self.address))
        return folder

    def read(self, path):
        return (self.root / path.lstrip("/")).read_text()

    def _inside(self, command):
        enter = ["unshare", "--mount", "sh", "-ec", ENTER, self.root, BIN]
        env = ["env", "-i", "PATH=/opt/laggard", *(f"{name}={value}" for name, value in self.env.items())]
        return [*enter, "chroot", f"--userspec={self.user}:{self.user}", self.root, *env, *map(self._expand, command)]

    def start(self):
        self.process = self.test.start(self.name, *self._inside(self.spec["command"] + self.spec["args"]))
        # An agent that is told to stop would first try for some seconds to send what it has.
        self.test.addCleanup(self.process.kill)
        return self

    def run(self, *command):
        """As `kubectl exec` does."""
        return subprocess.check_output(self._inside(command), text=True, timeout=120)

    def log(self):
        return (self.test.dir / f"{self.name}.log").read_text()
