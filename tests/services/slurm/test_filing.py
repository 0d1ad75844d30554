"""Filing by a real analyzer that is killed, against a Compute Engine that fails.

Fifty cases are first confirmed, from simulated jobs that are moved by hand. Each test gets a copy of that store.
"""

import base64
import json
import shutil
import sqlite3
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from harness import ServiceTest
from slurm.compute import MOMENTS, STEPS
from slurm.rig import Analyzer, Fleet, report_is, shared

HOSTS = 50
# Every step fails in each way, and the report's own answer is lost after it has had its effect.
STORM = {
    "instance": ["503", "429"],
    "send": ["429", "500", "hang", "503!"],
    "find": ["hang", "429", "502"],
    "follow": ["429", "hang", "500!"],
}


class Filing(ServiceTest):
    @classmethod
    def setUpClass(cls):
        cls.stores = shared(cls).dir
        rig = ServiceTest()
        rig.setUp()
        try:
            analyzer = Analyzer(rig, "first", detect={"interval_s": 3}, mode="approve", measure_s=4).start()
            fleet = Fleet(rig, HOSTS, [analyzer])
            analyzer.until("automation", lambda status: status["cases"].get("suspected") == HOSTS)
            fleet.move_by_hand()
            status = analyzer.until("automation", lambda status: status["reports"].get("proposed") == HOSTS, 300)
            rig.assertEqual(status["cases"]["confirmed"], HOSTS)
            cls.host = analyzer.case(1)["host"]
            analyzer.stop()
            for copy in ["all", "first"]:
                shutil.copytree(analyzer.data, cls.stores / copy)
        finally:
            rig.doCleanups()
        with closing(sqlite3.connect(cls.stores / "first/laggard.db")) as store:
            store.executescript("PRAGMA foreign_keys = ON; DELETE FROM cases WHERE id > 1")

    def analyzer(self, name="analyzer", cases="first", **settings):
        analyzer = Analyzer(self, name, mode="approve", **settings)
        shutil.copytree(self.stores / cases, analyzer.data)
        # Each copy has a mock of its own, and its reports are written anew for that.
        analyzer.start().case(1, lambda case: analyzer.compute.address in case["report"]["request"]["url"])
        return analyzer

    def assert_filed_once(self, analyzer):
        case, compute = analyzer.case(1, report_is("done")), analyzer.compute
        self.assertEqual((case["state"], compute.reported, compute.mistakes), ("reported", [self.host], []))
        self.assertEqual(set(compute.request_ids), {case["report"]["request_id"]})
        self.assertEqual([operation["status"] for operation in compute.operations.values()], ["DONE"])

    def kill_at(self, faults, step, moment):
        name = f"{'storm' if faults is STORM else 'calm'}-{step}-{moment}"
        analyzer = self.analyzer(name, google={"timeout_s": 1.5}, retry_s=0.05, max_tries=100)
        for failing, answers in faults.items():
            analyzer.compute.faults[failing].extend(answers)
        killed = analyzer.compute.once(step, moment, analyzer.kill)
        analyzer.try_command("cases", "approve", 1)
        self.wait_for(f"the step {step}", killed.is_set)
        self.assertEqual(analyzer.process.returncode, -9)
        self.assert_filed_once(analyzer.start())
        analyzer.stop()

    def test_sigkill_at_any_moment_of_any_step_loses_nothing_and_files_once(self):
        # Only a report whose answer is lost is looked for.
        calm = [({"send": ["503!"]} if step == "find" else {}, step) for step in STEPS]
        runs = [(*run, moment) for run in calm for moment in MOMENTS]
        runs += [(STORM, step, "acted") for step in STEPS]
        with ThreadPoolExecutor(6) as pool:
            for run, outcome in [(run, pool.submit(self.kill_at, *run)) for run in reversed(runs)]:
                with self.subTest(run):
                    outcome.result()

    def test_the_request_id_is_on_disk_before_the_report_leaves(self):
        analyzer = self.analyzer()
        killed = analyzer.compute.once("send", "arrived", analyzer.kill)
        analyzer.try_command("cases", "approve", 1)
        self.wait_for("the report", killed.is_set)
        with closing(sqlite3.connect(analyzer.data / "laggard.db")) as store:
            stored = [request_id for (request_id,) in store.execute("SELECT request_id FROM sent")]
        self.assertEqual(stored, analyzer.compute.request_ids)

    def test_fifty_confirmed_hosts_under_a_cap_of_two_give_two_reports(self):
        analyzer = self.analyzer(cases="all", max_reports_per_day=2)
        analyzer.command("pause")
        for number in range(1, HOSTS + 1):
            analyzer.command("cases", "approve", number)
        killed = analyzer.compute.once("send", "acted", analyzer.kill)
        analyzer.try_command("resume")
        self.wait_for("the first report", killed.is_set)
        analyzer.start().until("automation", lambda status: status["reports"].get("done") == 2)
        analyzer.kill()
        analyzer.start().command("resume")
        time.sleep(2)
        waiting = [case["next_step"] for case in analyzer.cases() if case["state"] == "confirmed"]
        self.assertEqual(waiting, ["The report waits, because the cap of 2 reports in 24 hours is reached."] * 48)
        self.assertEqual((len(set(analyzer.compute.reported)), len(analyzer.compute.request_ids)), (2, 2))

    def test_a_new_vm_of_the_same_name_is_not_reported(self):
        analyzer = self.analyzer()
        analyzer.compute.generation += 1
        analyzer.command("cases", "approve", 1)
        self.assertIn("is now instance", analyzer.case(1, report_is("failed"))["report"]["error"])
        self.assertEqual(analyzer.compute.request_ids, [])

    def test_an_operation_that_fails_is_explained_and_waits_for_a_person(self):
        analyzer = self.analyzer()
        analyzer.compute.ending = "INSTANCE_SHOULD_BE_RUNNING"
        analyzer.command("cases", "approve", 1)
        case = analyzer.case(1, report_is("failed"))
        self.assertEqual((case["state"], case["tasks"]), ("confirmed", []))
        self.assertIn("start it, then approve again", analyzer.try_command("cases", "show", 1).stdout)

    def test_a_refused_token_is_asked_for_again(self):
        analyzer = self.analyzer()
        analyzer.compute.faults["token"].append("403")
        analyzer.command("cases", "approve", 1)
        self.assert_filed_once(analyzer)

    def test_a_service_accounts_key_file_signs_the_token(self):
        key = subprocess.run(["openssl", "genpkey", "-algorithm", "RSA"], capture_output=True, text=True, check=True)
        account = {"type": "service_account", "project_id": "test-project", "client_email": "laggard@example.invalid"}
        (self.dir / "key.json").write_text(json.dumps({**account, "private_key_id": "1", "private_key": key.stdout}))
        env = {"GOOGLE_APPLICATION_CREDENTIALS": str(self.dir / "key.json")}
        analyzer = self.analyzer(env=env, google={"credentials": "application-default"})

        def is_token(token):
            claims = json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))
            return (claims["iss"], claims["scope"]) == (
                account["client_email"],
                "https://www.googleapis.com/auth/compute",
            )

        analyzer.compute.is_token = is_token
        analyzer.command("cases", "approve", 1)
        self.assert_filed_once(analyzer)
        self.assertNotIn("token", analyzer.compute.steps)
