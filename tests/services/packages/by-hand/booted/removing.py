"""The last test."""

from pathlib import Path

from harness import ServiceTest
from system import NAMES, RPMS, shell, unit


class Removing(ServiceTest):
    def test_removing_stops_the_services_and_keeps_their_state(self):
        self.assertEqual([unit(name, "SubState") for name in NAMES], ["running"] * 2)
        shell(("rpm --erase " if RPMS else "apt-get purge --yes ") + " ".join(NAMES))
        for name in NAMES:
            self.assertEqual((unit(name, "LoadState"), unit(name, "SubState")), ("not-found", "dead"))
            self.assertTrue(Path("/var/lib", name).is_dir())
