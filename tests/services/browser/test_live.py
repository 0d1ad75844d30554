"""The page while real agents start, slow down and die."""

import socket
import threading

from browser.page import LEFT, PageCase
from harness import BIN, fetch_json
from prometheus.fleet import ANALYZER, JOB

NODES = [f"gpu-{number}" for number in range(4)]
HOSTS = [f"{node}.us-central1-a.c.research.internal" for node in NODES]
SHORTEST_WINDOW = "window_s = 30\nstale_after_s = 4\nrecovery_s = 5\n"
SELECT_WORD = """
    const [selector, word] = arguments;
    const text = [...document.querySelector(selector).childNodes].find((node) => node.data?.includes(word));
    const start = text.data.indexOf(word);
    getSelection().setBaseAndExtent(text, start, text, start + word.length);
"""
PAINTED_CELLS_IN_EACH_LINE = """
    const canvas = document.querySelector(".heat canvas");
    const line = (y) => canvas.getContext("2d").getImageData(0, y, canvas.width, 1).data;
    return Array.from({length: canvas.height}, (_, y) => line(y).filter((it, index) => index % 4 === 3 && it).length);
"""


class Live(PageCase):
    def setUp(self):
        self.started = {}
        super().setUp()

    def start(self, name, *command, **options):
        self.started[name] = super().start(name, *command, **options)
        return self.started[name]

    def kill_agent(self, rank):
        """The job goes on, so its timings still need a socket to go to."""
        sink = self.enterContext(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        sink.bind(str(self.dir / "sink"))
        (self.dir / "sink").replace(self.dir / f"{rank}.sock")

        def drain():
            while sink.recv(4096):
                pass

        thread = threading.Thread(target=drain)
        thread.start()
        self.addCleanup(thread.join)
        self.addCleanup(sink.shutdown, socket.SHUT_RD)
        self.started[f"agent-{rank}"].kill()

    def test_verdicts_change_under_a_selection_and_a_cursor(self):
        slow = set()
        self.start_analyzer()
        self.start_agents(HOSTS)
        self.start_job(len(HOSTS), slow_rank=None, also_slow=slow)
        self.visit("fleet", "Every job is healthy")
        self.browser.run(SELECT_WORD, "h1", "job")
        slow.add(1)
        self.see("1 job is losing time")
        self.assertEqual(self.browser.run("return String(getSelection())"), "job")

        self.browser.type("//input[@id='find']", JOB[:3])
        self.browser.press(LEFT)
        for _ in range(2):
            self.wait_for_change("tbody tr")
        field = "const {id, value, selectionStart} = document.activeElement; return [id, value, selectionStart]"
        self.assertEqual(self.browser.run(field), ["find", JOB[:3], 2])

    def test_hosts_with_long_names_fall_silent_one_by_one(self):
        self.start_analyzer(SHORTEST_WINDOW)
        self.start_agents(HOSTS)
        stop_job = self.start_job(len(HOSTS), slow_rank=None)
        self.visit("fleet", "Every job is healthy")
        self.click(f"//td/a[.='{JOB}']")
        self.see("A streak is one bad host")
        with self.subTest("full domain names have labels that differ"):
            self.assertEqual([label for label in self.texts(".heat text") if "gpu-" in label], NODES)

        with self.subTest("a silent host keeps its past in the heat map"):
            self.kill_agent(3)
            self.see(f"No data from {HOSTS[3]}")
            painted = self.browser.run(PAINTED_CELLS_IN_EACH_LINE)
            self.assertEqual(len(painted), len(HOSTS))
            self.assertGreater(painted[3], 0)

        stop_job()
        for rank in range(3):
            self.started[f"agent-{rank}"].kill()
        self.wait_for("the window to pass", lambda: fetch_json(f"{ANALYZER}/api/v1/fleet")["host_count"] == 0, 120)
        with self.subTest("the job's address still shows it"):
            self.see("It was last seen on")
            self.assertEqual([label for label in self.texts(".heat text") if "gpu-" in label][:4], NODES)

        with self.subTest("dead agents are not a new install"):
            self.visit("fleet", "Every agent is silent")
            self.see("last reported on", "silent")
            self.assertIn("laggard-agent check", self.browser.text())

    def test_an_agent_that_sees_no_gpu_gets_advice(self):
        self.start_analyzer()
        flags = [f"--analyzer={ANALYZER}", "--host=blind", "--no-metrics", "--report-interval=1"]
        paths = [f"--{name}={self.dir}/absent" for name in ("nvml-library", "sysfs")]
        self.start("agent", BIN / "laggard-agent", *flags, *paths, f"--timings-socket={self.dir}/timings.sock")
        self.visit("fleet", "No agent sees a GPU")
        self.see(f"laggard-agent check --analyzer {ANALYZER}", "no-gpu")
