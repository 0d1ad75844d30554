"""The endpoint that the analyzer calls, and every source of credentials.

It checks each signature with botocore's signer, and each request and each answer of its own against
botocore's API models. Calls that moto plays faithfully are passed on to it.
"""

import contextlib
import json
import re
import threading
import traceback
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import botocore.session
from batch import AwsError
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.serialize import create_serializer
from botocore.validate import validate_parameters
from harness import ROOT

REGION = "us-east-1"
SECRET, SESSION = "made-up-secret", "made-up-session"
THROTTLING = {
    "batch": (429, "TooManyRequestsException"),
    "ecs": (400, "ThrottlingException"),
    "ec2": (503, "RequestLimitExceeded"),
    "sagemaker": (400, "ThrottlingException"),
}
EC2_ERROR = "<Response><Errors><Error><Code>{}</Code><Message>{}</Message></Error></Errors></Response>"
EC2_TAKEN = '<ReportInstanceStatusResponse xmlns="http://ec2.amazonaws.com/doc/2016-11-15/"><return>true</return></ReportInstanceStatusResponse>'


def allowed_by(page):
    """The actions of the policy on a page of the manual."""
    policy = re.search(r"```json\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]
    return {action for statement in json.loads(policy)["Statement"] for action in statement["Action"]}


def issue(source):
    """Each source has its own key id, which shows where the analyzer went."""
    return {"AccessKeyId": source, "SecretAccessKey": SECRET, "Token": SESSION, "Expiration": "2100-01-01T00:00:00Z"}


class Front(ThreadingHTTPServer):
    """`model` has a method for each call that is not moto's."""

    def __init__(self, model, moto, allowed):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.model, self.moto, self.allowed = model, moto, allowed
        self.models = {name: botocore.session.get_session().get_service_model(name) for name in THROTTLING}
        self.lock = threading.Lock()
        #: By action: an error to answer with, for as long as it is there.
        self.errors = {}
        self.calls, self.throttled, self.reports, self.violations, self.key = [], set(), [], [], None
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def check_signature(self, path, headers, body):
        form = rf"AWS4-HMAC-SHA256 Credential=([\w-]+)/\d{{8}}/{REGION}/(\w+)/aws4_request, ?SignedHeaders=(\S+), ?Signature=(\w+)"
        self.key, service, names, signature = re.fullmatch(form, headers["Authorization"]).groups()
        assert {"host", "x-amz-date", "x-amz-security-token"} <= set(names.split(";")), names
        assert headers["X-Amz-Security-Token"] == SESSION
        request = AWSRequest("POST", self.url + path, {name: headers[name] for name in names.split(";")}, body)
        request.context["timestamp"] = headers["X-Amz-Date"]
        signer = SigV4Auth(Credentials(self.key, SECRET), service, REGION)
        assert headers["X-Amz-Content-SHA256"] == signer.payload(request)
        assert signature == signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
        return service

    def read_call(self, service, path, headers, body):
        """The call's model and its parameters, if botocore would have sent them the same way."""
        model = self.models[service]
        if service == "ec2":
            form = dict(urllib.parse.parse_qsl(body.decode(), strict_parsing=True))
            operation, parameters = model.operation_model(form["Action"]), ec2_parameters(form)
        else:
            name = headers.get("X-Amz-Target", path).replace("/", ".").split(".")[-1].lower()
            (name,) = (known for known in model.operation_names if known.lower() == name)
            operation, parameters = model.operation_model(name), json.loads(body)
        theirs = create_serializer(model.protocol).serialize_to_request(parameters, operation)
        assert theirs["url_path"] == path, path
        assert all(value.split(";")[0] == headers[name] for name, value in theirs["headers"].items()), theirs
        assert service != "ec2" or theirs["body"] == form, (theirs, form)
        return operation, parameters

    def answer(self, service, path, headers, body):
        operation, parameters = self.read_call(service, path, headers, body)
        name = operation.name
        assert f"{service}:{name}" in self.allowed, f"the manual's policy does not allow {name}"
        if name not in self.throttled:
            self.throttled.add(name)
            raise AwsError(*THROTTLING[service], "Rate exceeded")
        if name in self.errors:
            raise self.errors[name]
        self.calls.append(name)
        if name == "ReportInstanceStatus":
            reasons = operation.input_shape.members["ReasonCodes"].member.enum
            assert set(parameters["ReasonCodes"]) <= set(reasons)
            self.reports.append(parameters)
            return EC2_TAKEN
        if hasattr(self.model, name):
            reply = getattr(self.model, name)(parameters)
            validate_parameters(reply, operation.output_shape)
            return json.dumps(reply)
        reply = self.moto(path, headers, body)
        if name == "DescribeContainerInstances":
            described = json.loads(reply)
            for instance in described["containerInstances"]:
                instance["runningTasksCount"] = len(self.model.tasks_on(instance["containerInstanceArn"]))
            return json.dumps(described)
        return reply


def ec2_parameters(form):
    def values(prefix):
        return [value for key, value in form.items() if re.fullmatch(rf"{prefix}\.\d+", key)]

    if form["Action"] == "DescribeInstances":
        return {"Filters": [{"Name": form[f"Filter.{n}.Name"], "Values": values(f"Filter.{n}.Value")} for n in [1, 2]]}
    listed = {"Instances": values("InstanceId"), "ReasonCodes": values("ReasonCode")}
    return listed | {key: form[key] for key in ["Status", "Description"]}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, text, status=200):
        self.send_response(status)
        self.send_header("Content-Length", str(len(text.encode())))
        # The test stops analyzers in the middle of their calls.
        with contextlib.suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(text.encode())

    def do_PUT(self):
        self.reply("session", 200 if self.path == "/latest/api/token" else 404)

    def do_GET(self):
        roles = "/latest/meta-data/iam/security-credentials/"
        if self.path == "/task-role":
            self.reply(json.dumps(issue("container")))
        elif self.headers["X-aws-ec2-metadata-token"] != "session":
            self.reply("", 401)
        elif self.path == roles:
            self.reply("analyzer")
        else:
            self.reply(json.dumps(issue("instance-metadata") | {"Code": "Success"}))

    def assume_role(self, form):
        fields = issue("web-identity") | {"SessionToken": SESSION}
        inside = "".join(f"<{key}>{value}</{key}>" for key, value in fields.items())
        for tag in ["Credentials", "AssumeRoleWithWebIdentityResult", "AssumeRoleWithWebIdentityResponse"]:
            inside = f"<{tag}>{inside}</{tag}>"
        self.reply(inside, 200 if "WebIdentityToken=made-up-identity" in form else 400)

    def do_POST(self):
        front, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if self.path.startswith("/sts"):
            return self.assume_role(body.decode())
        try:
            with front.lock:
                service = front.check_signature(self.path, self.headers, body)
                text, status = front.answer(service, self.path, self.headers, body), 200
        except AwsError as error:
            status, fault = (
                error.status,
                {"message": str(error)} | ({} if service == "batch" else {"__type": error.code}),
            )
            text = EC2_ERROR.format(error.code, error) if service == "ec2" else json.dumps(fault)
        except Exception:  # noqa: BLE001 - whatever the mock did not expect fails the test
            front.violations.append(traceback.format_exc())
            text, status = json.dumps({"message": front.violations[-1][-450:]}), 400
        self.reply(text, status)
