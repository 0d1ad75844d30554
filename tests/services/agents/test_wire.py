"""The published .proto, with the real protoc: what someone who writes an agent would do."""

import re
import subprocess

from harness import BIN, ROOT, ServiceTest, fetch_json


def protoc(action, given):
    command = ["protoc", f"--{action}=laggard.v1.Batch", "telemetry/laggard.proto"]
    return subprocess.check_output(command, input=given, cwd=ROOT)


class Wire(ServiceTest):
    def analyzer(self):
        (self.dir / "laggard.toml").write_text("[detect]\ninterval_s = 1\n")
        self.start("analyzer", BIN / "laggard", "serve", "--config=laggard.toml", cwd=self.dir)
        self.wait_for("the analyzer", lambda: fetch_json("http://127.0.0.1:9470/api/v1/fleet"))

    def test_protoc_knows_every_field_of_each_releases_batches_and_writes_the_same_values(self):
        batches = list(ROOT.glob("tests/fixtures/wire/*/*.batch"))
        self.assertTrue(batches)
        for batch in batches:
            text = protoc("decode", subprocess.check_output(["zstd", "-dc", batch]))
            self.assertNotRegex(text.decode(), r"(?m)^ *\d+[: ]", "protoc shows an unknown field by its number")
            self.assertEqual(protoc("decode", protoc("encode", text)), text)

    def test_the_manuals_agent_has_its_slow_host_named(self):
        self.analyzer()
        (script,) = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/wire-format.md").read_text(), re.DOTALL)
        subprocess.run(["bash", "-euo", "pipefail", "-c", script], cwd=ROOT, check=True)

        def suspects():
            jobs = fetch_json("http://127.0.0.1:9470/api/v1/jobs")["jobs"]
            return [suspect["host"] for job in jobs for suspect in job["suspects"]]

        self.assertEqual(self.wait_for("a suspect", suspects), ["node-2"])
