"""Stand-ins for a Slack incoming webhook and PagerDuty's Events API v2, written from their references.

Each refuses what the reference forbids, and also what the service would silently cut or drop.
"""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

Json = dict[str, Any]


class Refusal(Exception):
    pass


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Refusal(reason)


def is_url(text: str) -> bool:
    return re.fullmatch(r"https?://[\w.~:/?#&=%+-]+", text, re.ASCII) is not None


class Receiver:
    """Listens on loopback, and keeps the bodies that it has `accepted` and why it has `refused` others."""

    path: str
    success: tuple[int, str, str]

    def __init__(self) -> None:
        self.accepted: list[Json] = []
        self.refused: list[str] = []
        answer = self.answer

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                body = self.rfile.read(int(self.headers["Content-Length"]))
                status, kind, text = answer(self.path, self.headers["Content-Type"], body)
                self.send_response(status)
                self.send_header("Content-Type", kind)
                self.end_headers()
                self.wfile.write(text.encode())

            def log_message(self, *_: Any) -> None:
                pass

        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server.server_port}{self.path}"
        threading.Thread(target=self.server.serve_forever, args=(0.05,)).start()

    def close(self) -> None:
        self.server.shutdown()
        self.server.server_close()

    def answer(self, path: str, kind: str, body: bytes) -> tuple[int, str, str]:
        try:
            require(path == self.path, f"no such path: {path}")
            require(kind == "application/json", f"not JSON: {kind}")
            message = json.loads(body.decode())
            self.check(message, len(body))
        except (Refusal, LookupError, TypeError, ValueError) as error:
            self.refused.append(repr(error))
            return 400, "text/plain", repr(error)
        self.accepted.append(message)
        return self.success

    def check(self, message: Json, size_bytes: int) -> None:
        raise NotImplementedError


class Slack(Receiver):
    """https://api.slack.com/reference/messaging/attachments"""

    path = "/services/T0/B0/secret"
    success = (200, "text/html", "ok")

    def check(self, message: Json, size_bytes: int) -> None:
        require(message.get("text") or message.get("attachments"), "no_text")
        require(len(message["attachments"]) <= 100, "too_many_attachments")
        for attachment in message["attachments"]:
            require(attachment["fallback"], "no fallback")
            require(re.fullmatch("good|warning|danger|#[0-9A-Fa-f]{6}", attachment["color"]), "color")
            require(set(attachment["mrkdwn_in"]) <= {"pretext", "text", "fields"}, "mrkdwn_in")
            require(is_url(attachment["title_link"]), "title_link")
            for field, limit in {"title": 1024, "footer": 300, "text": 40_000, "fallback": 40_000}.items():
                text = attachment.get(field, "")
                require(len(text) <= limit, f"{field} is too long")
                require(not re.search("&(?!amp;|lt;|gt;)", text), f"{field} has a bare ampersand")
                require(not re.search("[<>]", re.sub("<[^<>\n]+>", "", text)), f"{field} has a bare bracket")


class PagerDuty(Receiver):
    """https://developer.pagerduty.com/docs/events-api-v2/trigger-events/"""

    path = "/v2/enqueue"
    success = (202, "application/json", '{"status": "success", "message": "Event processed"}')
    routing_key = "0123456789abcdef" * 2

    def __init__(self) -> None:
        self.open_keys: set[str] = set()
        super().__init__()

    def check(self, message: Json, size_bytes: int) -> None:
        require(size_bytes <= 512_000, "the event is too large")
        require(message["routing_key"] == self.routing_key, "routing_key")
        key, payload = message["dedup_key"], message["payload"]
        require(0 < len(key) <= 255, "dedup_key")
        require(0 < len(payload["summary"].strip()) and len(payload["summary"]) <= 1024, "summary")
        require(payload["source"].strip(), "source")
        require(payload["severity"] in ("critical", "error", "warning", "info"), "severity")
        require(all(is_url(link["href"]) for link in message["links"]), "links")
        require(is_url(message["client_url"]), "client_url")
        if message["event_action"] == "trigger":
            self.open_keys.add(key)
        else:
            require(message["event_action"] == "resolve", "event_action")
            require(key in self.open_keys, "no such alert is open")
            self.open_keys.remove(key)
