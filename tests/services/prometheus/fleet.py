"""A real analyzer and real agents, on made-up GPUs, ports and timings."""

import json
import queue
import random
import socket
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from harness import BIN, ROOT, ServiceTest, fetch, fetch_json

ANALYZER = "http://127.0.0.1:9470"
JOB = "4711"
WORK_S, DELAY_S, TRANSFER_S = 0.2, 0.06, 0.02
DETECT = "[detect]\ninterval_s = 1\nmin_evidence_s = 4\n"
PORT_FILES = {
    "state": "4: ACTIVE",
    "rate": "400 Gb/sec (4X NDR)",
    **{f"counters/{name}": "1" for name in ("port_xmit_data", "port_rcv_data", "symbol_error", "port_xmit_wait")},
}


class FleetTest(ServiceTest):
    def start_analyzer(self, config="", wrapper=(), detect=DETECT):
        (self.dir / "laggard.toml").write_text(detect + config)
        command = [BIN / "laggard", "serve", "--config", self.dir / "laggard.toml", "--data-dir", self.dir / "data"]
        process = self.start("analyzer", *wrapper, *command)
        self.wait_for("the analyzer", lambda: fetch(f"{ANALYZER}/healthz"))
        return process

    def start_agents(self, hosts, analyzer=ANALYZER, more=(), gpu_pids=""):
        """One agent for each host, with two GPUs and a port, serving metrics from port 9500 up."""
        nvml = self.dir / "nvml.so"
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-pthread", "-o", nvml, ROOT / "agent/tests/c/fake_nvml.c"], check=True
        )
        for name, text in PORT_FILES.items():
            path = self.dir / "sys/class/infiniband/mlx5_0/ports/1" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        for rank, host in enumerate(hosts):
            script = self.dir / f"{rank}.nvml"
            script.write_text(f"* count 2\n* uuid GPU-{rank}\n* pids {gpu_pids}\n1 temperature error 3\n")
            flags = {
                "analyzer": analyzer,
                "host": host,
                "job": JOB,
                "listen": f"127.0.0.1:{9500 + rank}",
                "timings-socket": self.dir / f"{rank}.sock",
                "report-interval": 1,
                "nvml-library": nvml,
                "sysfs": self.dir / "sys",
            }
            words = [f"--{name}={value}" for name, value in flags.items()]
            self.start(f"agent-{rank}", BIN / "laggard-agent", *words, *more, env={"FAKE_NVML_SCRIPT": str(script)})
        self.wait_for("the sockets", lambda: all((self.dir / f"{rank}.sock").exists() for rank in range(len(hosts))))

    def start_job(self, size, slow_rank, hang=(None, None), also_slow=()):
        """Tells each agent of one all-reduce a step. Returns a function that stops doing so.

        `hang` is a rank, and the step at which the others begin to wait for it for ever. `also_slow` is a
        collection of ranks that may be added to while the job runs.
        """
        missing_rank, last_seq = hang
        stopped, noise = threading.Event(), random.Random(1)

        def train():
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                seq, began = 0, time.time()
                while seq != last_seq:
                    slow = {slow_rank, *also_slow}
                    arrivals = [began + noise.gauss(WORK_S, 0.001) + DELAY_S * (rank in slow) for rank in range(size)]
                    seq, began = seq + 1, max(arrivals) + TRANSFER_S
                    if stopped.wait(began - time.time()):
                        return
                    for rank, start in enumerate(arrivals):
                        call = {"rank": rank, "group": "all", "group_size": size, "op": "all_reduce", "seq": seq}
                        call |= {"start_s": start} | ({} if seq == last_seq else {"duration_s": began - start})
                        if (rank, seq) != (missing_rank, last_seq):
                            sender.sendto(json.dumps(call).encode(), str(self.dir / f"{rank}.sock"))

        thread = threading.Thread(target=train)
        thread.start()

        def stop():
            stopped.set()
            thread.join()

        self.addCleanup(stop)
        return stop

    def start_receiver(self, port, status=204):
        """A webhook. Returns the queue of the JSON bodies that it is sent."""
        bodies = queue.Queue()

        class Receiver(BaseHTTPRequestHandler):
            def do_POST(self):
                bodies.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
                self.send_response(status)
                self.end_headers()

            def log_message(self, *_):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", port), Receiver)
        threading.Thread(target=server.serve_forever).start()
        self.addCleanup(server.server_close)
        self.addCleanup(server.shutdown)
        return bodies

    @staticmethod
    def suspects():
        jobs = fetch_json(f"{ANALYZER}/api/v1/jobs")["jobs"]
        return [suspect["host"] for job in jobs for suspect in job["suspects"]]
