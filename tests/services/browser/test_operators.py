"""Two operators, each in a tab, with dialogs that stay open while things change."""

import signal

from browser.page import CONFIRM, ESCAPE, PageCase
from harness import fetch_json
from prometheus.fleet import ANALYZER

HOSTS = [f"node-{number}" for number in range(6)]
ANA, BEN, READER = "ana-0123456789abcdef", "ben-0123456789abcdef", "reader-0123456789"
PORT = 9099


class Operators(PageCase):
    def start_laggard(self, cases, tables=""):
        (self.dir / "operators").write_text(f"{ANA} ana\n{BEN} ben\n")
        access = f"[access]\noperator_tokens_file = '{self.dir}/operators'\n"
        self.analyzer = self.start_analyzer(f"[cases]\nretry_s = 0.2\n{cases}\n{self.webhook(PORT)}{tables}{access}")

    def begin(self, cases="mode = 'approve'", tables="", also_slow=()):
        """Both have case 1, of node-1, before them. Ana's tab is in front."""
        self.start_laggard(cases, tables)
        self.start_agents(HOSTS)
        self.start_job(len(HOSTS), slow_rank=1, also_slow=also_slow)
        self.wait_for("the case", lambda: self.case()["instance"])
        self.ben, self.ana = self.tab(BEN), self.tab(ANA)

    def tab(self, token):
        handle = self.browser.new_tab()
        self.browser.open(f"{ANALYZER}/#case?id=1")
        self.browser.run("sessionStorage.setItem('token', arguments[0])", token)
        self.see("Signed in as")
        self.see("Timeline")
        return handle

    @staticmethod
    def case(number=1):
        return fetch_json(f"{ANALYZER}/api/v1/cases/{number}")

    @staticmethod
    def automation():
        return fetch_json(f"{ANALYZER}/api/v1/automation")

    def expect_refusal(self, *phrases):
        """Sends the open dialog's order, which must not be offered again."""
        self.click(CONFIRM)
        self.wait_for("the refusal", lambda: "Nothing was done" in self.dialog())
        for phrase in phrases:
            self.assertIn(phrase, self.dialog())
        self.assertTrue(self.browser.run("return document.querySelector('dialog button.main').disabled"))
        self.click("//dialog//button[.='Close']")

    def test_a_dismissal_from_before_an_approval_does_not_declare_the_host_repaired(self):
        reports = self.start_receiver(PORT)
        self.begin()
        self.open_dialog("dismiss")
        self.browser.go_to(self.ben)
        shown = self.open_dialog("approve", consent=True)
        self.assertNotRegex(shown, "gcloud|SSD")
        self.click(CONFIRM)
        self.see("is reported to webhook")
        self.assertIn(reports.get()["request_id"], shown)
        self.browser.go_to(self.ana)
        self.expect_refusal("ben: Approved a report")
        self.assertEqual(self.case()["state"], "reported")
        self.assertIn("Declares node-1 repaired", self.open_dialog("dismiss"))

    def test_a_second_approval_does_not_send_a_report_that_may_have_arrived(self):
        reports = self.start_receiver(PORT, status=500)
        self.begin()
        self.open_dialog("approve", consent=True)
        self.browser.go_to(self.ben)
        self.order("approve", consent=True)
        self.see("The provider may have it all the same")
        self.browser.go_to(self.ana)
        self.expect_refusal("ben: Approved a report", "The report failed")
        self.assertIn("An earlier try may have arrived", self.open_dialog("approve"))
        self.assertEqual((reports.qsize(), self.case()["report"]["status"]), (1, "failed"))

    def test_each_hold_and_pause_is_kept_and_the_last_says_what_it_will_send(self):
        reports = self.start_receiver(PORT)
        self.begin()
        for button in ["hold", "pause"]:
            self.open_dialog(button)
            self.browser.go_to(self.ben)
            self.order(button)
            self.browser.go_to(self.ana)
            self.click(CONFIRM)
            self.wait_for("the second order", lambda: not self.dialog())
        self.see("Paused by ana", "stops")
        self.assertIn("Another hold on node-1 stays: number 2, by ana", self.open_dialog("release"))
        self.click(CONFIRM)
        self.see("which is still held")
        self.assertEqual([hold["by"] for hold in self.automation()["holds"]], ["ana"])
        self.order("release")
        self.order("resume")
        self.wait_for("one pause", lambda: "Paused by ben" not in self.browser.text())

        self.assertIn("No report", self.open_dialog("resume"))
        self.browser.go_to(self.ben)
        self.order("approve", consent=True)
        self.browser.go_to(self.ana)
        self.expect_refusal("Sends webhook a report on node-1")
        self.assertIn("Sends webhook a report on node-1", self.open_dialog("resume"))
        self.assertTrue(reports.empty())
        self.click(CONFIRM)
        self.see("is reported to webhook")

    def test_a_dry_runs_dialog_sends_nothing_after_a_restart_and_its_record_outlives_a_dismissal(self):
        reports = self.start_receiver(PORT)
        self.begin(cases="")
        self.assertIn("nothing is sent", self.open_dialog("approve", consent=True))
        self.stop(self.analyzer)
        self.start_laggard("mode = 'approve'")
        self.expect_refusal("the mode is now approve, and was dry-run")
        self.stop(self.analyzer)
        self.start_laggard("")

        self.browser.go_to(self.ben)
        self.see("Mode: dry-run")
        self.order("approve", consent=True)
        self.browser.go_to(self.ana)
        self.order("dismiss")
        self.see("Dismissed.")
        self.see(self.case()["report"]["request_id"])
        self.assertEqual((self.case()["report"]["status"], reports.qsize()), ("dry_run", 0))

    def test_the_dialogs_of_a_test_name_every_host_in_it(self):
        also_slow = set()
        # This scheduler never answers, so a test stays at its first step.
        self.begin("mode = 'approve'\nmax_tries = 100", "[cases.slurm]\nbin_dir = '/nonexistent'\n", also_slow)
        self.assertIn("Cordons node-1 (case 1).", self.open_dialog("test"))
        also_slow.add(4)
        self.wait_for("the second case", lambda: self.case(2))
        self.expect_refusal("node-1 (case 1), node-4 (case 2)")
        self.assertRegex(self.open_dialog("test"), r"(?s)node-4 \(case 2\).*The test will wait")
        self.click(CONFIRM)
        self.browser.go_to(self.ben)
        self.see("Asked for a migration test")
        self.assertIn("Calls off the test of job 4711, for node-1 (case 1), node-4", self.open_dialog("dismiss"))

    def test_a_refused_connection_is_not_shown_as_sent_and_a_tripped_breaker_leaves_the_pause(self):
        self.begin("mode = 'approve'\nmax_tries = 2\nbreaker_suspects = 0")
        self.see("The breaker has stopped automation")
        self.order("approve", consent=True)
        self.browser.go_to(self.ben)
        self.see("The report failed")
        self.assertRegex(self.browser.text(), r"Sent\s+no")
        self.assertEqual(self.automation()["reports_today"], 0)
        self.order("pause")
        self.browser.go_to(self.ana)
        self.order("reset")
        self.assertEqual((self.automation()["breakers"], self.automation()["paused"]["by"]), ({}, "ben"))

    def test_cancel_sends_nothing_and_is_not_offered_once_the_order_has_left(self):
        self.start_laggard("")
        self.browser.open(ANALYZER)
        self.open_dialog("pause", ANA)
        self.click("//dialog//button[.='Cancel']")
        self.open_dialog("pause", ANA)
        self.assertEqual(self.automation()["pauses"], [])
        self.analyzer.send_signal(signal.SIGSTOP)
        try:
            self.click(CONFIRM)
            self.click("//dialog//button[.='Cancel']")
            self.browser.press(ESCAPE)
            self.browser.press(ESCAPE)
            self.assertIn("can no longer be cancelled", self.dialog())
        finally:
            self.analyzer.send_signal(signal.SIGCONT)
        self.see("Paused by ana")

    def test_a_token_is_called_what_it_is_and_its_holder_can_sign_out(self):
        (self.dir / "readers").write_text(READER)
        (self.dir / "operators").write_text(f"{ANA} ana\n")
        files = "".join(f"{role}_tokens_file = '{self.dir}/{role}s'\n" for role in ["reader", "operator"])
        analyzer = self.start_analyzer(f"[access]\n{files}")

        def sign_in(token, text):
            self.browser.type("//input[@name='token']", token)
            self.click("//button[.='Sign in']")
            self.see(text)

        self.browser.open(ANALYZER)
        self.see("Sign in", "sign-in")
        sign_in("a-guess-0123456789", "The token is wrong, or has been replaced")
        sign_in(READER, "Signed in as a reader")
        self.click("//nav/a[.='Report']")
        self.assertIn("straggler", self.save("Save as CSV", "*.csv").read_text())
        shown = self.open_dialog("pause", READER)
        self.assertIn("access.operator_tokens_file", shown)
        self.assertNotIn("operator.token", shown)
        self.click(CONFIRM)
        self.see("The token is a reader's; this needs an operator's token", "refused")
        self.click("//dialog//button[.='Cancel']")
        self.click("//button[@id='sign-out']")
        self.see("This needs a reader's or an operator's token")
        self.assertIsNone(self.browser.run("return sessionStorage.getItem('token')"))

        sign_in(ANA, "Signed in as ana")
        (self.dir / "operators").write_text(f"{BEN} ana\n")
        analyzer.send_signal(signal.SIGHUP)
        self.see("The token is wrong, or has been replaced")
