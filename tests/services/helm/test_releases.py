"""Installs and upgrades, with the programs running as the chart sets them up."""

import json
import re
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from chart import CHART
from containers import Container
from harness import ROOT
from postgres.test_postgres import Database
from prometheus.exporters import host_name, lines
from releases import NODES, ReleaseTest, merged


class Exporter(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write("".join(f"{line}\n" for line in lines(0, 0, False, {})).encode())

    def log_message(self, *_):
        pass


class Releases(ReleaseTest):
    def test_an_upgrade_keeps_the_secrets_and_restarts_only_what_it_changes(self):
        self.create_namespace("upgraded")
        values = {"cluster": "east", "tls": {"enabled": True}}
        notes = self.deploy(values)
        secrets = [self.secret(name) for name in ["laggard-tokens", "laggard-tls"]]
        self.assertEqual(len(set(secrets[0].values())), 3)
        analyzer = self.start_analyzer()
        self.start_agent(NODES[0])
        analyzer.wait_for_hosts(NODES[0], cluster="east")
        self.assertTrue(analyzer.url.startswith("https:"))
        command = re.search(r"kubectl -n upgraded exec laggard-0 -- (.*)", notes)[1].split()
        self.assertIn("1 host", analyzer.run(*command))

        def generations():
            workloads = [self.workload("statefulsets", "laggard"), self.workload("daemonsets", "laggard-agent")]
            return [it["metadata"]["generation"] for it in workloads]

        self.deploy({}, "--reuse-values")
        self.assertEqual(generations(), [1, 1])
        self.deploy(values | {"analyzer": {"config": {"cases": {"mode": "approve", "max_cordoned_hosts": 7}}}})
        self.assertEqual(generations(), [2, 1])
        self.assertEqual([self.secret(name) for name in ["laggard-tokens", "laggard-tls"]], secrets)
        analyzer = self.start_analyzer(old=analyzer)
        self.assertEqual(json.loads(analyzer.get("/api/v1/automation"))["mode"], "approve")
        analyzer.wait_for_hosts(NODES[0], cluster="east")

        # A new name needs a new certificate, which the agents must come to trust.
        self.deploy(merged(values, {"tls": {"extraNames": ["laggard.example"]}}))
        self.assertEqual(generations(), [3, 2])
        self.helm("uninstall", "laggard", "--namespace", self.namespace)
        self.assertEqual(self.secret("laggard-tokens"), secrets[0])
        self.assertNotIn("laggard-upgraded", self.cluster.kubectl("get", "clusterroles,clusterrolebindings", "-o=name"))

    def test_replicas_share_postgresql_and_each_hears_every_agent(self):
        self.create_namespace("replicas")
        database = Database(self, 15432).start("fsync=off")
        self.create_secret("database", {"uri": f"{database.server}/postgres"})
        self.create_secret("own", {role: role * 4 for role in ["reader", "operator"]})
        key, certificate = self.dir / "key.pem", self.dir / "cert.pem"
        sign = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
        names = ["-subj", "/CN=own", "-addext", "subjectAltName=DNS:*.replicas.svc"]
        leaf = ["-addext", "basicConstraints=CA:FALSE", "-keyout", key, "-out", certificate]
        subprocess.run([*sign, *names, *leaf], check=True, capture_output=True)
        self.create_secret("own-tls", {"tls.crt": certificate.read_text(), "tls.key": key.read_text()})
        values = {
            "tokens": {"existingSecret": "own"},
            "tls": {"enabled": True, "existingSecret": "own-tls", "ca": certificate.read_text()},
            "analyzer": {"replicas": 2, "database": {"existingSecret": "database"}, "persistence": {"enabled": False}},
        }
        self.deploy(values, release="ha")
        first, second = (self.start_analyzer(number, app="ha-laggard") for number in range(2))
        for node in NODES:
            self.start_agent(node, app="ha-laggard-agent")
        for analyzer in [first, second]:
            analyzer.wait_for_hosts(*NODES)
        status, text = first.ask("/api/v1/holds", "operator" * 4, {"host": NODES[1]})
        self.assertLess(status, 300, text)
        self.wait_for("the other replica to have the hold", lambda: NODES[1] in second.get("/api/v1/automation"))

    def test_the_analyzer_alone_reads_prometheus_with_no_rights(self):
        self.create_namespace("alone")
        exporter = ThreadingHTTPServer(("127.0.0.1", 9400), Exporter)
        threading.Thread(target=exporter.serve_forever).start()
        self.addCleanup(exporter.server_close)
        self.addCleanup(exporter.shutdown)
        job = {"job_name": "dcgm", "scrape_interval": "1s", "static_configs": [{"targets": ["127.0.0.1:9400"]}]}
        (self.dir / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
        self.start(
            "prometheus",
            "prometheus",
            "--config.file=prometheus.yml",
            "--web.listen-address=127.0.0.1:9090",
            "--storage.tsdb.path=tsdb",
            cwd=self.dir,
        )
        source = {"url": "http://127.0.0.1:9090", "poll_s": 1, "delay_s": 1}
        off = {"enabled": False}
        self.deploy({"cluster": "west", "agent": off, "scheduler": off, "analyzer": {"config": {"prometheus": source}}})
        made = self.helm("get", "manifest", "laggard", "--namespace", self.namespace)
        kinds = set(re.findall(r"^kind: (\w+)", made, re.MULTILINE))
        self.assertEqual(kinds, {"ConfigMap", "Secret", "Service", "ServiceAccount", "StatefulSet"})
        analyzer = self.start_analyzer()
        analyzer.wait_for_hosts(host_name(0), cluster="west")
        self.assertEqual(analyzer.ask("/api/v1/fleet", None)[0], 401)

    def test_agents_alone_push_to_another_releases_analyzer_with_its_shared_token(self):
        self.create_namespace("apart")
        self.deploy({"agent": {"enabled": False}, "tokens": {"acceptShared": True}})
        agents = {"analyzer": {"enabled": False}, "agent": {"analyzers": ["http://laggard.apart.svc:9470"]}}
        self.deploy(agents | {"tokens": {"agents": "shared", "existingSecret": "laggard-tokens"}}, release="far")
        analyzer = self.start_analyzer()
        Container(self, self.agent_pod(NODES[0], app="far-laggard-agent")).start()
        analyzer.wait_for_hosts(NODES[0])

    def test_a_packaged_chart_has_the_projects_dashboards_and_alerts(self):
        self.create_namespace("monitored")
        self.helm("package", CHART, "--destination", self.dir)
        (package,) = self.dir.glob("*.tgz")
        on, runbook = {"enabled": True, "labels": {"release": "stack"}}, "https://wiki.example/runbook"
        alerts = on | {"runbookUrl": runbook, "disabled": ["LaggardJobHung"]}
        dashboards = {"enabled": True, "namespace": "default"}
        self.deploy({"podMonitors": on, "alerts": alerts, "dashboards": dashboards}, chart=package)

        maps = self.cluster.get("/api/v1/namespaces/default/configmaps?labelSelector=grafana_dashboard%3D1")["items"]
        files = {file.name: file.read_text() for file in (ROOT / "dashboards/grafana").iterdir()}
        self.assertEqual({name: text for it in maps for name, text in it["data"].items()}, files)

        def selected(kind):
            return self.cluster.get(f"/apis/monitoring.coreos.com/v1/{kind}?labelSelector=release%3Dstack")["items"]

        (rule,) = selected("prometheusrules")
        (self.dir / "rules.yml").write_text(json.dumps(rule["spec"]))
        subprocess.run(["promtool", "check", "rules", self.dir / "rules.yml"], check=True, stdout=subprocess.DEVNULL)
        source = (ROOT / "dashboards/prometheus/alerts.yml").read_text().replace("docs/runbook.md", runbook)
        links = dict(re.findall(r"- alert: (\w+).*?runbook_url: (\S+)", source, re.DOTALL))
        del links["LaggardJobHung"]
        rules = [it for group in rule["spec"]["groups"] for it in group["rules"]]
        self.assertEqual({it["alert"]: it["annotations"]["runbook_url"] for it in rules}, links)

        monitors = {it["metadata"]["name"]: it["spec"] for it in selected("podmonitors")}
        for kind, name in [("statefulsets", "laggard"), ("daemonsets", "laggard-agent")]:
            pod, (endpoint,) = self.workload(kind, name)["spec"]["template"], monitors[name]["podMetricsEndpoints"]
            self.assertLess(monitors[name]["selector"]["matchLabels"].items(), pod["metadata"]["labels"].items())
            self.assertEqual(endpoint["port"], pod["spec"]["containers"][0]["ports"][0]["name"])
        credentials = monitors["laggard"]["podMetricsEndpoints"][0]["authorization"]["credentials"]
        self.assertIn(credentials["key"], self.secret(credentials["name"]))

    def test_each_pod_gets_what_the_values_give_it(self):
        self.create_namespace("placed")
        labels, secrets = {"team": "ml"}, [{"name": "registry"}]
        common = {
            "tolerations": [{"key": "pool", "operator": "Exists"}],
            "resources": {"limits": {"cpu": "3"}},
            "podLabels": {"tier": "1"},
            "podAnnotations": {"note": "a: b"},
            "extraEnv": [{"name": "MORE", "value": "1"}],
            "extraVolumes": [{"name": "more", "emptyDir": {}}],
            "extraVolumeMounts": [{"name": "more", "mountPath": "/more"}],
        }
        placed = {"nodeSelector": labels, "priorityClassName": "system-node-critical"}
        image = {"repository": "localhost:5000/laggard", "digest": "sha256:" + "0" * 64, "pullSecrets": secrets}
        probes = {"enabled": True, "namespace": "placed-probe", "image": "training", "imagePullSecrets": secrets}
        storage = {"size": "1Ti", "storageClass": "fast"}
        self.deploy(
            {
                "image": image | {"pullPolicy": "Always"},
                "commonLabels": labels,
                "scheduler": {"moveJobs": False},
                "analyzer": common | placed | {"persistence": storage, "service": {"type": "NodePort"}},
                "agent": common | placed,
                "probes": common | probes | {"hostNetwork": True},
            }
        )
        analyzer, agent = self.workload("statefulsets", "laggard"), self.workload("daemonsets", "laggard-agent")
        probe = self.cluster.get("/api/v1/namespaces/placed-probe/podtemplates/laggard-probe")
        for pod in [analyzer["spec"]["template"], agent["spec"]["template"], probe["template"]]:
            metadata, spec, (container,) = pod["metadata"], pod["spec"], pod["spec"]["containers"]
            self.assertLess((labels | common["podLabels"]).items(), metadata["labels"].items())
            self.assertEqual(metadata["annotations"]["note"], "a: b")
            self.assertEqual((spec["tolerations"], spec["imagePullSecrets"]), (common["tolerations"], secrets))
            self.assertEqual(container["resources"]["limits"]["cpu"], "3")
            lasts = [container["env"][-1:], spec["volumes"][-1:], container["volumeMounts"][-1:]]
            self.assertEqual(lasts, [common[f"extra{name}"] for name in ["Env", "Volumes", "VolumeMounts"]])
            if pod is not probe["template"]:
                self.assertEqual({key: spec[key] for key in placed}, placed)
                self.assertEqual(container["image"], "{repository}@{digest}".format(**image))
                self.assertEqual(container["imagePullPolicy"], "Always")
        self.assertEqual(probe["template"]["spec"]["dnsPolicy"], "ClusterFirstWithHostNet")
        claim = analyzer["spec"]["volumeClaimTemplates"][0]["spec"]
        self.assertEqual((claim["storageClassName"], claim["resources"]["requests"]["storage"]), ("fast", "1Ti"))
        self.assertEqual(self.cluster.get(f"{self.api}/services/laggard")["spec"]["type"], "NodePort")
        rules = self.cluster.get("/apis/rbac.authorization.k8s.io/v1/clusterroles/laggard-placed")["rules"]
        self.assertEqual([it["resources"] for it in rules if "patch" in it["verbs"]], [["nodes", "nodes/status"]])
