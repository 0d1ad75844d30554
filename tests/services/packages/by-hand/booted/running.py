"""The services after a reboot, with no scheduler."""

import json
import re
from pathlib import Path

from harness import ServiceTest, fetch
from scheduled import ANALYZER
from system import CONFIG, NAMES, UnitTest, manual, shell, unit

DEFAULTS = Path("/etc/default/laggard-agent")
PTRACE, DAC_READ_SEARCH = 1 << 19, 1 << 2


def has_a_host(options=""):
    return json.loads(shell(f"laggard --json {options} status || echo {{}}")).get("host_count") == 1


class AfterBoot(ServiceTest):
    def test_both_services_came_up_confined_and_the_agent_reports(self):
        self.wait_for("the agent's report", has_a_host)
        for name, capabilities, mode in zip(NAMES, [0, PTRACE | DAC_READ_SEARCH], ["700", "750"], strict=True):
            self.assertEqual((unit(name, "SubState"), unit(name, "NRestarts")), ("running", "0"))
            process = Path("/proc", unit(name, "MainPID"))
            status = dict(re.findall(r"(\w+):\t(.*)", (process / "status").read_text()))
            self.assertEqual((status["NoNewPrivs"], status["Seccomp"]), ("1", "2"))
            self.assertEqual(int(status["CapEff"], 16), capabilities)
            self.assertEqual(shell(f"stat -c '%U %a' /var/lib/{name}"), f"{name} {mode}")
            shell(f"test -w {process}/root/var/lib/{name}; test ! -w {process}/root/etc")

    def test_a_reload_reads_the_tokens_again(self):
        self.wait_for("the analyzer", lambda: fetch(f"{ANALYZER}/healthz"))
        pid, token = unit("laggard", "MainPID"), Path("/var/lib/laggard/operator.token")
        token.unlink()
        shell("systemctl reload laggard")
        self.wait_for("a new token", token.exists, seconds=10)
        self.assertEqual(unit("laggard", "MainPID"), pid)


class Running(UnitTest):
    def test_agents_read_the_job_from_another_users_processes_and_its_straggler_is_named(self):
        hosts = ["gpu01", "gpu02", "gpu03", "gpu04"]
        self.start_analyzer()
        self.start_agents(hosts, slow="gpu03")
        for rank, host in enumerate(hosts):
            env = {"SLURM_JOB_ID": "4711", "RANK": str(rank), "MACHINE": host}
            self.start("ranks", "python3", *self.rank_arguments("world", 4), env=env, user="nobody")
        self.assertEqual(self.wait_for_case("a case", "gpu03", bool)["job"]["id"], "4711")


class Connecting(UnitTest):
    """The manual's steps, with this system as both the analyzer's machine and a GPU host."""

    def setUp(self):
        super().setUp()
        self.addCleanup(shell, "rm -f /etc/laggard/agent.env; systemctl restart laggard-agent")
        self.addCleanup(DEFAULTS.write_text, DEFAULTS.read_text())
        shell("""cd /etc/laggard
            openssl req -x509 -newkey ed25519 -noenc -subj /CN=localhost -keyout key.pem -out cert.pem \\
              -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE
            chgrp laggard key.pem; chmod 640 key.pem; cp cert.pem ca.pem""")
        DEFAULTS.write_text(DEFAULTS.read_text().replace("#LAGGARD_CA_FILE", "LAGGARD_CA_FILE"))
        shell(manual("install.md", "readers.tokens"))
        self.settings = manual("install.md", "tls_cert_file", language="toml")

    def expect_reports(self):
        access = "--ca-file /etc/laggard/ca.pem --token-file /etc/laggard/readers.tokens"
        self.wait_for("the agent's report", lambda: has_a_host(f"--analyzer https://localhost:9470 {access}"))
        self.assertRegex(shell(manual("install.md", "laggard-agent check")), "ok +analyzer https://localhost")

    def test_a_host_joins_with_agent_env(self):
        shell(manual("install.md", "join.key"))
        CONFIG.write_text(self.settings)
        shell(manual("install.md", "serve --check"))
        shell(f"cd {self.dir}\n" + manual("install.md", "join-token").replace("NAME", "localhost"))
        shell(f"cd {self.dir}\n" + manual("install.md", "install -m 600 agent.env"))
        self.expect_reports()
        self.assertEqual(Path("/var/lib/laggard-agent/agent.token").owner(), "laggard-agent")

    def test_a_token_made_by_hand_works_and_agent_env_overrides_the_defaults(self):
        shell(manual("install.md", "agents.tokens"))
        tokens = Path("/etc/laggard/agents.tokens")
        CONFIG.write_text(re.sub("join_key_file.*", f'agent_tokens_file = "{tokens}"', self.settings))
        shell(manual("install.md", "serve --check"))
        token, host = tokens.read_text().split()[:2]
        DEFAULTS.write_text(DEFAULTS.read_text().replace("#LAGGARD_AGENT_TOKEN_FILE", "LAGGARD_AGENT_TOKEN_FILE"))
        Path("/etc/laggard/agent.env").write_text(f"LAGGARD_ANALYZER=https://localhost:9470\nLAGGARD_HOST={host}\n")
        shell(manual("install.md", "echo TOKEN").replace("echo TOKEN", f"echo {token}"))
        self.expect_reports()
