"""Headless Chromium, through the few WebDriver calls that the tests need."""

import base64
import json
import os
import shutil
import signal
from contextlib import closing
from http.client import HTTPConnection

from harness import ServiceTest, fetch

DRIVER_PORT = 9515
ELEMENT = "element-6066-11e4-a52e-4f735466cecf"
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--window-size=1320,1000",
    # Every test name is this machine, as after a DNS rebinding, and no other name exists.
    "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
# Control and A, and then no key is held.
SELECT_ALL = "\ue009a\ue000"


class Browser:
    def __init__(self):
        flags = FLAGS + (["--no-sandbox"] if os.geteuid() == 0 else [])
        options = {"binary": shutil.which("chromium"), "args": flags}
        wanted = {"goog:chromeOptions": options, "goog:loggingPrefs": {"browser": "ALL"}}
        self.path = "/session"
        self.path += "/" + self.call("", {"capabilities": {"alwaysMatch": wanted}})["sessionId"]

    def call(self, path, body=None, method=None):
        # On a busy machine, Chromium can take a minute to start.
        with closing(HTTPConnection("127.0.0.1", DRIVER_PORT, timeout=120)) as driver:
            text = None if body is None else json.dumps(body)
            driver.request(method or ("POST" if text else "GET"), self.path + path, text)
            reply = driver.getresponse()
            value = json.load(reply)["value"]
        if reply.status != 200:
            raise OSError(value["message"])
        return value

    def quit(self):
        self.call("", method="DELETE")

    def open(self, url):
        self.call("/url", {"url": url})

    def new_tab(self):
        """Opens a tab, goes to it, and gives its handle."""
        handle = self.call("/window/new", {"type": "tab"})["handle"]
        self.go_to(handle)
        return handle

    def go_to(self, handle):
        self.call("/window", {"handle": handle})

    def press(self, key):
        strokes = [{"type": "keyDown", "value": key}, {"type": "keyUp", "value": key}]
        self.call("/actions", {"actions": [{"type": "key", "id": "keyboard", "actions": strokes}]})

    def write(self, text):
        """Presses each key of `text`, wherever the focus is."""
        for key in text:
            self.press(key)

    def point_at(self, x, y):
        move = {"type": "pointerMove", "x": round(x), "y": round(y)}
        self.call("/actions", {"actions": [{"type": "pointer", "id": "mouse", "actions": [move]}]})

    def devtools(self, command, **parameters):
        return self.call("/goog/cdp/execute", {"cmd": command, "params": parameters})

    def set_zone(self, zone):
        self.devtools("Emulation.setTimezoneOverride", timezoneId=zone)

    def set_screen(self, width, height):
        # As a phone's, the page would widen to hold what overflows, and so hide the overflow.
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.devtools("Emulation.setDeviceMetricsOverride", **size)

    def run(self, script, *arguments):
        """Gives what the script returns, or what that resolves to."""
        return self.call("/execute/sync", {"script": script, "args": arguments})

    def find(self, xpath):
        return "/element/" + self.call("/element", {"using": "xpath", "value": xpath})[ELEMENT]

    def click(self, xpath):
        self.call(self.find(xpath) + "/click", {})
        return True

    def type(self, xpath, text):
        """Types over a field's text. WebDriver's `clear` sends no input event, so an update would undo it."""
        self.call(self.find(xpath) + "/value", {"text": SELECT_ALL + text})

    def text(self):
        return self.run("return document.body.innerText")

    def complaints(self):
        """What the console has been told since the last call."""
        return [entry["message"] for entry in self.call("/se/log", {"type": "browser"})]

    def screenshot(self):
        return base64.b64decode(self.call("/screenshot"))


class BrowserTest(ServiceTest):
    """Gives each test a browser of its own, `self.browser`."""

    def setUp(self):
        super().setUp()
        folders = {"HOME": str(self.dir), "TMPDIR": str(self.dir)}
        driver = self.start("driver", "chromedriver", f"--port={DRIVER_PORT}", env=folders, start_new_session=True)
        self.addCleanup(os.killpg, driver.pid, signal.SIGKILL)
        self.wait_for("the driver", lambda: fetch(f"http://127.0.0.1:{DRIVER_PORT}/status"))
        self.browser = Browser()
        self.addCleanup(self.browser.quit)
