"""The shipped configuration, rules and dashboards, on Debian's Prometheus and Alertmanager."""

import json
import os
import re
import subprocess
import sys
import unittest
from urllib.parse import urlencode

from harness import ROOT, SERVICES, fetch, fetch_json
from prometheus.fleet import ANALYZER, JOB, FleetTest

RULES = ROOT / "dashboards/prometheus"
DASHBOARDS = [json.loads(path.read_text()) for path in sorted((ROOT / "dashboards/grafana").glob("*.json"))]
HOSTS = ["node-0", "node-1", "node-2", "node-3"]
VARIABLES = {"$cluster": "default", "$job_id": JOB, "$host": "node-2", "$__rate_interval": "30s", "$__range": "10800s"}
ALERTMANAGER = """
route: {receiver: hook, group_by: [alertname], group_wait: 0s, group_interval: 1s}
receivers: [{name: hook, webhook_configs: [{url: "http://127.0.0.1:9099"}]}]
"""
VALIDATE = """
const Ajv = require("ajv");
const check = new Ajv({strict: false}).compile(require("./dashboard.schema.json"));
check(JSON.parse(require("fs").readFileSync(0)));
console.log(JSON.stringify(check.errors));
"""
PARSE_LOGQL = """
require("@grafana/lezer-logql").parser.configure({strict: true}).parse(require("fs").readFileSync(0, "utf8"));
"""


def query(expr):
    for name, value in VARIABLES.items():
        expr = expr.replace(name, value)
    return fetch_json("http://127.0.0.1:9090/api/v1/query?" + urlencode({"query": expr}))["data"]["result"]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Files(unittest.TestCase):
    def test_the_dashboards_are_current_and_fit_grafanas_schema(self):
        def faults(dashboard):
            return json.loads(run("node", "-e", VALIDATE, input=json.dumps(dashboard), cwd=SERVICES / "prometheus"))

        run(sys.executable, ROOT / "dashboards/generate.py", "--check")
        self.assertEqual([faults(dashboard) for dashboard in DASHBOARDS], [None] * 3)
        self.assertTrue(faults({**DASHBOARDS[0], "panels": [{"type": "stat", "titel": "misspelt"}]}))

    def test_every_alert_passes_its_unit_test_and_has_a_section_in_the_runbook(self):
        run("promtool", "check", "config", RULES / "prometheus.yml")
        run("promtool", "test", "rules", RULES / "alerts_test.yml")
        rules = (RULES / "alerts.yml").read_text()
        alerts = re.findall(r"- alert: (\w+)", rules)
        self.assertEqual(set(alerts), set(re.findall(r"alertname: (\w+)", (RULES / "alerts_test.yml").read_text())))
        links = re.findall(r"runbook_url: docs/runbook.md#(\S+)", rules)
        self.assertEqual(len(links), len(alerts))
        headings = re.findall(r"^#+ (.+)", (ROOT / "docs/runbook.md").read_text(), re.MULTILINE)
        self.assertLessEqual(set(links), {heading.lower().replace(" ", "-") for heading in headings})


