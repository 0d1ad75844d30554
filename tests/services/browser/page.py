"""What the tests of the page share. With LAGGARD_SCREENSHOTS=DIR, each view is saved there."""

import os
from pathlib import Path

from browser.webdriver import BrowserTest
from prometheus.fleet import FleetTest

CONFIRM = "//dialog//button[contains(@class, 'main')]"


class PageCase(BrowserTest, FleetTest):
    def see(self, text, picture=None):
        self.wait_for(f"{text!r} on the page", lambda: text in self.browser.text())
        if picture and (folder := os.environ.get("LAGGARD_SCREENSHOTS")):
            Path(folder, f"{picture}.png").write_bytes(self.browser.screenshot())

    def click(self, xpath):
        """Tries again if the page redraws between finding and clicking."""
        self.wait_for(xpath, lambda: self.browser.click(xpath))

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
