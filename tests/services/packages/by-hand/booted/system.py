"""What the tests share. They run as root, inside the system that `boot` starts."""

import re
import shutil
import subprocess
from pathlib import Path

from harness import ROOT, fetch
from scheduled import ANALYZER, QUICK, SLOW, SchedulerTest

NAMES = ["laggard", "laggard-agent"]
CONFIG = Path("/etc/laggard/laggard.toml")
DROP_INS = Path("/etc/systemd/system/laggard.service.d")
RPMS = any(Path("/packages").glob("*.rpm"))


def shell(script):
    done = subprocess.run(["bash", "-ec", script], capture_output=True, text=True, check=False)
    if done.returncode:
        raise AssertionError(f"{script}\n{done.stdout}{done.stderr}")
    return done.stdout.strip()


def unit(name, setting):
    return shell(f"systemctl show --value --property={setting} {name}")


def manual(page, words, language="sh"):
    """The one block of code on a page that has these words."""
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    (block,) = [block for block in blocks if words in block]
    return block


class UnitTest(SchedulerTest):
    """The analyzer is the packaged service, and each host's agent is a copy of the packaged unit."""

    def setUp(self):
        super().setUp()
        self.start("journal", "journalctl", "--follow", "--lines=0", "--unit=laggard*")
        self.addCleanup(shell, "systemctl daemon-reload; systemctl reset-failed; systemctl restart laggard")
        self.addCleanup(CONFIG.write_text, CONFIG.read_text())
        self.addCleanup(shutil.rmtree, DROP_INS, ignore_errors=True)

    def start_analyzer(self, tables=""):
        shell("systemctl stop laggard; rm -rf /var/lib/laggard")
        CONFIG.write_text('[server]\ndata_dir = "/var/lib/laggard"\n' + QUICK.replace('"auto"', '"dry-run"') + tables)
        shell("systemctl reset-failed; systemctl start laggard")
        self.wait_for("the analyzer", lambda: fetch(f"{ANALYZER}/healthz"))
        self.token = Path("/var/lib/laggard/operator.token").read_text().split()[0]

    def start_agents(self, hosts, slow):
        self.fabric.slowness[slow] = SLOW
        packaged = Path(unit("laggard-agent", "FragmentPath")).read_text()
        for host in hosts:
            socket = Path(f"/run/laggard/{host}.sock")
            own = f"LAGGARD_HOST={host} LAGGARD_AGENT_LISTEN=127.0.0.1:0 LAGGARD_TIMINGS_SOCKET={socket}"
            Path(f"/run/systemd/system/laggard-{host}.service").write_text(
                f"{packaged}[Service]\nEnvironment={own} LAGGARD_REPORT_INTERVAL=1\n"
            )
            shell(f"systemctl daemon-reload; systemctl start laggard-{host}.service")
            self.addCleanup(shell, f"systemctl stop laggard-{host}.service; rm -f {socket}")
            self.wait_for(f"the socket of {host}", socket.exists)

    def rank_arguments(self, group, size):
        return ["-S", f"{self.dir}/rank.py", "/run/laggard", str(self.fabric.port), group, str(size)]

    def expect_move(self, suspect, spare):
        """The migration test that was ordered must leave the suspect cordoned."""
        case = self.wait_for_outcome(suspect, "confirmed")
        self.assertEqual((case["test"]["replacements"], case["cordoned"]), ([spare], True))
        return case
