"""The packaged analyzer moves an HTCondor job, with each way to authenticate that the manual gives."""

import shutil
import unittest
from pathlib import Path

import pool
from system import UnitTest, manual, shell

MACHINES = ["gpu01.test", "gpu02.test", "gpu03.test", "gpu04.test"]
SUSPECT = MACHINES[1]
pool.CHROOT = Path("/")
pool.COMMON += """
SEC_DEFAULT_AUTHENTICATION_METHODS = FS, IDTOKENS
SEC_PASSWORD_DIRECTORY = /etc/condor/passwords.d
TRUST_DOMAIN = test
"""


class Pool(pool.Pool):
    """In this system itself, whose own configuration becomes the manager's."""

    def _mount(self, machines):
        names = ["localhost", "head-node", "cm.test", *machines]
        Path("/etc/hosts").write_text("".join(f"127.0.0.1 {name}\n" for name in names))
        shell(f"ln -sf {self.dir}/cm.test/config /etc/condor/condor_config; id trainer || useradd trainer")


@unittest.skipUnless(shutil.which("condor_master"), "Debian 12 has no HTCondor")
class HtCondor(UnitTest):
    def setUp(self):
        super().setUp()
        self.pool = Pool(self, MACHINES)
        self.start_agents(MACHINES, slow=SUSPECT)
        # Keeps the last machine free until the job has the others.
        blocker = self.pool.submit(
            "executable = /bin/sleep\narguments = 3600\nshould_transfer_files = no\n"
            f'requirements = Machine == "{MACHINES[3]}" && SlotID == 1'
        )
        self.wait_for("the blocker", lambda: self.pool.job(blocker)["JobStatus"] == 2)
        self.pool.submit(
            "universe = parallel\nmachine_count = 3\nexecutable = /usr/bin/python3\nrequest_memory = 4096\n"
            f"arguments = {' '.join(self.rank_arguments('world', 3))}\nshould_transfer_files = no"
        )
        self.start_analyzer("[schedulers.htcondor]\n")
        case = self.wait_for_suspect(SUSPECT)
        self.pool.run("condor_rm", blocker, user="trainer")
        # The pool lets anyone read, so only the first change needs the analyzer to say who it is.
        self.order(case, "test")
        self.wait_for_problem(SUSPECT, "-set LaggardCase = 1` failed")

    def expect_cordon_and_move(self):
        self.expect_move(SUSPECT, spare=MACHINES[3])
        cordoned = self.pool.ads("condor_status", "-constraint", "LaggardCase =!= undefined")
        self.assertEqual({ad["Machine"] for ad in cordoned}, {SUSPECT})

    def test_a_token_needs_no_change_to_the_unit(self):
        self.addCleanup(shutil.rmtree, "/etc/laggard/tokens.d")
        shell(f"cd {self.dir}\n" + manual("htcondor.md", "condor_token_create"))
        self.expect_cordon_and_move()

    def test_fs_authentication_works_with_the_drop_in(self):
        shell(manual("htcondor.md", "htcondor-fs.conf"))
        self.expect_cordon_and_move()
