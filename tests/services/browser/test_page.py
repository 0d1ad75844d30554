"""The page in headless Chromium."""

import json
import random
import subprocess

from browser.page import CONFIRM, PageCase
from harness import BIN, ROOT, fetch, fetch_json
from prometheus.fleet import ANALYZER, JOB

HOSTILE = "<script>alert(1)</script><img src=x onerror=alert(2)>"
HOSTS = ["node-0", HOSTILE, "node-2", "node-3"]


class PageTest(PageCase):
    def open_recording(self, rows):
        (self.dir / "timings.csv").write_text("\n".join(["host,rank,group,seq,op,start_s,duration_s", *rows]))
        analyze = [BIN / "laggard", "analyze", "timings.csv", "--html", "job.html"]
        subprocess.run(analyze, cwd=self.dir, check=True, stdout=subprocess.DEVNULL)
        self.browser.open((self.dir / "job.html").as_uri())

    def assert_names_stay_text(self):
        self.assertIn(HOSTILE, self.browser.text())
        self.assertEqual(self.browser.run("return document.querySelectorAll('main :is(script, img)').length"), 0)

    def test_from_the_fleet_to_an_approved_report(self):
        reports = self.start_receiver(9099)
        analyzer = self.start_analyzer("[cases]\nmode = 'approve'\n" + self.webhook(9099))
        token = (self.dir / "data/operator.token").read_text().strip()
        self.browser.open(ANALYZER)
        self.see("No agent has reported yet", "empty")
        self.start_agents(HOSTS)
        self.see("No job can be judged yet", "unknown")
        self.start_job(len(HOSTS), slow_rank=1)
        self.see("1 job is losing time", "fleet")
        self.assert_names_stay_text()

        self.click(f"//td/a[.='{JOB}']")
        self.see("against its peers", "job")
        self.assertNotRegex(self.browser.run("return document.body.textContent"), "gcloud|SSD")
        self.assert_names_stay_text()
        self.click("//a[.='Case 1']")
        self.see("Timeline", "case")
        self.assert_names_stay_text()

        self.order("hold", token)
        self.see("Release the hold")
        self.order("release")
        self.see("Released")
        self.order("pause")
        self.see("Paused by operator", "paused")
        self.order("resume")
        self.wait_for("the end of the pause", lambda: "Paused by" not in self.browser.text())
        self.assertTrue(reports.empty())
        self.order("approve", consent=True)
        self.see("is reported to webhook", "reported")
        self.assertEqual(reports.qsize(), 1)
        self.assertIn(HOSTILE, json.dumps(reports.get()))

        self.click("//nav/a[.='History']")
        self.see("Straggler", "history")
        self.assert_names_stay_text()
        self.click(f"//td/a[.='{JOB}']")
        self.see("Its whole life", "run")
        self.assert_names_stay_text()
        self.click(f"//td/a[.='{HOSTILE}']")
        self.see("Hardware", "host")
        self.assert_names_stay_text()
        self.click("//nav/a[.='Report']")
        self.see("Repeat offenders", "report")
        self.assert_names_stay_text()
        self.browser.open(f"{ANALYZER}/#history?to=2020-01-01T00:00")
        self.see("No verdict changed in this time")
        fetched = self.browser.run("return performance.getEntriesByType('resource').map((it) => it.name)")
        self.assertEqual({url[: len(ANALYZER)] for url in fetched}, {ANALYZER})
        self.assertEqual(self.browser.complaints(), [])

        self.stop(analyzer)
        self.see("The analyzer does not answer", "lost")

    def test_the_demo_lets_its_reader_test_a_migration(self):
        self.start("demo", BIN / "laggard", "demo", "--speed=200", env={"TMPDIR": str(self.dir)})
        token = self.wait_for("the token", lambda: list(self.dir.glob("*/operator.token")))[0].read_text().strip()
        self.wait_for("the demo", lambda: fetch(f"{ANALYZER}/healthz"))
        self.browser.open(ANALYZER)
        self.see("Simulated.")
        self.click("//td[small='sim-node-26']/a")
        self.assertRegex(self.open_dialog("test", token), r"(?s)Cordons sim-node-26 .*Spare hosts\s+sim-node-\d+")
        self.see("How the job is moved", "plan")
        self.click(CONFIRM)
        self.see("Asked for a migration test")
        self.see("The job is faster without sim-node-26", "confirmed")
        self.see("instances/sim-node-26/reportHostAsFaulty")
        self.wait_for(
            "the probe", lambda: fetch_json(f"{ANALYZER}/api/v1/cases?host=sim-node-26")["cases"][0]["probes"]
        )
        self.see("TFLOP/s")
        self.assertIn("A failed probe confirms the case", self.open_dialog("probe"))
        self.click(CONFIRM)
        self.see("Asked for a probe", "probed")
        self.assertNotRegex(self.browser.run("return document.body.textContent"), "gcloud|SSD")
        self.click("//nav/a[.='Cases']")
        self.see("Newest first", "cases")
        self.assertEqual(self.browser.complaints(), [])

    def test_a_hung_job_counts_from_its_last_step_and_names_the_rank_that_never_arrived(self):
        self.start_analyzer("hang_after_s = 10\n")
        self.start_agents(HOSTS)
        self.start_job(len(HOSTS), slow_rank=None, hang=(1, 40))
        self.browser.open(ANALYZER)
        self.see("Hung")
        # No job is called hung before it has stood still for `hang_after_s`.
        (shown,) = self.texts("tbody tr:has(.hung) td:nth-child(5)")
        self.assertRegex(shown, r"^([1-9]\d+ s|\d+ min)$")
        self.click(f"//td/a[.='{JOB}']")
        self.see(f"rank 1 on {HOSTILE}", "hung")
        self.assertEqual(self.browser.complaints(), [])

    def test_another_origin_cannot_press_the_buttons(self):
        self.start_analyzer()
        token = (self.dir / "data/operator.token").read_text().strip()
        (self.dir / "site").mkdir()
        self.start("site", "python3", "-m", "http.server", "--bind=127.0.0.1", "9098", cwd=self.dir / "site")
        self.wait_for("the other site", lambda: fetch("http://127.0.0.1:9098"))
        self.browser.open(ANALYZER)
        self.order("pause", token)
        self.see("Paused by")

        # The operator is signed in, and the other site even knows the token.
        resume = """
            const [url, token] = arguments;
            const ways = [{mode: "no-cors", credentials: "include"}, {headers: {Authorization: `Bearer ${token}`}}];
            const tries = ways.map((way) => fetch(url, {method: "POST", body: "{}", ...way}));
            return Promise.allSettled(tries).then((all) => all.map((it) => it.value?.ok ?? false));
        """
        self.browser.open("http://127.0.0.1:9098")
        self.assertEqual(self.browser.run(resume, f"{ANALYZER}/api/v1/automation/resume", token), [False, False])
        self.browser.run(
            "document.body.append(Object.assign(document.createElement('iframe'), {src: arguments[0]}))", ANALYZER
        )
        self.wait_for("the frame's refusal", lambda: any("frame-ancestors" in it for it in self.browser.complaints()))

        self.browser.open("http://rebound.test:9470")
        self.see("access.server_names")
        self.assertEqual(self.browser.run(resume, "/api/v1/automation/resume", "a-guess-0123456789"), [False, False])
        self.assertTrue(fetch_json(f"{ANALYZER}/api/v1/automation")["paused"])

        self.browser.open(ANALYZER)
        self.see("Paused by")
        self.assertEqual(self.browser.run(resume, "/api/v1/automation/resume", token), [False, True])

    def test_one_bad_host_among_2048_stands_out_in_the_saved_file(self):
        names = [HOSTILE if rank == 1234 else f"node-{rank:04}" for rank in range(2048)]
        rows = []
        for seq in range(30):
            for rank, host in enumerate(names):
                work = 2.6 if host == HOSTILE else 2 + (rank * 7919 + seq * 104729) % 101 / 5000
                rows.append(f"{host},{rank},all,{seq},all_reduce,{3 * seq + work:.4f},{3 - work:.4f}")
        self.open_recording(rows)
        self.see("Each line shows the worst of 16 hosts", "huge")
        self.assert_names_stay_text()
        strong_lines = """
            const canvas = document.querySelector(".heat canvas");
            const {data} = canvas.getContext("2d").getImageData(canvas.width - 10, 0, 1, canvas.height);
            const blues = data.filter((_, index) => index % 4 === 2);
            return blues.filter((blue) => Math.abs(blue - blues.at(-1)) > 100).length;
        """
        self.assertEqual(self.browser.run(strong_lines), 1)
        self.assertEqual(self.browser.run("return performance.getEntriesByType('resource').length"), 0)
        self.assertEqual(self.browser.complaints(), [])

    def test_a_recording_with_two_faults_shows_each_over_its_own_time(self):
        noise, rows, now = random.Random(1), [], 0.0
        for seq in range(2400):
            slow = 1 if 300 <= seq < 500 else 2 if 1900 <= seq < 2100 else None
            starts = [now + noise.gauss(0.9, 0.004) + 0.3 * (rank == slow) for rank in range(4)]
            now = max(starts) + 0.1
            rows += [f"node-{rank},{rank},dp,{seq},all_reduce,{at},{now - at}" for rank, at in enumerate(starts)]
        self.open_recording(rows)
        self.see("node-1, from 5:0", "two-faults")
        self.see("node-2, from 32:")
        maps = self.browser.run("return recorded[0].spells.map((it) => [it.heat_map.start_s, it.heat_map.end_s])")
        self.assertEqual(
            [[start < at < end for at in (400, 2100)] for start, end in maps], [[True, False], [False, True]]
        )
        self.assertEqual(self.browser.run("return document.querySelectorAll('.heat canvas').length"), 2)

    def test_traces_and_dumps_show_their_tables_and_warnings(self):
        for folder, texts in [
            ("gloo-traces", ["Who waits", "Ranks 0, 1, 3", "in all_reduce", "cannot show whether the fault lasts"]),
            ("gloo-dumps", ["Calls that ranks wait in", "lg.py:26, from train.py:74"]),
        ]:
            files, page = ROOT / "analyzer/import/tests" / folder, self.dir / f"{folder}.html"
            subprocess.run([BIN / "laggard", "analyze", files, "--html", page], check=True, capture_output=True)
            self.browser.open(page.as_uri())
            for text in texts:
                self.see(text, folder)
