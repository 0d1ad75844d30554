"""What the tests of the page share. With LAGGARD_SCREENSHOTS=DIR, each view is saved there."""

import os
from pathlib import Path

from browser.webdriver import BrowserTest
from prometheus.fleet import ANALYZER, FleetTest

CONFIRM = "//dialog//button[contains(@class, 'main')]"
# WebDriver's codes for keys that are no character.
TAB, ENTER, ESCAPE, HOME, LEFT, UP, DOWN = "\ue004", "\ue007", "\ue00c", "\ue011", "\ue012", "\ue013", "\ue015"


class PageCase(BrowserTest, FleetTest):
    def see(self, text, picture=None):
        self.wait_for(f"{text!r} on the page", lambda: text in self.browser.text())
        if picture and (folder := os.environ.get("LAGGARD_SCREENSHOTS")):
            Path(folder, f"{picture}.png").write_bytes(self.browser.screenshot())

    def click(self, xpath):
        """Waits until there is such an element."""
        self.wait_for(xpath, lambda: self.browser.click(xpath))

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((it) => it.textContent)"
        return self.browser.run(script, selector)

    def visit(self, address, text):
        """Loads the page anew, at the part of its address after `#`."""
        self.browser.open("about:blank")
        self.browser.open(f"{ANALYZER}/#{address}")
        self.see(text)

    def request_times_ms(self, path):
        """When the page asked for this path of the API."""
        script = """
            const asked = ({name}) => new URL(name).pathname === `/api/v1/${arguments[0]}`;
            return performance.getEntriesByType("resource").filter(asked).map((it) => it.startTime);
        """
        return self.browser.run(script, path)

    def wait_for_update(self):
        """The page has drawn one answer by the time that it has the next."""
        before = len(self.request_times_ms("fleet"))
        self.wait_for("an update", lambda: len(self.request_times_ms("fleet")) >= before + 2)

    def wait_for_change(self, selector):
        before = self.texts(selector)
        self.wait_for(f"a change of {selector}", lambda: self.texts(selector) != before)

    def save(self, button, pattern):
        """Presses a button that saves a file, and gives the file."""
        self.browser.devtools("Browser.setDownloadBehavior", behavior="allow", downloadPath=str(self.dir / "saved"))
        self.click(f"//button[.='{button}']")
        return self.wait_for(pattern, lambda: list(self.dir.glob(f"saved/{pattern}")))[0]

    def open_dialog(self, button, token=None, consent=False):
        """Gets an order ready to be sent, and gives what its dialog says."""
        self.click(f"//button[@id='{button}']")
        self.wait_for("the preview", lambda: "Finding out" not in self.dialog())
        if token:
            self.browser.type("//dialog//input[@name='token']", token)
        if consent:
            self.click("//dialog//input[@type='checkbox']")
        return self.dialog()

    def dialog(self):
        return self.browser.run("return document.querySelector('dialog')?.innerText ?? ''")

    def order(self, button, token=None, consent=False):
        self.open_dialog(button, token, consent)
        self.click(CONFIRM)
        self.wait_for("the order to be taken", lambda: not self.dialog())

    def webhook(self, port):
        """The table of a provider on a loopback port."""
        (self.dir / "secret").write_text("webhook-secret-0123456789abcdef0123456789")
        return f"[cases.webhook]\nurl = 'http://127.0.0.1:{port}'\nsecret_file = '{self.dir}/secret'\n"


class SharedPageCase(PageCase):
    """For tests that only look: they share one browser, and whatever `prepare` starts."""

    @classmethod
    def setUpClass(cls):
        owner = cls("prepare")
        cls.addClassCleanup(owner.doCleanups)
        PageCase.setUp(owner)
        cls.dir, cls.browser = owner.dir, owner.browser
        owner.prepare()

    def setUp(self):
        self.browser.open("about:blank")
        self.browser.set_zone("UTC")
        self.browser.set_screen(1320, 1000)
        self.browser.complaints()
