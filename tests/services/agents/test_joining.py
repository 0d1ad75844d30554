"""Real agents join real analyzers with the file that `laggard join-token` prints."""

import secrets
import subprocess
import urllib.error

from harness import BIN, ServiceTest, fetch_json

REPLICAS = ["http://127.0.0.1:9481", "http://127.0.0.1:9482"]
HOSTS = ["gpu-1", "gpu-2", "gpu-3"]


class Joining(ServiceTest):
    def agent(self, name, settings):
        own = {"LAGGARD_AGENT_TOKEN_FILE": str(self.dir / f"{name}.token"), "LAGGARD_HOST": name}
        flags = ["--no-metrics", "--report-interval=0.5", f"--timings-socket={self.dir}/{name}.sock"]
        return self.start(name, BIN / "laggard-agent", *flags, env=settings | own)

    def wait_for_hosts(self, count):
        for url in REPLICAS:
            self.wait_for(url, lambda url=url: fetch_json(f"{url}/api/v1/fleet")["host_count"] == count)

    def test_one_file_joins_all_hosts_to_all_replicas_and_each_speaks_for_itself(self):
        (self.dir / "join.key").write_text(secrets.token_hex(32))
        (self.dir / "laggard.toml").write_text("[access]\njoin_key_file = 'join.key'\n[detect]\ninterval_s = 1\n")
        command = [BIN / "laggard", "join-token", *REPLICAS, "--config=laggard.toml", "--cluster=east"]
        lines = subprocess.check_output(command, cwd=self.dir, text=True).splitlines()
        settings = dict(line.split("=", 1) for line in lines if not line.startswith("#"))
        # The agents come first, so they have to try again.
        agents = [self.agent(name, settings) for name in HOSTS]
        for number, url in enumerate(REPLICAS):
            flags = ["--config=laggard.toml", f"--listen={url.removeprefix('http://')}", f"--data-dir=data{number}"]
            self.start(f"analyzer{number}", BIN / "laggard", "serve", *flags, cwd=self.dir)
        self.wait_for_hosts(len(HOSTS))

        file = self.dir / "gpu-1.token"
        self.assertEqual(file.stat().st_mode & 0o777, 0o640)
        result = {"run": "1", "cluster": "east", "host": "gpu-2", "result": "slow"}
        with self.assertRaises(urllib.error.HTTPError) as refusal:
            fetch_json(f"{REPLICAS[0]}/api/v1/probes", result, {"Authorization": f"Bearer {file.read_text().strip()}"})
        self.assertEqual(refusal.exception.code, 403)

        borrowed = ["--host=gpu-2", "--cluster=east", f"--token-file={file}", f"--analyzer={REPLICAS[0]}"]
        borrowed.append(f"--timings-socket={self.dir}/check.sock")
        check = subprocess.run([BIN / "laggard-agent", "check", *borrowed], capture_output=True, text=True, check=False)
        self.assertIn('the token is for "gpu-1"', check.stdout)

        # A host that was cloned from another's disk gets a token of its own.
        self.stop(agents[0])
        file.rename(self.dir / "clone.token")
        self.agent("clone", settings)
        self.wait_for_hosts(len(HOSTS) + 1)
