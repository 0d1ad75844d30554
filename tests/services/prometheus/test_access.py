"""Real agents and a real analyzer, over TLS and with a token that is bound to one host."""

import json
import subprocess

from harness import BIN
from prometheus.fleet import DETECT, FleetTest

SECURE = "https://127.0.0.1:9470"
TOKEN = "agent-of-node-0-0123456789"
CERTIFY = (
    "openssl req -x509 -newkey ed25519 -nodes -keyout key.pem -out cert.pem -subj /CN=laggard"
    " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
)
CONFIG = """
[server]
tls_cert_file = "cert.pem"
tls_key_file = "key.pem"
[access]
agent_tokens_file = "agents"
"""


class Access(FleetTest):
    def test_an_agent_is_heard_over_tls_and_another_with_its_token_is_not(self):
        def hosts():
            command = [BIN / "laggard", "status", "--json", "--analyzer", SECURE, "--ca-file=cert.pem"]
            return json.loads(subprocess.check_output(command, cwd=self.dir, stderr=subprocess.DEVNULL))["host_count"]

        subprocess.run(CERTIFY.split(), cwd=self.dir, check=True, capture_output=True)
        for name, text in {"laggard.toml": DETECT + CONFIG, "agents": f"{TOKEN} node-0", "token": TOKEN}.items():
            (self.dir / name).write_text(text + "\n")
        self.start("analyzer", BIN / "laggard", "serve", "--config=laggard.toml", cwd=self.dir)
        flags = [f"--ca-file={self.dir}/cert.pem", f"--token-file={self.dir}/token"]
        self.start_agents(["node-0", "node-1"], SECURE, flags)

        self.wait_for("two refusals", lambda: (self.dir / "analyzer.log").read_text().count("the token is for") >= 2)
        self.assertEqual(self.wait_for("a host", hosts), 1)
        for log in self.dir.glob("*.log"):
            self.assertNotIn(TOKEN, log.read_text())
