"""The page in use, on the demo's fleet and the simulated week behind it."""

import csv
import json
import re
from datetime import UTC, datetime
from itertools import pairwise
from urllib.parse import parse_qs

from browser.page import DOWN, ENTER, HOME, TAB, UP, SharedPageCase
from harness import BIN, fetch, fetch_json
from prometheus.fleet import ANALYZER

# The demo moves MOVED_JOB off MOVED_HOST by itself, and leaves the other jobs alone.
MOVED_JOB, MOVED_HOST = "llm-pretrain", "sim-node-13"
SLOW_JOB, SLOW_HOST = "vision-encoder", "sim-node-26"
HEAVY_STAGE_JOB = "code-model"
HEAT_MAP = "A streak is one bad host"
BOX = "return document.querySelector(arguments[0]).getBoundingClientRect().toJSON()"
WHAT_OVERFLOWS = """
    const scrolls = (it) => it.scrollWidth > it.clientWidth + 1;
    const boxes = [document.documentElement, ...document.querySelectorAll(".scroll")];
    return boxes.filter(scrolls).map((it) => it.textContent.slice(0, 80));
"""


def api(path):
    return fetch_json(f"{ANALYZER}/api/v1/{path}")


def utc(text):
    return datetime.fromisoformat(text).timestamp()


