"""The plain manifests beside the chart, and upgrades from the last release before it, whose files are in `released`."""

import json
import shutil
from pathlib import Path

from chart import CHART
from harness import ROOT
from releases import NODES, ReleaseTest

MANIFESTS, RELEASED = ROOT / "deploy/kubernetes", Path(__file__).with_name("released")


class Plain(ReleaseTest):
    def agent_spec(self, *source):
        made = self.cluster.kubectl(
            "create", *source, "--dry-run=client", "--validate=strict", "-o=jsonpath={@}{'\\n'}"
        )
        (agent,) = (it for it in map(json.loads, made.splitlines()) if it["kind"] == "DaemonSet")
        spec = agent["spec"]["template"]["spec"]
        (container,) = spec["containers"]
        for unordered in [spec["volumes"], container["env"], container["volumeMounts"]]:
            unordered.sort(key=lambda it: it["name"])
        return spec

    def test_each_patch_does_what_its_value_does(self):
        for patch, values in {
            "agent-gke.yaml": {"agent": {"gke": True}},
            "agent-runtime-class.yaml": {"agent": {"runtimeClassName": "nvidia"}},
            "agent-shared-token.yaml": {"tokens": {"agents": "shared"}},
        }.items():
            with self.subTest(patch):
                copy = shutil.copytree(MANIFESTS, self.dir / patch)
                with (copy / "kustomization.yaml").open("a") as choices:
                    choices.write(f"patches: [{{path: {patch}}}]\n")
                render = ["template", "laggard", CHART, "--namespace=laggard", "--show-only=templates/agent.yaml"]
                made = self.helm(*render, values=values | {"image": {"repository": "laggard"}})
                (self.dir / "chart.yaml").write_text(made)
                self.assertEqual(self.agent_spec("-k", copy), self.agent_spec("-f", self.dir / "chart.yaml"))

    def test_the_last_release_is_upgraded_in_place_and_then_taken_over_by_helm(self):
        self.use_namespace("laggard")
        self.cluster.kubectl("apply", "-k", RELEASED)
        tokens = {role: role * 4 for role in ["agent", "reader"]}
        self.create_secret("laggard-tokens", tokens)
        analyzer, old = self.start_analyzer(), self.start_agent(NODES[0])
        replaced = self.agent_pod(NODES[1])
        claim = self.cluster.get(f"{self.api}/persistentvolumeclaims/data-laggard-0")["metadata"]["uid"]

        # An agent with the shared token goes on beside one with a bound token.
        self.cluster.kubectl("apply", "-k", MANIFESTS, "--validate=strict", "--warnings-as-errors")
        analyzer = self.start_analyzer(old=analyzer)
        new = self.start_agent(NODES[1], old=replaced)
        self.assertEqual([it.read("/run/secrets/laggard/agent") == tokens["agent"] for it in [old, new]], [True, False])
        analyzer.wait_for_hosts(*NODES)

        self.deploy({}, "--take-ownership", "--force-conflicts")
        self.assertLess(tokens.items(), self.secret("laggard-tokens").items())
        analyzer = self.start_analyzer(old=analyzer)
        self.stop(new.process)
        self.start_agent(NODES[1], old=new.pod)
        # The chart does not accept the shared token, which the first node's agent still sends.
        analyzer.wait_for_hosts(NODES[1])
        self.assertEqual(
            self.cluster.get(f"{self.api}/persistentvolumeclaims/data-laggard-0")["metadata"]["uid"], claim
        )
