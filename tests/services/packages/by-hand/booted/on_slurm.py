"""The packaged analyzer moves a Slurm job through sudo, set up as the manual says."""

import shutil
from pathlib import Path

from slurm import cluster
from system import UnitTest, manual, shell

NODES = ["gpu01", "gpu02", "gpu03", "gpu04"]
cluster.SETTINGS = cluster.SETTINGS.replace("SlurmUser=root", "SlurmUser=slurm")


class Slurm(UnitTest):
    def test_sudo_is_refused_without_the_drop_in_and_moves_a_job_with_it(self):
        folder = self.dir / "slurm"
        folder.mkdir()
        shutil.chown(folder, "slurm")
        Path("/etc/slurm/slurm.conf").symlink_to(folder / "slurm.conf")
        # Jobs get no cgroups here. 22.05 cannot turn the plugin off, but leaves that of v1 unused.
        plugin = "cgroup/v1" if "22.05" in shell("slurmd -V") else "disabled"
        (folder / "cgroup.conf").write_text(f"CgroupPlugin={plugin}\n")
        # Slurm resolves no name on a machine whose only address is 127.0.0.1.
        shell("ip address add 127.0.0.2/8 dev lo")
        slurm = cluster.Cluster(self, {"train": NODES})
        self.start_agents(NODES, slow="gpu02")
        rank = " ".join(self.rank_arguments("world", 3))
        (self.dir / "task").write_text(f"MACHINE=$SLURMD_NODENAME RANK=$SLURM_PROCID exec python3 {rank}\n")
        slurm.submit("train", 3, ["sh", self.dir / "task"])

        shell(manual("slurm.md", "/etc/sudoers.d"))
        self.start_analyzer('[cases.slurm]\nbin_dir = "/etc/laggard/slurm"\n')
        self.wait_for_problem("gpu02", '"no new privileges" flag is set')

        shell(manual("slurm.md", "sudo.conf"))
        self.order(self.wait_for_suspect("gpu02"), "test")
        case = self.expect_move("gpu02", spare="gpu04")
        self.assertEqual(slurm.node("gpu02"), ("drained", f"straggler: laggard case {case['id']}"))
        self.dismiss(case)
        self.wait_for("the node to resume", lambda: slurm.node("gpu02")[0] == "idle")
