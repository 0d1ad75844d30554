"""Tokens of the real API server, each bound to a pod and so to its node."""

import tomllib
from containers import Container, request_token
from releases import NODES, ReleaseTest

TOKEN = "/run/secrets/laggard/agent"


class Tokens(ReleaseTest):
    def test_an_agent_speaks_for_its_own_node_alone(self):
        self.create_namespace("bound")
        self.deploy({})
        analyzer, own = self.start_analyzer(), self.agent_pod(NODES[0])
        self.assertEqual([volume for volume in own["spec"]["volumes"] if "secret" in volume], [])

        # Another workload on the same node, and the agent's account name in another namespace.
        strangers = {}
        for namespace, account in [(self.namespace, "trainer"), ("default", "laggard-agent")]:
            api = f"/api/v1/namespaces/{namespace}"
            self.cluster.create(f"{api}/serviceaccounts", {"metadata": {"name": account}})
            spec = own["spec"] | {"serviceAccountName": account, "serviceAccount": account}
            strangers[namespace] = self.cluster.create(f"{api}/pods", {"metadata": {"name": account}, "spec": spec})

        def start_wrongly(name, host=NODES[0], token=None):
            agent = Container(self, own, name)
            agent.env |= {"NODE_NAME": host, "LAGGARD_NO_METRICS": "true"}
            if token:
                agent.write("/run/secrets/laggard", {"agent": token})
            return agent.start()

        tokens = {
            "another-account": request_token(self.cluster, strangers[self.namespace], ["laggard"]),
            "another-namespace": request_token(self.cluster, strangers["default"], ["laggard"]),
            "another-audience": request_token(self.cluster, own, ["vault"]),
            "the-api-servers-audience": request_token(self.cluster, own, []),
            "no-pod": request_token(self.cluster, own, ["laggard"], is_bound=False),
            "shared": self.secret("laggard-tokens")["agent"],
        }
        refused = {start_wrongly(name, token=token): "401 Unauthorized" for name, token in tokens.items()}
        refused[start_wrongly("another-node", host=NODES[1])] = "403 Forbidden"
        for agent, answer in refused.items():
            self.wait_for(f"{agent.name} to get {answer}", lambda agent=agent, answer=answer: answer in agent.log())
            agent.process.kill()

        # The analyzer shows a host only after an evaluation, which would also show any that it had let in.
        first = self.start_agent(NODES[1])
        analyzer.wait_for_hosts(NODES[1])
        self.assertEqual(analyzer.ask("/api/v1/fleet", first.read(TOKEN))[0], 401)
        self.start_agent(NODES[0])
        analyzer.wait_for_hosts(*NODES)

    def probe_pod(self, namespace):
        """On the first node, from the template as the analyzer would make it."""
        api = f"/api/v1/namespaces/{namespace}"
        pod = self.cluster.get(f"{api}/podtemplates/laggard-probe")["template"]
        pod["metadata"]["name"], pod["spec"]["nodeName"] = "probe", NODES[0]
        return Container(self, self.cluster.create(f"{api}/pods", pod))

    def send_result(self, analyzer, probe, host, cluster):
        result = {"run": "first", "cluster": cluster, "host": host, "result": "pass"}
        return analyzer.ask("/api/v1/probes", probe.read(TOKEN), result)[0]

    def test_a_probe_sends_the_result_of_its_own_node_alone(self):
        self.create_namespace("probed")
        probes = {"enabled": True, "image": "training", "namespace": "probed-probe", "extraArgs": ["--long"]}
        self.deploy({"cluster": "east", "tls": {"enabled": True}, "probes": probes})
        analyzer, probe = self.start_analyzer(), self.probe_pod("probed-probe")
        self.assertEqual(self.cluster.get("/api/v1/namespaces/probed-probe/secrets")["items"], [])
        claims = [(NODES[0], "east"), (NODES[1], "east"), (NODES[0], "default")]
        self.assertEqual([self.send_result(analyzer, probe, *claim) for claim in claims], [204, 403, 403])

        command = tomllib.loads(analyzer.read("/etc/laggard/laggard.toml"))["cases"]["probe_command"]
        probe.run(*command, "--help")
        flags = dict(word.split("=") for word in command if "=" in word)
        self.assertEqual((flags["--cluster"], flags["--token-file"], command[-1]), ("east", TOKEN, "--long"))
        self.assertEqual(flags["--analyzer"], "https://laggard.probed.svc:9470")
        self.assertEqual(probe.read(flags["--ca-file"]), self.secret("laggard-tls")["ca.crt"])

    def test_the_shared_token_reaches_agents_and_probes(self):
        self.create_namespace("shared")
        probes = {"enabled": True, "image": "training", "namespace": "shared-probe"}
        self.deploy({"tokens": {"agents": "shared"}, "probes": probes})
        analyzer, probe = self.start_analyzer(), self.probe_pod("shared-probe")
        self.start_agent(NODES[0])
        analyzer.wait_for_hosts(NODES[0])
        self.assertEqual(self.send_result(analyzer, probe, NODES[0], "default"), 204)
        copy = self.cluster.get("/api/v1/namespaces/shared-probe/secrets/laggard-tokens")
        self.assertEqual(copy["data"].keys(), {"agent"})
