"""The first boot."""

from harness import ServiceTest
from system import NAMES, RPMS, shell, unit


class Installing(ServiceTest):
    def test_installing_starts_the_services_and_an_upgrade_restarts_them(self):
        shell("rpm --install --nodeps /packages/*" if RPMS else "apt-get install --yes /packages/*")
        self.assertEqual([unit(name, "SubState") for name in NAMES], ["running"] * 2)
        before = {unit(name, "InvocationID") for name in NAMES}
        shell("rpm --reinstall --nodeps /packages/*" if RPMS else "dpkg --install /packages/*")
        self.assertEqual([unit(name, "SubState") for name in NAMES], ["running"] * 2)
        self.assertFalse(before & {unit(name, "InvocationID") for name in NAMES})
