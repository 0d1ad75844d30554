"""Hosts that have dcgm-exporter and no agent, seen through a real Prometheus."""

import base64
import contextlib
import json
import subprocess
import time
import urllib.request
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlencode

from harness import BIN, fetch, fetch_json
from prometheus.exporters import PROMETHEUS, ScrapedTest, host_name, lines
from prometheus.fleet import ANALYZER

GATE = "http://127.0.0.1:9091"
# Quicker than the real thing, so that a test takes a minute.
QUICK = "[prometheus]\npoll_s = 2\ndelay_s = 1\ntimeout_s = 2\n"


def jobs():
    return {job["id"]: job for job in fetch_json(f"{ANALYZER}/api/v1/jobs")["jobs"]}


def fleet():
    return fetch_json(f"{ANALYZER}/api/v1/fleet")


class Scraped(ScrapedTest):
    def store_past(self, hosts, minutes, throttled_from, workload):
        """Gives Prometheus the time up to now, scraped every 15 s. Host 1 is throttled from a minute on."""
        now = int(time.time())
        samples = [
            (line, at)
            for at in range(now - 60 * minutes, now, 15)
            for host in range(hosts)
            for line in lines(host, at // 30, host == 1 and at > now - 60 * (minutes - throttled_from), workload(host))
            if not line.startswith("#")
        ]
        (self.dir / "past").write_text("".join(f"{line} {at}\n" for line, at in samples) + "# EOF\n")
        create = ["promtool", "tsdb", "create-blocks-from", "openmetrics", self.dir / "past", self.dir / "tsdb"]
        subprocess.run(create, check=True, capture_output=True)

    def start_gate(self, wanted):
        """A proxy that asks for some headers. Returns its settings, by which it can be made to fail."""
        gate = {"delay_s": 0, "warnings": []}

        class Gate(BaseHTTPRequestHandler):
            def do_POST(self):
                query = self.rfile.read(int(self.headers["Content-Length"]))
                if any(self.headers[name] != value for name, value in wanted.items()):
                    return self.send_error(401)
                time.sleep(gate["delay_s"])
                opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                reply = json.load(opener.open(PROMETHEUS + self.path, query))
                with contextlib.suppress(BrokenPipeError):
                    self.send_response(200)
                    self.end_headers()
                    self.wfile.write(json.dumps(reply | {"warnings": gate["warnings"]}).encode())

            def log_message(self, *_):
                pass

        self.serve(9091, Gate)
        return gate

    def analyze(self, *arguments):
        command = [BIN / "laggard", "analyze", "--json", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            return done.stderr
        return {
            job["id"]: [(it["host"], it["gpus"]) for it in job["suspects"]] for job in json.loads(done.stdout)["jobs"]
        }

    def test_a_throttled_gpu_is_named_with_no_agent_and_gets_a_case(self):
        workloads = [{"pod": f"llama-worker-{n}", "namespace": "ml"} for n in range(3)] + [{"hpc_job": "4711"}] * 2
        throttled = self.start_exporters(10, lambda host: workloads[host] if host < 5 else {})
        self.start_prometheus(6, 5)
        self.start_analyzer(f"{QUICK}url = '{PROMETHEUS}'\n")
        sizes = {"ml/pods/llama": 3, "4711": 2, "host/gpu-05": 1}
        self.wait_for("the jobs", lambda: {name: job["host_count"] for name, job in jobs().items()} == sizes)
        self.assertEqual(self.suspects(), [])

        throttled.add(2)
        self.assertEqual(self.wait_for("a suspect", self.suspects, 90), ["gpu-02"])
        (suspect,) = jobs()["ml/pods/llama"]["suspects"]
        self.assertEqual((suspect["gpus"], suspect["cause"]), ([3], "gpu"))
        cases = self.wait_for("a case", lambda: fetch_json(f"{ANALYZER}/api/v1/cases")["cases"])
        self.assertEqual([case["host"] for case in cases], ["gpu-02"])
        self.assertIn("\nlaggard_prometheus_up 1\n", fetch(f"{ANALYZER}/metrics"))

    def test_a_host_with_an_agent_uses_the_agent(self):
        self.start_exporters(2, lambda host: {"hpc_job": f"scraped-{host}"})
        self.start_prometheus(2, 1)
        self.start_analyzer(f"{QUICK}url = '{PROMETHEUS}'\n")
        self.wait_for("both hosts", lambda: len(jobs()) == 2)
        self.start_agents([host_name(0)])
        self.wait_for("the agent's job alone", lambda: sorted(jobs()) == ["4711", "scraped-1"])
        for _ in range(10):
            time.sleep(1)
            self.assertEqual(sorted(jobs()), ["4711", "scraped-1"])

    def test_last_night_is_judged_alike_from_the_server_within_its_limits_and_from_a_saved_reply(self):
        self.store_past(4, 25, 10, lambda host: {"hpc_job": 7 + host // 3})
        prometheus = self.start_prometheus(0, 15)
        expected = {"7": [("gpu-01", [3])], "8": []}
        asking = ["--prometheus", PROMETHEUS, "--from", "1h"]
        self.assertEqual(self.analyze(*asking), expected)
        self.assertEqual(self.analyze(*asking, "--to", "16m"), {"7": [], "8": []})
        self.assertEqual(self.analyze(*asking, "--prometheus-selector", 'hpc_job="8"'), {"8": []})
        self.assertIn("no metric of dcgm-exporter", self.analyze(*asking, "--to", "40m"))

        span = {"start": time.time() - 1500, "end": time.time(), "step": 15}
        query = urlencode({"query": '{__name__=~"DCGM.*"}', **span})
        (self.dir / "reply.json").write_text(fetch(f"{PROMETHEUS}/api/v1/query_range?{query}"))
        self.assertEqual(self.analyze(self.dir / "reply.json"), expected)

        # Ten minutes of one metric are 1,280 samples.
        self.stop(prometheus)
        self.start_prometheus(0, 15, "--query.max-samples=60")
        self.assertEqual(self.analyze(*asking), expected)

    def test_basic_authentication(self):
        self.store_past(2, 5, 0, lambda _: {"hpc_job": 7})
        self.start_prometheus(0, 15)
        self.start_gate({"Authorization": f"Basic {base64.b64encode(b'reader:secret').decode()}"})
        (self.dir / "password").write_text("secret\n")
        config = self.dir / "laggard.toml"
        config.write_text(f"[prometheus]\nurl = '{GATE}'\nusername = 'reader'\npassword_file = '{self.dir}/password'\n")
        self.assertEqual(self.analyze("--config", config, "--from=10m"), {"7": [("gpu-01", [3])]})
        refusal = self.analyze("--prometheus", GATE.replace("//", "//reader:wrong@"), "--from=10m")
        self.assertTrue("401" in refusal and "wrong" not in refusal, refusal)

    def test_a_partial_slow_or_refused_reply_is_missing_data_and_the_past_is_caught_up_with(self):
        self.store_past(3, 8, 0, lambda _: {"hpc_job": 7})
        self.start_exporters(2, lambda _: {"hpc_job": 7}).add(1)
        self.start_prometheus(3, 1)
        gate = self.start_gate({"Authorization": "Bearer token", "X-Scope-OrgID": "team"})
        token = self.dir / "token"
        token.write_text("token\n")
        access = f"url = '{GATE}'\nbearer_token_file = '{token}'\ntenant = 'team'\n"
        self.start_analyzer(f"stale_after_s = 8\n{QUICK}{access}")
        self.assertEqual(self.wait_for("a suspect from the past", self.suspects, 20), ["gpu-01"])

        for spoil, mend, why in [
            (lambda: gate.update(warnings=["store down"]), lambda: gate.update(warnings=[]), "store down"),
            (lambda: gate.update(delay_s=3), lambda: gate.update(delay_s=0), "within 2 s"),
            (lambda: token.write_text("old"), lambda: token.write_text("token"), "401"),
        ]:
            spoil()
            self.wait_for("the hosts to be missed", lambda: len(jobs()["7"]["hosts_without_data"]) == 3)
            self.assertEqual(jobs()["7"]["verdict"], "unknown")
            self.assertIn(why, fleet()["prometheus_error"])
            self.assertIn("\nlaggard_prometheus_up 0\n", fetch(f"{ANALYZER}/metrics"))
            mend()
            self.wait_for("the suspect again", lambda: self.suspects() and not fleet()["prometheus_error"])
