"""A real analyzer whose own store is on a full disk, or corrupt."""

import errno
from pathlib import Path

from harness import ServiceTest, fetch
from slurm.rig import Analyzer, Fleet, report_is


def fill(path):
    with open(path, "wb", buffering=0) as file:
        try:
            while True:
                file.write(bytes(4096))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise


class Sqlite(ServiceTest):
    def assert_detects_and_does_not_act(self, analyzer, fault):
        status = analyzer.until("automation", lambda status: status["store_error"])
        self.assertRegex(status["store_error"], f"laggard.db: .*{fault}")
        self.assertRegex(analyzer.try_command("cases", "dismiss", 1).stderr, fault)
        since_s = analyzer.until("jobs", lambda document: document["jobs"])["jobs"][0]["last_data_s"]
        analyzer.until("jobs", lambda it: it["jobs"][0]["last_data_s"] > since_s + 1 and it["jobs"][0]["suspects"])
        self.assertIn("\nlaggard_store_up 0\n", fetch(f"{analyzer.url}/metrics"))
        self.assertEqual(analyzer.compute.request_ids, [])

    def test_a_full_disk_stops_a_report_that_is_about_to_leave_until_there_is_room(self):
        analyzer = Analyzer(self, "analyzer", mode="approve")
        analyzer.data.mkdir()
        mount = f'mount -t tmpfs -o size=16m,mode=700 laggard {analyzer.data} && exec "$@"'
        analyzer.start("unshare", "--mount", "sh", "-c", mount, "sh")
        analyzer.data = Path(f"/proc/{analyzer.process.pid}/root{analyzer.data}")
        Fleet(self, 1, [analyzer])
        analyzer.case(1, lambda case: case["instance"])
        full = analyzer.compute.once("instance", "acted", lambda: fill(analyzer.data / "filler"))
        analyzer.command("cases", "approve", 1, "--unconfirmed")
        self.wait_for("the last check before sending", full.is_set)
        self.assert_detects_and_does_not_act(analyzer, "disk is full")

        (analyzer.data / "filler").unlink()
        analyzer.case(1, report_is("done"))
        self.assertEqual((analyzer.compute.reported, analyzer.get("automation")["store_error"]), (["bad-0"], None))

    def test_a_corrupt_store_is_named_and_a_backup_takes_its_place(self):
        analyzer = Analyzer(self, "analyzer", mode="approve").start()
        Fleet(self, 1, [analyzer])
        analyzer.case(1)
        analyzer.stop()
        store = analyzer.data / "laggard.db"
        backup = store.read_bytes()
        store.write_bytes(backup[:8192] + b"\xa5" * (len(backup) - 8192))
        self.assert_detects_and_does_not_act(analyzer.start(), "(corrupt|malformed)")

        analyzer.stop()
        store.write_bytes(backup)
        self.assertEqual(analyzer.start().case(1)["host"], "bad-0")
