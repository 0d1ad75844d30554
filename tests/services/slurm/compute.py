"""A strict stand-in, on loopback, for the parts of Compute Engine that filing uses.

It is harsher than Google in one way: it forgets request ids at once, so every report that it accepts counts.
"""

import json
import re
import threading
import uuid
import zlib
from collections import defaultdict, deque
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

ZONE = "/compute/v1/projects/test-project/zones/test-zone"
REPORT = {
    "disruptionSchedule": "IMMEDIATE",
    "faultReasons": [{"behavior": "PERFORMANCE", "description": "straggler node"}],
}
STEPS = {
    "token": ("GET", "/computeMetadata/v1/instance/service-accounts/default/token"),
    "instance": ("GET", f"{ZONE}/instances/([a-z0-9-]+)"),
    "send": ("POST", f"{ZONE}/instances/([a-z0-9-]+)/reportHostAsFaulty"),
    "find": ("GET", f"{ZONE}/operations"),
    "follow": ("GET", f"{ZONE}/operations/([a-z0-9-]+)"),
}
# When a request has arrived, when it has had its effect, and when its answer has left.
MOMENTS = ["arrived", "acted", "answered"]


class Mistake(Exception):
    """A request that Google's documentation does not allow, or that is not safe."""


def require(condition, mistake):
    if not condition:
        raise Mistake(mistake)


def failure(status, reason="backendError"):
    return status, {"error": {"code": status, "message": "Planted.", "errors": [{"reason": reason}]}}


class Compute:
    """`faults[STEP]` holds what happens to that step's next requests: a status, or "hang" for no answer.

    With a "!" after it, the request has its effect first. `hook(step, moment)` hears of each request.
    """

    def __init__(self, test):
        self.faults, self.hook = defaultdict(deque), lambda step, moment: None
        self.reported, self.request_ids, self.mistakes, self.steps = [], [], [], []
        self.operations, self.looked_up, self.generation, self.ending = {}, set(), 0, None
        #: The names that no VM has.
        self.absent = set()
        self.is_token = lambda token: token == "test-token"
        self.lock, self.closing = threading.Lock(), threading.Event()
        compute = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                with suppress(ConnectionError):
                    compute.serve(self)

            do_POST = do_GET

            def log_message(self, *_):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.address = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        for clean_up in [server.server_close, server.shutdown, self.closing.set]:
            test.addCleanup(clean_up)

    def serve(self, request):
        url, length = urlsplit(request.path), int(request.headers.get("Content-Length", 0))
        body = request.rfile.read(length)
        if len(body) < length:
            return
        for step, (method, pattern) in STEPS.items():
            if request.command == method and (match := re.fullmatch(pattern, url.path)):
                break
        else:
            self.mistakes.append(f"no such call: {request.command} {request.path}")
            return self.answer(request, *failure(404, "notFound"))
        with self.lock:
            self.steps.append(step)
            fault = self.faults[step].popleft() if self.faults[step] else ""
            if step == "send":
                self.request_ids.append(dict(parse_qsl(url.query)).get("requestId"))
        # A hook that ends the analyzer on arrival also loses the request.
        if self.hook(step, "arrived"):
            return
        if not fault or fault.endswith("!"):
            try:
                with self.lock:
                    self.authorise(step, request.headers)
                    reply = getattr(self, step)(*match.groups(), dict(parse_qsl(url.query)), request.headers, body)
            except (Mistake, ValueError) as mistake:
                self.mistakes.append(f"{step}: {mistake}")
                reply = failure(400, "invalid")
        self.hook(step, "acted")
        if fault.startswith("hang"):
            self.closing.wait()
            return
        self.answer(request, *(failure(int(fault.rstrip("!"))) if fault else reply))
        self.hook(step, "answered")

    @staticmethod
    def answer(request, status, value):
        body = json.dumps(value).encode()
        request.send_response(status)
        request.send_header("Content-Type", "application/json")
        request.send_header("Content-Length", str(len(body)))
        request.end_headers()
        request.wfile.write(body)

    def authorise(self, step, headers):
        if step == "token":
            require(headers["Metadata-Flavor"] == "Google", "no Metadata-Flavor")
        else:
            scheme, _, token = headers.get("Authorization", "").partition(" ")
            require(scheme == "Bearer" and self.is_token(token), "the wrong token")

    def token(self, *_):
        return 200, {"access_token": "test-token", "expires_in": 3600, "token_type": "Bearer"}

    def instance(self, name, *_):
        if name in self.absent:
            return failure(404, "notFound")
        self.looked_up.add(name)
        place = {"physicalHostTopology": {"host": f"machine-of-{name}"}}
        number = str(2**63 + zlib.crc32(name.encode()) + self.generation)
        kind = {"machineType": "machineTypes/a4-highgpu-8g", "scheduling": {"provisioningModel": "RESERVATION_BOUND"}}
        return 200, {"id": number, "name": name, "status": "RUNNING", "resourceStatus": place, **kind}

    def send(self, name, query, headers, body):
        require(name in self.looked_up, "the instance's id was not checked since the last try")
        self.looked_up.remove(name)
        require(set(query) == {"requestId"} and uuid.UUID(query["requestId"]).int, "no usable requestId")
        require(headers["Content-Type"] == "application/json" and json.loads(body) == REPORT, f"the body {body}")
        self.reported.append(name)
        operation = {"name": f"operation-{len(self.reported)}", "operationType": "reportHostAsFaulty"}
        self.operations[operation["name"]] = {**operation, "clientOperationId": query["requestId"], "status": "PENDING"}
        return 200, dict(self.operations[operation["name"]])

    def find(self, query, *_):
        wanted = re.fullmatch(r'clientOperationId = "(.+)"', query.get("filter", ""))
        require(wanted, f"the query {query}")
        items = [dict(item) for item in self.operations.values() if item["clientOperationId"] == wanted[1]]
        return 200, {"kind": "compute#operationList", **({"items": items} if items else {})}

    def follow(self, name, *_):
        require(name in self.operations, f"there is no {name}")
        operation = self.operations[name]
        operation["status"] = "RUNNING" if operation["status"] == "PENDING" else "DONE"
        if operation["status"] == "DONE" and self.ending:
            operation["error"] = {"errors": [{"code": self.ending, "message": "Planted."}]}
        return 200, dict(operation)

    def once(self, step, moment, action):
        """Does something at one moment of the next such step. Gives an event that is set after that."""
        done = threading.Event()

        def hook(*now):
            if now == (step, moment) and not done.is_set():
                lost = action()
                done.set()
                return lost

        self.hook = hook
        return done
