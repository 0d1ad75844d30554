"""Analyzers that share a real PostgreSQL."""

import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import ROOT, ServiceTest
from slurm.compute import Compute
from slurm.rig import Analyzer, Fleet, report_is, shared

PROGRAMS = max(Path("/usr/lib/postgresql").glob("*/bin/postgres"), key=lambda path: float(path.parts[-3])).parent
AS_POSTGRES = {"user": "postgres", "group": "postgres", "cwd": "/"}


class Database:
    def __init__(self, test, port):
        # Each of the store's tests makes a database of hundreds of files, which is slow on a disk.
        in_memory = shutil.disk_usage("/dev/shm").free > 4 << 30
        self.data = Path(tempfile.mkdtemp(prefix="laggard-", dir="/dev/shm" if in_memory else test.dir))
        test.addCleanup(shutil.rmtree, self.data)
        self.test, self.port = test, port
        self.server = f"postgres://postgres@127.0.0.1:{port}"
        shutil.chown(self.data, "postgres")
        initdb = [PROGRAMS / "initdb", "--auth=trust", "--no-sync", "--encoding=UTF8", "--no-locale", self.data]
        subprocess.run(initdb, check=True, capture_output=True, **AS_POSTGRES)

    def start(self, *settings):
        settings = ["listen_addresses=127.0.0.1", f"port={self.port}", "unix_socket_directories=", *settings]
        options = [f"--{setting}" for setting in settings]
        self.process = self.test.start("postgres", PROGRAMS / "postgres", "-D", self.data, *options, **AS_POSTGRES)
        self.test.addCleanup(self.crash)
        self.test.wait_for("PostgreSQL", lambda: self.ask("SELECT 1"))
        return self

    def ask(self, query):
        return subprocess.check_output([PROGRAMS / "psql", self.server, "-Atc", query], stderr=subprocess.DEVNULL)

    def crash(self):
        """An immediate shutdown writes nothing more, so the next start recovers as from a crash."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()


class Postgres(ServiceTest):
    @classmethod
    def setUpClass(cls):
        """The store's own tests run meanwhile, on a server of their own."""
        cls.rig = shared(cls)
        cls.second = Database(cls.rig, 15433).start("fsync=off")
        command = ["cargo", "test", "--workspace", "--lib", "--offline", "--locked", "stories::"]
        cls.stories = cls.rig.start("stories", *command, cwd=ROOT, env={"LAGGARD_TEST_POSTGRES": cls.second.server})

    def setUp(self):
        super().setUp()
        self.database, self.url_file = Database(self, 15432), self.dir / "database.url"
        self.url_file.write_text(f"{self.database.server}/postgres\n")

    def replicas(self, hosts, **settings):
        """Two analyzers that hear the same agents, the acting one first, once there is a case for each host."""
        self.compute = Compute(self)
        self.addCleanup(lambda: self.assertEqual(self.compute.mistakes, []))
        settings = {"mode": "approve", "database_url_file": self.url_file, **settings}
        pair = [Analyzer(self, name, self.compute, **settings).start() for name in ["one", "two"]]
        Fleet(self, hosts, pair)
        pair[0].case(hosts, lambda case: case["instance"])
        self.wait_for("one to act", lambda: sum(len(it.get("automation")["acting_on"]) for it in pair) == 1)
        return sorted(pair, key=lambda analyzer: not analyzer.get("automation")["acting_on"])

    def assert_filed_once(self, analyzer):
        case = analyzer.case(1, report_is("done"))
        self.assertEqual(self.compute.reported, [case["host"]])
        self.assertEqual(set(self.compute.request_ids), {case["report"]["request_id"]})

    def test_the_stores_own_tests_pass(self):
        self.assertEqual(self.stories.wait(900), 0, (self.rig.dir / "stories.log").read_text()[-8000:])
        databases = int(self.second.ask("SELECT COUNT(*) FROM pg_database"))
        self.assertGreater(databases, 60, "the tests did not use PostgreSQL")

    def test_the_other_analyzer_finishes_a_killed_ones_report_within_30_s(self):
        self.database.start()
        acting, standby = self.replicas(1)
        entries = standby.until("logs?kind=verdict&host=bad-0", lambda it: it["entries"])["entries"]
        self.assertEqual(len(entries), 1, "only the acting analyzer stores verdicts")
        counted = standby.until("report", lambda it: it["hosts"])["total_lost_gpu_hours"]
        killed = self.compute.once("send", "acted", acting.kill)
        standby.command("cases", "approve", 1, "--unconfirmed")
        self.wait_for("the report", killed.is_set)
        killed_s = time.monotonic()
        self.assert_filed_once(standby)
        taken_s = time.monotonic() - killed_s
        print(f"finished {taken_s:.1f} s after the kill", file=sys.stderr)
        self.assertLess(taken_s, 30)
        self.assertEqual(len(standby.cases()), 1)

        # One run, whose loss is that of its whole life at the job's present rate, and not more.
        (job,) = standby.get("fleet")["jobs"]
        (run,) = standby.until("history", lambda it: it["runs"][0]["end_s"] >= job["last_data_s"])["runs"]
        expected = job["gpus_lost"] * (run["end_s"] - job["began_s"]) / 3600
        self.assertGreater(run["lost_gpu_hours"], counted)
        self.assertAlmostEqual(run["lost_gpu_hours"] / expected, 1, delta=0.15)

    def test_an_analyzer_that_wakes_after_losing_its_lease_sends_nothing(self):
        self.database.start()
        acting, standby = self.replicas(1, lease_s=4)
        self.addCleanup(acting.process.send_signal, signal.SIGCONT)
        frozen = self.compute.once("instance", "acted", lambda: acting.process.send_signal(signal.SIGSTOP))
        standby.command("cases", "approve", 1, "--unconfirmed")
        self.wait_for("the last check before sending", frozen.is_set)
        self.assert_filed_once(standby)
        acting.process.send_signal(signal.SIGCONT)
        acting.until("automation", lambda status: status["reports"]["done"] == 1 and not status["acting_on"])
        self.assertEqual(len(self.compute.request_ids), 1)

    def test_a_crash_of_the_database_in_the_middle_of_filing_loses_nothing(self):
        self.database.start("synchronous_commit=off", "wal_writer_delay=10s")
        acting, standby = self.replicas(3, max_reports_per_day=1)
        standby.command("hold", standby.case(3)["host"], "--by", "oncall")
        crashed = self.compute.once("send", "acted", self.database.crash)
        standby.command("cases", "approve", 1, "--unconfirmed")
        self.wait_for("the report", crashed.is_set)
        for analyzer in [acting, standby]:
            analyzer.until("automation", lambda status: status["store_error"] and not status["acting_on"])
            self.assertEqual([job["verdict"] for job in analyzer.get("jobs")["jobs"]], ["straggler"] * 3)

        self.database.start()
        self.assert_filed_once(standby)
        for analyzer in [acting, standby]:
            analyzer.until("automation", lambda status: not status["store_error"])
        self.assertIn("oncall holds", acting.try_command("cases", "approve", 3, "--unconfirmed").stderr)
        self.assertIn("the cap of 1 reports", acting.command("cases", "approve", 2, "--unconfirmed")["next_step"])
        self.assertEqual(len(acting.cases()), 3)

    def test_a_sqlite_store_is_copied_and_its_report_finished_from_there(self):
        self.database.start()
        analyzer = Analyzer(self, "analyzer", mode="approve").start()
        self.compute = analyzer.compute
        Fleet(self, 1, [analyzer])
        analyzer.case(1, lambda case: case["instance"])
        copy = ["copy-store", "--data-dir", analyzer.data, "--database-url-file", self.url_file]
        self.assertIn("another analyzer is using it", analyzer.try_command(*copy).stderr)
        analyzer.command("hold", "spare")
        analyzer.until("history/job?id=0", lambda it: it["view"])
        killed = self.compute.once("send", "acted", analyzer.kill)
        analyzer.try_command("cases", "approve", 1, "--unconfirmed")
        self.wait_for("the report", killed.is_set)

        self.assertEqual(analyzer.command(*copy)["rows"]["cases"], 1)
        self.assertIn("copy into an empty database", analyzer.try_command(*copy).stderr)
        analyzer.cases_settings["database_url_file"] = self.url_file
        self.assert_filed_once(analyzer.start())
        self.assertEqual([hold["host"] for hold in analyzer.get("automation")["holds"]], ["spare"])
        self.assertEqual(analyzer.get("history/job?run=1")["view"]["job"]["suspects"][0]["host"], "bad-0")