class Demo(SharedPageCase):
    def prepare(self):
        self.start("demo", BIN / "laggard", "demo", "--speed=60", env={"TMPDIR": str(self.dir)})
        self.wait_for("the demo", lambda: fetch(f"{ANALYZER}/healthz"), 180)

        def moved():
            return [case for case in api(f"cases?host={MOVED_HOST}")["cases"] if case["state"] == "confirmed"]

        type(self).case = self.wait_for("the move", moved, 180)[0]

    def address(self):
        query = self.browser.run("return location.hash").partition("?")[2]
        return {name: values[0] for name, values in parse_qs(query).items()}

    def focused(self):
        return self.browser.run("return document.activeElement.textContent")

    def block(self, *paths):
        """Until the test ends, the browser gets no answer for paths of the API that begin so."""
        self.browser.devtools("Network.enable")
        self.browser.devtools("Network.setBlockedURLs", urls=[f"*/api/v1/{path}*" for path in paths])
        self.addCleanup(self.browser.devtools, "Network.setBlockedURLs", urls=[])

    def test_the_focus_stays_on_its_link_through_an_update(self):
        self.visit("fleet", SLOW_JOB)
        self.browser.run("document.querySelector('tbody a').focus()")
        for _ in range(10):
            self.browser.press(TAB)
            if self.browser.run("return document.activeElement.matches('tr + tr > td:first-child > a')"):
                break
        job = self.focused()
        self.wait_for_change("tbody")
        self.assertTrue(self.browser.run("return document.activeElement.matches('tbody a')"))
        self.browser.run("window.hadFocus = document.activeElement")
        self.wait_for_change("tbody")
        self.assertTrue(self.browser.run("return hadFocus === document.activeElement"))
        self.browser.press(ENTER)
        self.wait_for("the job's view", lambda: self.texts("h1") == [f"Job {job}"])

    def test_a_row_keeps_the_focus_and_gets_its_new_handler_when_the_order_changes(self):
        self.visit("fleet", SLOW_JOB)
        script = """
            const box = document.body.appendChild(document.createElement("div"));
            let clicked;
            const button = (turn) => (name) => h("button", {click: () => { clicked = name + turn; }}, name);
            const draw = (names, turn) => patch(box, table([...names], [["Name", null, button(turn)]]));
            draw("abcd", 0);
            box.querySelectorAll("button")[2].focus();
            return ["cabd", "dbac", "xcay", "ac"].map((names, index) => {
                draw(names, index + 1);
                document.activeElement.click();
                return `${box.querySelector("tbody").textContent} ${clicked}`;
            });
        """
        self.assertEqual(self.browser.run(script), ["cabd c1", "dbac c2", "xcay c3", "ac c4"])

    def test_labels_keep_the_part_in_which_names_differ(self):
        self.visit("fleet", SLOW_JOB)
        for pattern in [
            "gpu-{}.us-central1-a.c.research.internal",
            "gke-research-a3-ultra-pool-8d1f02ab-x{}",
            "worker.rack-{}.datacenter.example.com",
            "trainer-{}-of-a-job-with-a-long-name",
            "2001:db8:85a3:8d3:1319:8a2e:370:{}",
        ]:
            numbers = ["17", "18", "29"]
            script = "return [...shortNames(arguments[0], 11).values()]"
            labels = self.browser.run(script, [pattern.format(number) for number in numbers])
            for number, label in zip(numbers, labels, strict=True):
                self.assertIn(number, label)
                self.assertLessEqual(len(label), 11)

    def test_the_tooltip_the_scroll_position_and_open_details_outlast_an_update(self):
        self.browser.set_screen(1320, 600)
        self.visit(f"job?id={SLOW_JOB}", "against its peers")
        self.click("//summary[contains(., 'more signal')]")
        self.browser.run("document.querySelector('.heat').scrollIntoView({block: 'center'})")
        box = self.browser.run(BOX, ".heat canvas")
        self.browser.point_at(box["right"] - 20, box["top"] + 5)
        (tip,) = self.texts("#tip")
        self.assertRegex(tip, r"^sim-node-24 .*\n.* at \w+ \d+, [\d:]+ UTC$")
        # The time under the pointer moves on with the window.
        self.wait_for_change("#tip")
        self.assertRegex(self.texts("#tip")[0], "^sim-node-24 ")
        self.assertGreater(self.browser.run("return scrollY"), 0)
        self.assertAlmostEqual(self.browser.run(BOX, ".heat canvas")["top"], box["top"], delta=3)
        self.assertTrue(self.browser.run("return Boolean(document.querySelector('details[open] svg'))"))

    def test_the_heat_map_works_from_the_keyboard(self):
        self.visit(f"job?id={SLOW_JOB}", "against its peers")
        for _ in range(20):
            self.browser.press(TAB)
            if self.browser.run("return document.activeElement.matches('.heat')"):
                break
        self.see(f"{SLOW_HOST} (all ranks)")
        self.browser.write(DOWN + DOWN + UP + HOME)
        self.see("sim-node-27 (all ranks)")
        self.wait_for_change(".readout")
        self.browser.press(ENTER)
        self.see("Why sim-node-27 is not named")

    def test_a_date_can_be_typed_while_the_page_updates(self):
        self.browser.set_zone("Asia/Tokyo")
        self.visit("history?from=2020-01-01T00:00:00Z&to=2020-12-31T00:00:00Z", "No verdict changed")
        self.browser.run("document.getElementById('from').focus()")
        self.browser.write("030")
        self.wait_for_update()
        self.browser.write("4")
        self.assertEqual(self.browser.run("return document.activeElement.id"), "from")
        self.assertEqual(self.address()["from"], "2020-03-04T00:00:00Z")

    def test_a_history_address_shows_the_same_rows_in_another_zone_and_later(self):
        def rows():
            return self.browser.run("return [...document.querySelectorAll('td:first-child > a')].map((it) => it.hash)")

        self.browser.set_zone("America/Los_Angeles")
        self.visit("history", "Jobs, newest first")
        self.assertRegex(self.browser.text(), r"\d:\d\d UTC−[78]")
        pinned = self.address()
        self.assertEqual(utc(pinned["to"]) - utc(pinned["from"]), 86400)

        # A range that ended days ago, in local time, as old addresses have it.
        day = datetime.fromtimestamp(utc(pinned["to"]) - 2 * 86400, UTC).date()
        self.visit(f"history?range=24+hours&to={day}T12:00", "Jobs, newest first")
        self.assertRegex(self.address()["to"], f"{day}T(19|20):00:00Z")
        shared, before = self.browser.run("return location.hash.slice(1)"), rows()
        self.assertTrue(before)
        self.browser.set_zone("Asia/Kolkata")
        self.visit(shared, "Jobs, newest first")
        self.assertEqual((rows(), self.browser.run("return location.hash.slice(1)")), (before, shared))
        self.assertRegex(self.browser.text(), r"\d:\d\d UTC\+5:30")

    def test_a_jobs_times_and_axes_name_their_zone(self):
        self.browser.set_zone("Asia/Kolkata")
        self.visit(f"job?id={SLOW_JOB}", HEAT_MAP)
        self.assertRegex(self.browser.text(), r"Since\s+[\d:]+\s+UTC\+5:30")
        self.assertIn("UTC+5:30", self.texts(".heat text"))

    def test_history_for_a_host_has_its_case_its_move_and_the_verdict_in_force(self):
        self.visit(f"history?host={MOVED_HOST}&range=24+hours", f"Moved for Case {self.case['id']}")
        self.see("Cases that match", "history")
        self.click("//button[.='Show the log of changes']")
        self.see(f"Laggard moved it to other hosts, for Case {self.case['id']}")
        self.assertNotIn("The job has ended", self.texts("section:last-child tbody tr")[0])

        # No verdict changed in this second.
        (job,) = (job for job in api("jobs")["jobs"] if job["id"] == SLOW_JOB)
        start, end = (f"{datetime.fromtimestamp(job['since_s'] + s, UTC):%FT%TZ}" for s in (10, 11))
        self.visit(f"history?host={SLOW_HOST}&from={start}&to={end}", "Jobs, newest first")
        self.wait_for("the verdict in force", lambda: f"Straggler{SLOW_HOST} " in "".join(self.texts(".spell")))

    def test_search_follows_the_keys_and_finds_a_part_of_a_name_or_an_instance_id(self):
        self.visit("fleet", SLOW_JOB)
        self.click("//input[@id='find']")
        self.browser.write("Speec")
        self.wait_for("one job", lambda: self.texts("section:has(#find) td:first-child") == ["speech"])

        self.click("//nav/a[.='History']")
        self.see("Jobs, newest first")
        for find in ["NODE-13", self.case["hardware"]["instance_id"][3:]]:
            self.browser.type("//input[@id='find']", "nothing of this name")
            self.see("No job of this time matches")
            self.browser.type("//input[@id='find']", find)
            self.see("Hosts that match")
            self.wait_for("the host alone", lambda: "sim-node-14" not in self.browser.text())
            self.see(MOVED_JOB)
            self.assertIn(MOVED_HOST, self.texts("td:first-child > a"))

    def test_a_click_on_a_hosts_name_opens_its_view(self):
        for address, name in [
            ("fleet", f"//td[@class='prose']/a[.='{SLOW_HOST}']"),
            ("cases", f"//small/a[.='{SLOW_HOST}']"),
            (f"job?id={SLOW_JOB}", f"//h2/a[.='{SLOW_HOST}']"),
            (f"job?id={SLOW_JOB}", f"//*[local-name()='text'][starts-with(., '{SLOW_HOST}')]"),
        ]:
            self.visit(address, SLOW_HOST)
            self.click(name)
            self.see(f"Host {SLOW_HOST}")
        self.see(f"Now, in job {SLOW_JOB}", "host")
        record = api(f"history/host?cluster=default&host={SLOW_HOST}")
        for text in [record["hardware"]["gpu_uuids"][0], f"Case {record['cases'][0]['id']}"]:
            self.assertIn(text, self.browser.text())
        self.assertEqual(self.browser.complaints(), [])

    def test_a_sound_host_of_a_heavy_stage_looks_like_its_peers(self):
        host = api(f"job?id={HEAVY_STAGE_JOB}")["heat_map"]["rows"][-1]["host"]
        self.visit(f"job?id={HEAVY_STAGE_JOB}&host={host}", f"{host} against its peers")
        (caption,) = (text for text in self.texts("figcaption") if text.startswith("GPU power"))
        own, peers = map(float, re.findall(r"[\d.]+", caption))
        self.assertAlmostEqual(own / peers, 1, delta=0.07)

    def test_a_bad_address_gets_a_plain_message(self):
        for address, message in [
            ("job", "It does not say which job to show."),
            (f"job?id={SLOW_JOB}&attempt=x", "Its “attempt” must be a whole number."),
            ("job?id=nothing", "Laggard has no record of this job."),
            ("case?id=abc", "Its “id” must be a whole number."),
            ("case?id=99999", "There is no case of this number."),
            ("history?from=yesterday", "Its “from” must be a time such as"),
            ("history?from=2020-02-01T00:00Z&to=2020-01-01T00:00Z", "The range must begin before it ends."),
            ("run?run=-1", "Its “run” must be a whole number."),
            ("host?host=nothing", "Laggard has no record of a host of this name."),
            ("constructor", "The page has no view of that name."),
        ]:
            self.browser.open(f"{ANALYZER}/#{address}")
            self.see(message)
            self.assertNotRegex(self.browser.text(), "(?i)deserialize|parse|invalid|NaN|undefined")

    def test_every_view_fits_a_phone_and_a_pipelines_heat_map_is_wide(self):
        self.browser.set_screen(390, 844)
        for address, text in [
            ("fleet", SLOW_JOB),
            ("cases", "Newest first"),
            (f"case?id={self.case['id']}", "Timeline"),
            ("history?find=sim-node-1&log=1", "Log of changes"),
            (f"run?id={MOVED_JOB}&attempt={self.case['job']['attempt']}", "As it looked on"),
            (f"host?host={MOVED_HOST}", "Hardware"),
            ("report", "Repeat offenders"),
            (f"job?id={HEAVY_STAGE_JOB}", HEAT_MAP),
        ]:
            self.visit(address, text)
            self.see(text, f"phone-{address.partition('?')[0]}")
            self.assertEqual(self.browser.run(WHAT_OVERFLOWS), [], address)
            self.assertNotRegex(self.browser.text(), r"NaN|undefined|null|Invalid|\[object")
        self.assertIn("stage 4 of 4", self.texts(".heat text"))
        self.assertGreater(self.browser.run(BOX, ".heat canvas")["width"], 230)
        self.assertEqual(self.browser.complaints(), [])

    def test_a_past_job_opens_as_it_looked_in_the_page_and_as_a_file(self):
        def shows_the_incident_and_then_the_last_look():
            self.see(f"{MOVED_HOST} against its peers", "run")
            self.assertIn(f"Laggard moved it to other hosts, for Case {self.case['id']}", self.browser.text())
            self.assertEqual(len(self.texts(".heat")), 2)
            self.click("//button[.='Show its last look']")
            self.wait_for("the last look", lambda: self.texts("[aria-pressed=true]") == ["Show its last look"])

        self.visit(f"run?id={MOVED_JOB}&attempt={self.case['job']['attempt']}", "As it looked on")
        shows_the_incident_and_then_the_last_look()
        self.browser.open(self.save("Save as HTML", "laggard-run-*.html").as_uri())
        shows_the_incident_and_then_the_last_look()
        self.assertEqual(self.texts("a[href]"), [])
        self.assertEqual(self.browser.run("return performance.getEntriesByType('resource').length"), 0)
        self.assertEqual(self.browser.complaints(), [])

    def test_a_cases_evidence_opens_in_the_page_and_as_a_file(self):
        self.visit(f"case?id={self.case['id']}", "Timeline")
        self.click("//a[.='The job as it looked then']")
        self.see("As it looked on", "evidence")
        shown = self.texts(".past, .lede, .heat text.accused")
        self.assertIn(f"{MOVED_HOST} ▸", shown)
        self.browser.open(self.save("Save as HTML", "laggard-case-*.html").as_uri())
        self.assertEqual(self.texts(".past, .lede, .heat text.accused"), shown)
        self.assertEqual(self.browser.complaints(), [])

    def test_the_report_and_its_files_give_the_same_loss(self):
        # A range that is over, so that its totals stand still.
        end = datetime.fromtimestamp(api("fleet")["now_s"] - 86400, UTC)
        self.visit(f"report?to={end:%FT%TZ}", "Repeat offenders")
        self.see("Worst jobs", "report")
        report = json.loads(self.save("Save as JSON", "*.json").read_text())
        self.assertEqual((report["until_s"], report["since_s"]), (int(end.timestamp()), int(end.timestamp()) - 604800))
        shown = [float(text.replace(",", "").replace("<", "")) for text in self.texts(".legend b")]
        for hours, cause in zip(shown, ["straggler", "widespread", "network", "hung", "workload"], strict=True):
            self.assertAlmostEqual(hours, report["lost_gpu_hours"][cause], delta=0.01 + hours / 100)
        self.assertGreater(shown[0], 0)
        cells = {cell for row in csv.reader(self.save("Save as CSV", "*.csv").read_text().splitlines()) for cell in row}
        for name in [report["jobs"][0]["id"], report["hosts"][0]["host"]]:
            self.assertIn(name, cells)
            self.assertIn(name, self.texts("td > a"))

    def test_the_report_leads_to_a_slower_rerun_and_to_a_gpu_that_is_always_a_little_slow(self):
        report = api("report")
        run, gpu = report["slower_runs"][0], report["slow_gpus"][0]
        self.visit("report", gpu["text"])
        self.click(f"//a[.='{run['id']}']")
        self.see("Slower than its earlier runs", "rerun")
        self.assertIn(run["rerun"]["text"], self.browser.text())
        self.assertIn(run["rerun"]["earlier"][0]["id"], self.texts(".toned td a"))
        self.browser.run("history.back()")
        self.see("Repeat offenders")
        self.click(f"//a[.='{gpu['host']}']")
        self.see("Slow across jobs", "slow-gpu")
        self.assertGreaterEqual(self.browser.text().count("% slower"), gpu["slow_jobs"])

    def test_the_store_is_not_read_with_every_update(self):
        self.visit("report", "Repeat offenders")
        self.wait_for_update()
        gaps_ms = [later - earlier for earlier, later in pairwise(self.request_times_ms("report"))]
        self.assertEqual([gap for gap in gaps_ms if gap < 15000], [])

    def test_live_verdicts_show_while_the_store_gives_no_answer(self):
        self.block("history", "report", "cases", "logs")
        self.visit("fleet", "The cases cannot be read")
        self.assertRegex(self.browser.text(), rf"{SLOW_JOB}\s+▲ Straggler")
        self.visit(f"job?id={SLOW_JOB}", f"{SLOW_HOST} against its peers")
        self.visit(f"host?cluster=default&host={SLOW_HOST}", f"Now, in job {SLOW_JOB}")
        self.visit("history", "The store cannot be read")
        self.visit("report", "The store cannot be read")
        self.click("//button[.='Save as CSV']")
        self.see("The file could not be saved")
