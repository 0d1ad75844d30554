"""A benchmark: how long the page of a job of 2,048 hosts takes to load. docs/page.md has the command."""

import json
import os
import signal
import statistics
import time

from browser.webdriver import BrowserTest
from harness import BIN, fetch_json

HOSTS = int(os.environ.get("LAGGARD_HOSTS", "2048"))
UNTIL_DRAWN = """
    return new Promise(function look(done) {
        const drawn = document.querySelector(".heat canvas");
        requestAnimationFrame(() => (drawn ? done(performance.now() / 1000) : look(done)));
    });
"""


class LoadTime(BrowserTest):
    def analyzer_url(self):
        entries = (json.loads(line) for log in self.dir.glob("*/log") for line in log.read_text().splitlines())
        return next((entry["url"] for entry in entries if "url" in entry), None)

    def test_load_time(self):
        load = ["scale", f"--hosts={HOSTS}", "--shapes=giant", "--seconds=600", "--laggard", BIN / "laggard"]
        bench = self.start("bench", BIN / "laggard-bench", *load, env={"TMPDIR": str(self.dir)}, start_new_session=True)
        self.addCleanup(os.killpg, bench.pid, signal.SIGKILL)
        url = self.wait_for("the analyzer", self.analyzer_url)

        def whole_job():
            jobs = fetch_json(f"{url}/api/v1/jobs")["jobs"]
            return [job for job in jobs if job["suspects"] and job["host_count"] == HOSTS]

        job = self.wait_for("a straggler", whole_job, 600)[0]
        times_s = []
        for _ in range(9):
            time.sleep(3)
            self.browser.open("about:blank")
            self.browser.open(f"{url}/#job?id={job['id']}")
            times_s.append(self.browser.run(UNTIL_DRAWN))
        print(f"median {statistics.median(times_s):.2f} s, most {max(times_s):.2f} s, load {os.getloadavg()[0]:.1f}")
