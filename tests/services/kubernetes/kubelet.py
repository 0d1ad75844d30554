"""Stands in for the kubelets: runs each bound pod of the default namespace as a plain process."""

import subprocess
import sys
import threading

# The agents read a procfs of links to the real one, in which only the cgroup is made up.
ENTER = """
mkdir "$0/$$" && ln -s /proc/$$/stat /proc/$$/status /proc/$$/environ /proc/$$/root "$0/$$" &&
echo "0::/kubepods.slice/kubepods-pod$1.slice/cri-containerd-0.scope" >"$0/$$/cgroup" && shift && exec "$@"
"""


class Kubelet(threading.Thread):
    def __init__(self, cluster, procfs):
        super().__init__(daemon=True)
        self.cluster, self.procfs = cluster, procfs
        self.processes, self.ending = {}, threading.Event()
        # The UID of every pod that has run.
        self.started = set()
        # While this is set, pods that are told to stop use up their grace period.
        self.is_slow = False
        procfs.mkdir()

    def run(self):
        while not self.ending.wait(0.3):
            try:
                pods = self.cluster.get("/api/v1/namespaces/default/pods")["items"]
                for uid in self.processes.keys() - {pod["metadata"]["uid"] for pod in pods}:
                    self.kill(uid)
                for pod in pods:
                    if pod["spec"].get("nodeName"):
                        self.sync(pod)
            except OSError as error:
                print(f"kubelet: {error}", file=sys.stderr)

    def close(self):
        self.ending.set()
        self.join()
        for uid in list(self.processes):
            self.kill(uid)

    def kill(self, uid):
        if process := self.processes.pop(uid, None):
            process.kill()
            process.wait()

    def fail(self, path, code):
        container = {"name": "rank", "image": "rank", "state": {"terminated": {"exitCode": code}}}
        self.cluster.patch(f"{path}/status", {"status": {"phase": "Failed", "containerStatuses": [container]}})

    def sync(self, pod):
        meta = pod["metadata"]
        uid, path = meta["uid"], f"/api/v1/namespaces/{meta['namespace']}/pods/{meta['name']}"
        if "deletionTimestamp" in meta:
            self.kill(uid)
            if not self.is_slow:
                self.fail(path, 143)
                self.cluster.delete(path)
            return
        if pod["status"]["phase"] == "Pending":
            ready = [{"type": "Ready", "status": "True"}]
            self.cluster.patch(f"{path}/status", {"status": {"phase": "Running", "conditions": ready}})
        has_exited = uid in self.processes and self.processes[uid].poll() is not None
        if has_exited and pod["spec"]["restartPolicy"] == "Never":
            self.fail(path, 1)
        elif has_exited or uid not in self.processes:
            self.started.add(uid)
            rank = meta["annotations"]["batch.kubernetes.io/job-completion-index"]
            command = [sys.executable, *pod["spec"]["containers"][0]["args"]]
            self.processes[uid] = subprocess.Popen(
                ["sh", "-c", ENTER, self.procfs, uid.replace("-", "_"), *command],
                env={"RANK": rank, "MACHINE": pod["spec"]["nodeName"]},
            )
