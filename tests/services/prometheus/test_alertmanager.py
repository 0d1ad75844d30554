"""The shipped receivers and templates, on Debian's Alertmanager, against stand-ins for Slack and PagerDuty."""

import html
import re
import shutil
import unicodedata
from datetime import datetime, timezone
from urllib.parse import parse_qsl

from harness import ROOT, ServiceTest, fetch
from prometheus.receivers import PagerDuty, Slack

ALERTMANAGER = "http://127.0.0.1:9093"
PAGE, RUNBOOK = "https://laggard.example/", "https://wiki.example/laggard/runbook"
HOSTILE_NAMES = [
    "<!channel>",
    "<!subteam^S123> <#C123>",
    "<@U123>",
    "@here @everyone",
    "<http://x|y>",
    "x|y> <http://x",
    "http://x.example www.x.example mailto:x :fire:",
    "&lt;!channel&gt;",
    "` *bold* ```",
    "a\nResolved:\r\n> b\u2028c\u202ed\x1b",
    "a&id=b#c %41+é",
    '{{ .Status }} $1 "a": {b: c}',
    "@" * 255,
]
LONG_NAMES = ["n" * 100_000, "<@😀> " * 20_000]


def alert(name, severity, summary, runbook_url="docs/runbook.md#section", **labels):
    return {
        "labels": {"alertname": name, "severity": severity, **labels},
        "annotations": {"summary": summary, "runbook_url": runbook_url},
        "startsAt": "2020-01-01T00:00:00Z",
    }


def straggler(host):
    return alert("LaggardStraggler", "warning", f"{host} slows job 7 by 12%.", cluster="c", job_id="7", host=host)


def named_everywhere(name):
    labels = dict.fromkeys(("cluster", "job_id", "host", "instance_id"), name)
    return alert(name, "critical", f"{name} is slow.", f"https://elsewhere.example/{name}#{name}", **labels)


def strings(value, field=""):
    """Every string in a JSON value, with the name of its field."""
    if isinstance(value, str):
        yield field, value
    elif isinstance(value, dict):
        for name, each in value.items():
            yield from strings(each, name)
    elif isinstance(value, list):
        for each in value:
            yield from strings(each, field)


def view(url):
    """What the page makes of a link."""
    name, _, query = url.removeprefix(f"{PAGE}#").partition("?")
    return name, dict(parse_qsl(query))


