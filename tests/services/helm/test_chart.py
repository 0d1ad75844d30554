"""What Helm makes of the chart with no cluster."""

import json
import re
import subprocess

import tomllib
from chart import CHART, IMAGE, ChartTest
from harness import BIN, ROOT

MANIFESTS = ROOT / "deploy/kubernetes"
PROBES = {"enabled": True, "image": "training"}


class Chart(ChartTest):
    def config(self, values):
        text = self.helm("template", "laggard", CHART, "--show-only=templates/config.yaml", values=values)
        return text.split("laggard.toml: |\n")[1]

    def test_the_plain_manifests_are_what_the_chart_makes(self):
        made = self.dir / "made"
        subprocess.run([ROOT / "deploy/helm/make-manifests", made], env=self.helm_env(), check=True)
        for file in made.iterdir():
            self.assertEqual((MANIFESTS / file.name).read_text(), file.read_text(), "run deploy/helm/make-manifests")
        by_hand = {file.name for file in MANIFESTS.iterdir()} - {file.name for file in made.iterdir()}
        self.assertEqual(by_hand, {"kustomization.yaml", "namespace.yaml", "training-job.yaml"})

    def test_the_chart_passes_lint_and_names_this_release(self):
        self.helm("lint", "--strict", "--kube-version=1.34.0", CHART, values={"probes": PROBES})
        version = subprocess.check_output([BIN / "laggard", "--version"], text=True).split()[1]
        self.assertIn(f"\nversion: {version}\nappVersion: {version}\n", (CHART / "Chart.yaml").read_text())

    def test_a_mistake_is_named(self):
        for values, named in [
            ({"agents": {}}, "'agents'"),
            ({"agent": {"toleration": []}}, "'toleration'"),
            ({"agent": {"gke": "yes"}}, "/agent/gke"),
            ({"agent": {"resources": {"limits": {"memory": "512MB"}}}}, "/agent/resources/limits/memory"),
            ({"image": {"repository": ""}}, "image.repository is not set"),
            ({"image": {"repository": "laggard:0.1.0"}}, "/image/repository"),
            ({"image": IMAGE | {"tag": 0.1}}, "/image/tag"),
            ({"tokens": {"agents": "none"}}, "/tokens/agents"),
            ({"analyzer": {"config": {"detekt": {}}}}, "'detekt'"),
            ({"analyzer": {"config": {"cases": {"mode": "automatic"}}}}, "/analyzer/config/cases/mode"),
            ({"analyzer": {"config": {"server": {"listen": "[::]:80"}}}}, "analyzer.config.server.listen"),
            ({"analyzer": {"replicas": 2}}, "analyzer.database.existingSecret"),
            ({"analyzer": {"enabled": False}}, "agent.analyzers"),
            ({"agent": {"enabled": False}}, "analyzer.config.prometheus.url"),
            ({"tls": {"enabled": True, "existingSecret": "own"}}, "tls.ca"),
            ({"probes": {"enabled": True}}, "probes.image"),
            ({"probes": PROBES | {"namespace": "default"}}, "probes.namespace"),
            ({"alerts": {"enabled": True, "disabled": ["LaggardStragler"]}}, "LaggardStragler"),
        ]:
            with self.subTest(named):
                done = self.try_helm("template", "laggard", CHART, values=values)
                self.assertNotEqual(done.returncode, 0)
                self.assertIn(named, done.stderr)

    def test_an_old_cluster_needs_the_shared_token(self):
        command = ["template", "laggard", CHART, "--kube-version=v1.29.8-eks-a737599"]
        self.assertIn("set tokens.agents=shared", self.try_helm(*command, values={}).stderr)
        made = self.helm(*command, values={"tokens": {"agents": "shared"}})
        self.assertNotRegex(made, "serviceAccountToken|tokenreviews|access.kubernetes")

    def test_settings_keep_their_types(self):
        tables = {
            "cases": {"max_cordoned_hosts": 4, "probe_command": ["a b", 'c"\\', "<é>"]},
            "detect": {"significance": 1e-7, "max_ranks": 10_000_000, "min_excess": 0.04},
            "schedulers": {"kubernetes": {"require_spare": False, "gke": {}}},
        }
        config = tomllib.loads(self.config({"analyzer": {"config": tables}}))
        self.assertEqual(*(json.dumps({name: it[name] for name in tables}, sort_keys=True) for it in [config, tables]))

    def test_the_schema_allows_the_tables_that_the_analyzer_has(self):
        (self.dir / "laggard.toml").write_text("[unknown]\n")
        check = [BIN / "laggard", "serve", "--check", "--config", self.dir / "laggard.toml"]
        refusal = subprocess.run(check, capture_output=True, text=True, check=False).stderr
        schema = json.loads((CHART / "values.schema.json").read_text())
        allowed = schema["properties"]["analyzer"]["properties"]["config"]["properties"]
        self.assertEqual(set(allowed), set(re.findall(r"`(\w+)`", refusal.split("expected one of")[1])))

    def test_each_example_in_the_manual_renders(self):
        examples = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/helm.md").read_text(), re.DOTALL)
        self.assertTrue(examples)
        for example in examples:
            with self.subTest(example):
                (self.dir / "example.yaml").write_text(example)
                self.helm("template", "laggard", CHART, "--values", self.dir / "example.yaml", values={})
