"""Builds the Debian packages, installs them with dpkg, and runs the main job with no checkout in sight."""

import contextlib
import json
import re
import secrets
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path

from harness import ROOT, ServiceTest, fetch, fetch_json
from machine import Machine, settings

ANALYZER = "http://127.0.0.1:9470"
CONFIG = "/etc/laggard/laggard.toml"
NAMES = ["laggard", "laggard-agent"]
# From systemd.exec(5), under NoNewPrivileges.
FORBID_SUDO = {
    *("DynamicUser", "LockPersonality", "MemoryDenyWriteExecute", "NoNewPrivileges", "PrivateDevices"),
    *("ProtectClock", "ProtectHostname", "ProtectKernelLogs", "ProtectKernelModules", "ProtectKernelTunables"),
    *("RestrictAddressFamilies", "RestrictNamespaces", "RestrictRealtime", "RestrictSUIDSGID"),
    *("SystemCallArchitectures", "SystemCallFilter", "SystemCallLog"),
}


def keep_in_step(ranks):
    """Lets the ranks go on each time that all have arrived, until one ends."""
    with contextlib.suppress(BrokenPipeError):
        while all(rank.stdout.read(1) for rank in ranks):
            for rank in ranks:
                rank.stdin.write(b".")


class Packages(ServiceTest):
    @classmethod
    def setUpClass(cls):
        out = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        subprocess.run([ROOT / "deploy/debian/build", out], check=True)
        cls.packages = sorted(out.glob("*.deb"))

    def setUp(self):
        super().setUp()
        self.machine = Machine(self)
        self.machine.run("dpkg", "--install", *self.packages)

    def start_job(self, sockets, slow_rank):
        """Its id is only in the environment of another user's processes, as under Slurm."""
        script = shutil.copy(Path(__file__).with_name("rank.py"), self.dir)
        ranks = []
        for rank, socket in enumerate(sockets):
            user = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]
            program = ["python3", script, socket, "0.45" if rank == slow_rank else "0.3"]
            command = [*self.machine.enter, "SLURM_JOB_ID=4711", f"RANK={rank}", *user, *program]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
            ranks.append(self.enterContext(subprocess.Popen(command, **pipes)))
        barrier = threading.Thread(target=keep_in_step, args=[ranks])
        barrier.start()
        self.addCleanup(barrier.join)
        self.addCleanup(ranks[0].terminate)

    def test_the_installed_services_name_a_straggler_within_their_units_limits(self):
        machine = self.machine
        services = {("laggard", "analyzer"): machine.start("laggard", "analyzer")}
        self.wait_for("the analyzer", lambda: fetch(f"{ANALYZER}/healthz"))
        # The first agent runs as packaged. The others share its machine, and so need their own addresses.
        sockets = ["/run/laggard/timings.sock", *(f"/run/laggard/{number}.sock" for number in range(1, 4))]
        for number, socket in enumerate(sockets):
            host = f"node-{number}"
            own = {"LAGGARD_HOST": host, "LAGGARD_AGENT_LISTEN": "127.0.0.1:0", "LAGGARD_TIMINGS_SOCKET": socket}
            services["laggard-agent", host] = machine.start("laggard-agent", host, **(own if number else {}))
            self.wait_for(f"the socket of {host}", machine.path(socket).exists)
        self.wait_for("the agent", lambda: fetch("http://127.0.0.1:9471/healthz"))
        self.start_job(sockets, slow_rank=2)

        def slowed():
            return [job for job in fetch_json(f"{ANALYZER}/api/v1/jobs")["jobs"] if job["verdict"] == "straggler"]

        (job,) = self.wait_for("a straggler", slowed, seconds=180)
        self.assertEqual((job["id"], [suspect["host"] for suspect in job["suspects"]]), ("4711", ["node-2"]))
        self.assertIn("node-2", machine.run("laggard", "status"))
        self.assertIn("<title>", fetch(ANALYZER))
        self.assertTrue(machine.path("/var/lib/laggard/operator.token").exists())
        for (name, label), process in services.items():
            self.assertEqual(machine.forbidden_calls(name, label), set(), label)
            self.assertIsNone(process.poll(), label)

    def test_the_example_the_plugin_and_the_dashboards_work_where_they_are_installed(self):
        machine = self.machine
        result = json.loads(machine.run("laggard", "analyze", "--json", "/usr/share/doc/laggard/examples/slow-gpu"))
        self.assertEqual([suspect["host"] for suspect in result["jobs"][0]["suspects"]], ["node-5"])
        # As NCCL loads it, given NCCL_PROFILER_PLUGIN=laggard.
        machine.run("python3", "-c", "import ctypes; ctypes.CDLL('libnccl-profiler-laggard.so').ncclProfiler_v4")
        provider = machine.path("/usr/share/laggard/dashboards/provisioning/dashboards/laggard.yml").read_text()
        folder = machine.path(re.search(r"path: (\S+)", provider)[1])
        installed = {file.name for file in folder.glob("*.json") if json.loads(file.read_text())["panels"]}
        self.assertEqual(installed, {file.name for file in ROOT.glob("dashboards/grafana/*.json")})

    def test_systemd_accepts_the_units_and_finds_them_hardened(self):
        for name, most_exposure in [("laggard", 20), ("laggard-agent", 35)]:
            unit = f"/lib/systemd/system/{name}.service"
            complaints = self.machine.run("sh", "-c", f"systemd-analyze verify --man=no {unit} 2>&1")
            self.assertNotIn(name, complaints)
            self.machine.run("systemd-analyze", "security", "--offline=yes", f"--threshold={most_exposure}", unit)

    def test_systemd_accepts_the_drop_ins_and_one_undoes_all_that_forbids_sudo(self):
        machine = self.machine
        machine.run("cp", "-rs", "/usr/share/laggard/systemd", "/etc/systemd/system/laggard.service.d")
        complaints = machine.run("sh", "-c", "systemd-analyze verify --man=no laggard.service 2>&1")
        self.assertNotIn("laggard", complaints)
        drop_in = settings(machine.path("/usr/share/laggard/systemd/sudo.conf").read_text())
        undone = {key for key, values in drop_in.items() if values in ([""], ["no"])}
        self.assertEqual(undone, FORBID_SUDO & machine.unit("laggard").keys())

    def test_every_setting_in_the_example_files_exists(self):
        machine = self.machine
        variables = re.findall(r"^#?(\w+)=", machine.path("/etc/default/laggard-agent").read_text(), re.MULTILINE)
        known = re.findall(r"\[env: (\w+)=", machine.run("laggard-agent", "--help"))
        self.assertLessEqual(set(variables), set(known))

        text = re.sub(r"^#(?=\S)", "", machine.path(CONFIG).read_text(), flags=re.MULTILINE)
        machine.path(CONFIG).write_text(
            text.replace('"application-default"', '{metadata-server = "http://127.0.0.1:9"}')
        )
        for tokens in re.findall(r'"(\S+\.tokens)"', text):
            machine.path(tokens).write_text(secrets.token_hex(16))
        machine.path("/etc/laggard/database.url").write_text("postgres://127.0.0.1:9/laggard")
        machine.path("/etc/laggard/slack.url").write_text("http://127.0.0.1:9/hook")
        machine.path("/etc/laggard/join.key").write_text(secrets.token_hex(32))
        files = ["-keyout", "/etc/laggard/key.pem", "-out", "/etc/laggard/cert.pem"]
        machine.run("openssl", "req", "-x509", "-newkey", "ed25519", "-noenc", "-subj", "/CN=laggard", *files)
        machine.run("laggard", "serve", "--check", "--config", CONFIG)

    def test_an_upgrade_keeps_the_settings_and_a_purge_keeps_the_cases(self):
        machine = self.machine
        links = [machine.path(f"/etc/systemd/system/multi-user.target.wants/{name}.service") for name in NAMES]
        self.assertEqual([link.is_symlink() for link in links], [True, True])
        machine.path(CONFIG).write_text("# mine\n")
        links[0].unlink()
        machine.run("install", "-D", "/dev/null", "/var/lib/laggard/stored")
        machine.run("dpkg", "--install", *self.packages)
        self.assertEqual(machine.path(CONFIG).read_text(), "# mine\n")
        self.assertEqual([link.is_symlink() for link in links], [False, True])

        machine.run("dpkg", "--purge", *NAMES)
        self.assertFalse(machine.path(CONFIG).exists() or machine.path("/usr/bin/laggard").exists())
        self.assertEqual([link.is_symlink() for link in links], [False, False])
        self.assertTrue(machine.path("/var/lib/laggard/stored").exists())