class Notifications(ServiceTest):
    def setUp(self):
        super().setUp()
        self.slack, self.pagerduty = Slack(), PagerDuty()
        self.addCleanup(self.slack.close)
        self.addCleanup(self.pagerduty.close)
        shutil.copytree(ROOT / "dashboards/alertmanager", self.dir, dirs_exist_ok=True)
        (self.dir / "slack-webhook-url").write_text(f"{self.slack.url}\n")
        (self.dir / "pagerduty-routing-key").write_text(f"{PagerDuty.routing_key}\n")
        path = self.dir / "alertmanager.yml"
        config = path.read_text()
        for shipped, here in {
            "/etc/prometheus/secrets": str(self.dir),
            "https://events.pagerduty.com/v2/enqueue": self.pagerduty.url,
            "group_wait: 30s": "group_wait: 500ms",
            "group_interval: 5m": "group_interval: 1s",
        }.items():
            self.assertIn(shipped, config)
            config = config.replace(shipped, here)
        path.write_text(config)
        flags = [f"--config.file={path}", f"--storage.path={self.dir}/data", "--cluster.listen-address="]
        self.start("alertmanager", "prometheus-alertmanager", *flags, "--web.listen-address=127.0.0.1:9093")
        self.wait_for("Alertmanager", lambda: fetch(f"{ALERTMANAGER}/-/ready"), 20)

    def send(self, alerts, messages, events=0, resolved=False):
        """Posts alerts, and returns the Slack messages and PagerDuty events that they cause, so many of each."""
        self.slack.accepted.clear()
        self.pagerduty.accepted.clear()
        end = {"endsAt": datetime.now(timezone.utc).isoformat()} if resolved else {}
        fetch(f"{ALERTMANAGER}/api/v2/alerts", [each | end for each in alerts])

        def arrived():
            self.assertEqual(self.slack.refused + self.pagerduty.refused, [])
            return len(self.slack.accepted) >= messages and len(self.pagerduty.accepted) >= events

        self.wait_for("notifications", arrived, 20)
        self.assertEqual((len(self.slack.accepted), len(self.pagerduty.accepted)), (messages, events))
        return list(self.slack.accepted), list(self.pagerduty.accepted)

    def send_to_slack(self, alerts, resolved=False):
        (message,), _ = self.send(alerts, 1, resolved=resolved)
        return message["attachments"][0]

    def assert_only_text(self, body):
        """Nothing in any field can mention, link or format, apart from the links that the templates add."""
        self.assertFalse(body.get("link_names"))
        ours = rf"(?:{re.escape(PAGE)}(?:#[\w?=&;%+.~-]+)?|{re.escape(RUNBOOK)})"
        for field, text in strings(body):
            if field in ("title_link", "client_url", "href"):
                self.assertRegex(text, rf"\A{ours}\Z")
                continue
            if field in ("text", "firing", "resolved") and text not in ("", "Laggard", "Runbook"):
                listed = re.fullmatch(rf"(?:<{ours}\|Runbook>\n)?`([^`]+)`(?: <{ours}\|Host>)?", text)
                self.assertTrue(listed, f"{field} is not one alert in one span of code: {text[:500]!r}")
                text = listed[1]
            self.assertNotRegex(text, r"[<>&@`]|:\S|www\.", field)
            self.assertFalse({unicodedata.category(it) for it in text} & {"Cc", "Cf", "Zl", "Zp"}, (field, text))
            self.assertLessEqual(len(text), 1024, field)

    def test_a_jobs_suspects_share_a_slack_message_and_page_no_one(self):
        suspects = [straggler(f"node-{number}") for number in range(7)]
        lines = [
            f"`node-{number} slows job 7 by 12%.` <{PAGE}#host?cluster=c&amp;host=node-{number}|Host>"
            for number in range(7)
        ]
        runbook = f"<{RUNBOOK}#section|Runbook>"

        shown = self.send_to_slack(suspects)
        self.assertEqual((shown["title"], shown["color"]), ("LaggardStraggler, job 7, cluster c", "warning"))
        self.assertEqual(shown["title_link"], f"{PAGE}#job?cluster=c&id=7")
        self.assertEqual(shown["fallback"], "node-0 slows job 7 by 12%. And 6 more. Cluster c")
        self.assertEqual(shown["text"].split("\n"), [runbook, *lines[:5], "And 2 more."])

        shown = self.send_to_slack(suspects[:5], resolved=True)
        self.assertEqual(shown["fallback"], "node-5 slows job 7 by 12%. And 1 more. Cluster c")
        self.assertEqual(shown["text"].split("\n"), [runbook, *lines[5:], "Resolved:", *lines[:5]])

        shown = self.send_to_slack(suspects[5:], resolved=True)
        self.assertEqual((shown["title"], shown["color"]), ("Resolved: LaggardStraggler, job 7, cluster c", "good"))
        self.assertEqual(self.pagerduty.open_keys, set())

    def test_each_critical_alert_opens_and_resolves_its_own_incident(self):
        hung = [alert("LaggardJobHung", "critical", "Job 7 hangs.", cluster=it, job_id="7") for it in "ab"]
        down = alert("LaggardDetectorNotRunning", "critical", "No analyzer is judging jobs.")

        messages, events = self.send([*hung, down], 3, 3)
        self.assertEqual({it["attachments"][0]["color"] for it in messages}, {"danger"})
        self.assertEqual({it["payload"]["severity"] for it in events}, {"critical"})
        self.assertEqual(len(self.pagerduty.open_keys), 3)
        by_source = {it["payload"]["source"]: it for it in events}
        for source, summary, page in [
            ("a", "Job 7 hangs. Cluster a", f"{PAGE}#job?cluster=a&id=7"),
            ("laggard", "No analyzer is judging jobs.", PAGE),
        ]:
            self.assertEqual(by_source[source]["payload"]["summary"], summary)
            self.assertEqual([link["href"] for link in by_source[source]["links"]], [page, f"{RUNBOOK}#section"])

        self.send([hung[0], down], 2, 2, resolved=True)
        self.assertEqual(self.pagerduty.open_keys, {by_source["b"]["dedup_key"]})

    def test_hostile_names_stay_text_and_their_links_lead_to_them(self):
        alerts = [named_everywhere(name) for name in HOSTILE_NAMES]
        jobs = [("job", {"cluster": name, "id": name}) for name in HOSTILE_NAMES]
        hosts = [("host", {"cluster": name, "host": name}) for name in HOSTILE_NAMES]
        for resolved in (False, True):
            messages, events = self.send(alerts, len(alerts), len(alerts), resolved)
            for body in messages + events:
                self.assert_only_text(body)
            shown = [message["attachments"][0] for message in messages]
            self.assertIn("`‹!channel› is slow.`", "".join(it["text"] for it in shown))
            self.assertCountEqual([view(it["title_link"]) for it in shown], jobs)
            self.assertCountEqual([view(it["links"][0]["href"]) for it in events], jobs)
            links = [re.search(r"<([^<]+)\|Host>", it["text"])[1] for it in shown]
            self.assertCountEqual([view(html.unescape(link)) for link in links], hosts)

    def test_very_long_names_are_cut_and_link_to_the_fleet(self):
        alerts = [named_everywhere(name) for name in LONG_NAMES]
        for resolved in (False, True):
            messages, events = self.send(alerts, len(alerts), len(alerts), resolved)
            for body in messages + events:
                self.assert_only_text(body)
            self.assertEqual({it["client_url"] for it in events}, {PAGE})
            self.assertIn(f"`{'n' * 100}… is slow.`", "".join(it["attachments"][0]["text"] for it in messages))
