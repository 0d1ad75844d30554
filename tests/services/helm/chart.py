"""The real Helm, and the chart."""

import json
import subprocess

from harness import ROOT, SERVICES, ServiceTest

HELM = SERVICES / "helm/bin/helm"
CHART = ROOT / "deploy/helm/laggard"
IMAGE = {"repository": "registry.example/laggard"}


class ChartTest(ServiceTest):
    def helm_env(self):
        """Helm finds no settings and no cluster but this test's."""
        return {"HOME": str(self.dir), "PATH": f"{HELM.parent}:/usr/bin:/bin"}

    def try_helm(self, *arguments, values=None):
        """The values are read as a file, which makes floats of their numbers."""
        file = [] if values is None else ["--values=-"]
        text = json.dumps({"image": IMAGE} | (values or {}))
        command = [HELM, *arguments, *file]
        return subprocess.run(
            command, input=text, env=self.helm_env(), capture_output=True, text=True, timeout=300, check=False
        )

    def helm(self, *arguments, values=None):
        done = self.try_helm(*arguments, values=values)
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        return done.stdout