class Live(FleetTest):
    def series(self, expr):
        """Waits for data, since a scrape that times out on a busy machine leaves a gap."""
        return self.wait_for(f"data for {expr}", lambda: query(expr))

    def start_monitoring(self):
        config = (
            (RULES / "prometheus.yml").read_text().replace("15s", "3s").replace("alerts.yml", str(RULES / "alerts.yml"))
        )
        (self.dir / "prometheus.yml").write_text(config)
        (self.dir / "alertmanager.yml").write_text(ALERTMANAGER)
        for name, port, *flags in [
            ("alertmanager", 9093, "prometheus-alertmanager", "--storage.path=alerts", "--cluster.listen-address="),
            ("prometheus", 9090, "prometheus", "--storage.tsdb.path=series"),
        ]:
            self.start(
                name, *flags, f"--config.file={name}.yml", f"--web.listen-address=127.0.0.1:{port}", cwd=self.dir
            )

    def check_the_manuals_loki_queries(self, log):
        """Grafana's grammar parses them. Their line filters are applied here, as Loki's manual describes them."""

        def found(logql, text):
            keeps = {"|=": str.__contains__, "!=": lambda line, part: part not in line}
            keeps["|~"] = lambda line, pattern: re.search(pattern, line)
            filters = re.findall(r"(\|=|!=|\|~) `([^`]*)`", logql)
            lines = text.splitlines(keepends=True)
            return "".join(line for line in lines if all(keeps[kind](line, part) for kind, part in filters))

        def parse(logql):
            run("node", "-e", PARSE_LOGQL, input=logql, cwd=SERVICES / "prometheus")

        queries = re.findall(r"^.*\{service_name=.*", (ROOT / "docs/logs.md").read_text(), re.MULTILINE)
        for each in queries:
            parse(each)
        self.assertRaises(AssertionError, parse, queries[0].replace("[2m]", ""))
        down, suspected, history = queries

        # Any count of no lines is no series, on which no alert fires.
        absent = re.fullmatch(r"absent_over_time\((.+) \[2m\]\)", down)
        self.assertTrue(absent, down)
        lines = log.splitlines(keepends=True)
        detections = [line for line in lines if json.loads(line).get("kind") == "detection"]
        self.assertTrue(detections)
        self.assertCountEqual(found(absent[1], log).splitlines(keepends=True), detections)

        # Only an agent on Google Cloud knows its instance id.
        self.assertIn("node-2", found(suspected, log.replace('"instanceId":null', '"instanceId":"1234567891"')))
        self.assertEqual(found(suspected, log), "")
        kinds = {json.loads(line)["kind"] for line in found(history.replace("node-5", "node-2"), log).splitlines()}
        self.assertEqual(kinds - {"case"}, {"verdict"})

    def test_a_planted_straggler_reaches_a_webhook_and_every_query_has_data(self):
        notifications = self.start_receiver(9099)
        # One alert is on a metric that exists only while a Prometheus is followed.
        self.start_analyzer("[prometheus]\nurl = 'http://127.0.0.1:9090'\n")
        self.start_agents(HOSTS, gpu_pids=os.getpid())
        self.start_job(len(HOSTS), slow_rank=2)
        self.start_monitoring()

        self.wait_for("an alert", notifications.qsize)
        alerts = [alert["labels"] for alert in notifications.get()["alerts"]]
        self.assertEqual(
            [(it["alertname"], it["job_id"], it["host"]) for it in alerts], [("LaggardStraggler", JOB, "node-2")]
        )
        self.wait_for("discovery", lambda: len(query('up{job="laggard-agents"} == 1')) == len(HOSTS))
        status = {it["metric"]["host"]: it["value"][1] for it in self.series("laggard_host_straggler")}
        self.assertEqual(status, {"node-0": "0", "node-1": "0", "node-2": "1", "node-3": "0"})

        self.check_the_manuals_loki_queries((self.dir / "analyzer.log").read_text())

        for url in (ANALYZER, "http://127.0.0.1:9502"):
            run("promtool", "check", "metrics", input=fetch(f"{url}/metrics"))
        for dashboard in DASHBOARDS:
            for target in (target for panel in dashboard["panels"] for target in panel["targets"]):
                self.series(target["expr"])
            for variable in dashboard["templating"]["list"][1:]:
                series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
                self.assertIn(VARIABLES[f"${label}"], [it["metric"][label] for it in self.series(series)])
        for name in set(re.findall(r"laggard_\w+", (RULES / "alerts.yml").read_text())):
            self.series(name)

        # The manual's queries, on the real log.
        examples = re.findall(r"^jq .*", (ROOT / "docs/logs.md").read_text(), re.MULTILINE)
        self.assertEqual(len(examples), 3)
        for example in examples:
            self.assertIn("node-2", run("sh", "-c", example.replace("node-5", "node-2"), cwd=self.dir), example)
