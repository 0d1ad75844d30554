"""A stand-in for dcgm-exporter on many hosts, and a real Prometheus that scrapes it.

It has the default fields of `etc/default-counters.csv`, with the labels and the text format of 4.5. Like the real
one it reads its GPUs less often than it is scraped, each host at its own moment, and gives no timestamps.
"""

import json
import random
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from harness import fetch
from prometheus.fleet import FleetTest

PROMETHEUS = "http://127.0.0.1:9090"
GPUS = 8
# Each field's type, its level on a sound and on a throttled GPU, and its noise.
FIELDS = {
    "DEV_SM_CLOCK": ("gauge", 1965, 1200, 15),
    "DEV_MEM_CLOCK": ("gauge", 2619, 2619, 0),
    "DEV_MEMORY_TEMP": ("gauge", 70, 85, 1),
    "DEV_GPU_TEMP": ("gauge", 65, 88, 1),
    "DEV_POWER_USAGE": ("gauge", 650.0, 480.0, 10),
    "DEV_TOTAL_ENERGY_CONSUMPTION": ("counter", 10**12, 10**12, 0),
    "DEV_PCIE_REPLAY_COUNTER": ("counter", 0, 0, 0),
    "DEV_GPU_UTIL": ("gauge", 100, 100, 0),
    "DEV_MEM_COPY_UTIL": ("gauge", 40, 30, 3),
    "DEV_XID_ERRORS": ("gauge", 0, 0, 0),
    "DEV_FB_FREE": ("gauge", 4000, 4000, 0),
    "DEV_FB_USED": ("gauge", 77000, 77000, 0),
    "DEV_NVLINK_BANDWIDTH_TOTAL": ("counter", 9000, 9000, 500),
    "PROF_GR_ENGINE_ACTIVE": ("gauge", 0.98, 0.98, 0.01),
    "PROF_PIPE_TENSOR_ACTIVE": ("gauge", 0.35, 0.57, 0.005),
    "PROF_DRAM_ACTIVE": ("gauge", 0.3, 0.3, 0.01),
    "PROF_PCIE_TX_BYTES": ("gauge", 10**8, 10**8, 10**6),
    "PROF_PCIE_RX_BYTES": ("gauge", 10**8, 10**8, 10**6),
}


def host_name(number):
    return f"gpu-{number:02}"


def lines(number, reading, is_throttled, workload):
    """What a host exports from its `reading`th collection until the next. Its GPU 3 may be throttled."""
    noise = random.Random(reading * 100_000 + number)
    more = "".join(f',{name}="{value}"' for name, value in workload.items())
    for field, (kind, sound, throttled, spread) in FIELDS.items():
        yield f"# TYPE DCGM_FI_{field} {kind}"
        for gpu in range(GPUS):
            level = throttled if is_throttled and gpu == 3 else sound
            value = type(level)(level + noise.uniform(-spread, spread))
            yield (
                f'DCGM_FI_{field}{{gpu="{gpu}",UUID="GPU-{number:08x}-0000-4000-8000-{gpu:012x}",'
                f'pci_bus_id="00000000:{gpu + 24:02X}:00.0",device="nvidia{gpu}",modelName="NVIDIA H100 80GB HBM3",'
                f'Hostname="{host_name(number)}",DCGM_FI_DRIVER_VERSION="580.95.05"{more}}} {round(value, 6)}'
            )


class ScrapedTest(FleetTest):
    def start_exporters(self, collection_s, workload):
        """Serves each host at /NUMBER. Returns the set of the hosts that are throttled, to add to."""
        throttled, pages = set(), {}

        class Exporter(BaseHTTPRequestHandler):
            def do_GET(self):
                number = int(self.path[1:])
                reading = int(time.time() / collection_s + number * 0.37)
                if pages.get(number, [None])[0] != reading:
                    text = "\n".join(lines(number, reading, number in throttled, workload(number)))
                    pages[number] = reading, f"{text}\n".encode()
                self.send_response(200)
                self.end_headers()
                self.wfile.write(pages[number][1])

            def log_message(self, *_):
                pass

        self.serve(9400, Exporter)
        return throttled

    def serve(self, port, handler):
        server = ThreadingHTTPServer(("127.0.0.1", port), handler)
        server.socket.listen(1024)
        threading.Thread(target=server.serve_forever).start()
        self.addCleanup(server.server_close)
        self.addCleanup(server.shutdown)

    def start_prometheus(self, hosts, scrape_s, *flags):
        """As in NVIDIA's charts, a target has its own pod's labels, which push the workload's aside."""
        own = {"namespace": "gpu-operator", "pod": "nvidia-dcgm-exporter-x7k2p"}
        targets = [
            {
                "targets": ["127.0.0.1:9400"],
                "labels": {"__metrics_path__": f"/{n}", "instance": f"10.0.{n >> 8}.{n & 255}:9400", **own},
            }
            for n in range(hosts)
        ]
        scrape = {"job_name": "dcgm", "scrape_interval": f"{scrape_s}s", "static_configs": targets}
        (self.dir / "prometheus.yml").write_text(json.dumps({"scrape_configs": [scrape]}))
        files = f"--config.file={self.dir}/prometheus.yml", f"--storage.tsdb.path={self.dir}/tsdb"
        process = self.start("prometheus", "prometheus", *files, "--web.listen-address=127.0.0.1:9090", *flags)
        self.wait_for("Prometheus", lambda: fetch(f"{PROMETHEUS}/-/ready"))
        return process
