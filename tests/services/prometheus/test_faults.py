"""What the analyzer does when it is killed or cut off, and when its disk is full."""

import os
import signal
import time
from pathlib import Path

from harness import fetch, fetch_json
from prometheus.fleet import ANALYZER, FleetTest

HOSTS = ["node-0", "node-1", "node-2", "node-3"]
CUT_OFF_S = float(os.environ.get("LAGGARD_CUT_OFF_S", "15"))


class Faults(FleetTest):
    def test_suspects_return_from_resent_data_alone_after_a_kill(self):
        analyzer = self.start_analyzer()
        self.start_agents(HOSTS)
        stop_job = self.start_job(len(HOSTS), slow_rank=1)
        self.assertEqual(self.wait_for("a suspect", self.suspects), ["node-1"])

        # The agents deliver the job's last calls, so that only a resend can tell of them again.
        stop_job()
        time.sleep(3)
        analyzer.kill()
        analyzer.wait()
        self.start_analyzer()
        returned = time.monotonic()
        self.assertEqual(self.wait_for("the suspect again", self.suspects, 30), ["node-1"])
        print(f"back after {time.monotonic() - returned:.1f} s", end=" ... ", flush=True)

    def test_a_fault_that_came_while_the_analyzer_was_cut_off_is_named_on_its_return(self):
        def start_relay():
            ends = "TCP-LISTEN:9469,bind=127.0.0.1,fork,reuseaddr", "TCP:127.0.0.1:9470"
            return self.start("relay", "socat", *ends, start_new_session=True)

        self.start_analyzer()
        relay = start_relay()
        self.start_agents(HOSTS, "http://127.0.0.1:9469")
        self.wait_for("the hosts", lambda: fetch_json(f"{ANALYZER}/api/v1/fleet")["host_count"] == len(HOSTS))
        os.killpg(relay.pid, signal.SIGKILL)
        relay.wait()

        stop_job = self.start_job(len(HOSTS), slow_rank=2)
        time.sleep(CUT_OFF_S)
        stop_job()
        self.assertEqual(self.suspects(), [])
        start_relay()
        returned = time.monotonic()
        self.assertEqual(self.wait_for("a suspect", self.suspects, 30), ["node-2"])
        print(f"named after {time.monotonic() - returned:.1f} s", end=" ... ", flush=True)

    def test_detection_goes_on_with_a_full_disk_and_cases_follow_once_there_is_room(self):
        (self.dir / "data").mkdir()
        fill = 'mount -t tmpfs -o size=8m none "$0"; fallocate -l 8M "$0/filler"; exec "$@"'
        analyzer = self.start_analyzer(wrapper=["unshare", "--mount", "sh", "-ec", fill, self.dir / "data"])
        self.start_agents(HOSTS)
        self.start_job(len(HOSTS), slow_rank=3)

        self.assertEqual(self.wait_for("a suspect", self.suspects), ["node-3"])
        self.assertIn("No space left on device", (self.dir / "analyzer.log").read_text())
        self.assertIn("\nlaggard_store_up 0\n", fetch(f"{ANALYZER}/metrics"))
        self.assertRegex(fetch_json(f"{ANALYZER}/api/v1/fleet")["automation"]["store_error"], "disk")

        data = Path(f"/proc/{analyzer.pid}/root{self.dir}/data")
        (data / "filler").unlink()
        cases = self.wait_for("a case", lambda: fetch_json(f"{ANALYZER}/api/v1/cases")["cases"])
        self.assertEqual([case["host"] for case in cases], ["node-3"])
