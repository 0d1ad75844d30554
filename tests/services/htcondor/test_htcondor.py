"""Laggard on a real HTCondor pool, as an ordinary user with the rights that the manual gives it."""

import os
import signal
from pathlib import Path

from pool import SCHEDD, Pool
from scheduled import SLOW, SchedulerTest

MACHINES = ["gpu01.test", "gpu02.test", "gpu03.test", "gpu04.test"]
SUSPECT, SPARE = "gpu02.test", "gpu04.test"
IDLE, RUNNING = 1, 2


class HtCondor(SchedulerTest):
    def sleep_on(self, machine, slot, transfer="no"):
        return self.pool.submit(
            f"executable = /bin/sleep\narguments = 3600\nshould_transfer_files = {transfer}\n"
            f'requirements = Machine == "{machine}" && SlotID == {slot}'
        )

    def wait_until_running(self, *jobs):
        self.wait_for(f"{jobs} to run", lambda: all(self.pool.job(job)["JobStatus"] == RUNNING for job in jobs))

    def sleepers_on(self, machine):
        """Their PIDs, known by the scratch folder in their environment."""
        pids = []
        for process in Path("/proc").glob("[0-9]*"):
            try:
                ours = (process / "comm").read_text() == "sleep\n" and (process / "ns/net").samefile(
                    "/proc/self/ns/net"
                )
                if ours and f"={self.dir}/{machine}/execute/".encode() in (process / "environ").read_bytes():
                    pids.append(int(process.name))
            except OSError:
                pass
        return sorted(pids)

    def test_a_parallel_job_is_moved_and_its_neighbours_are_left_alone(self):
        self.pool = pool = Pool(self, MACHINES)
        (self.dir / "secret").write_text("no report gets as far as signing")
        self.start_analyzer(
            f'[cases.webhook]\nurl = "http://127.0.0.1:9"\nsecret_file = "{self.dir}/secret"\n'
            f'[schedulers.htcondor]\nbin_dir = "{self.dir}/bin"\ntimeout_s = 8\n'
        )
        for machine in MACHINES:
            self.start_agent(machine, gpu=machine == SUSPECT)
        self.fabric.slowness[SUSPECT] = SLOW

        # Two jobs share the suspect, one with file transfer and one on the shared file system.
        blocker = self.sleep_on(SPARE, 1)
        neighbours = [self.sleep_on(SUSPECT, 2, transfer) for transfer in ["yes", "no"]]
        self.wait_until_running(blocker, *neighbours)
        arguments = " ".join(self.rank_arguments("train", 3))
        train = pool.submit(
            f"universe = parallel\nmachine_count = 3\nexecutable = /usr/bin/python3\narguments = {arguments}\n"
            "request_memory = 4096\nshould_transfer_files = no\nperiodic_remove = NumShadowStarts > 2"
        )
        self.wait_for("the neighbours' processes", lambda: len(self.sleepers_on(SUSPECT)) == 2)
        pids = self.sleepers_on(SUSPECT)
        self.run_on_gpus(SUSPECT, pids)
        expected = {(f"{SCHEDD}#{job}", 0) for job in [train, *neighbours]}
        self.wait_for("three separate jobs", lambda: self.jobs().keys() == expected)
        self.run_on_gpus(SUSPECT, [])

        case = self.wait_for_suspect(SUSPECT)
        self.assertEqual(case["job"]["id"], f"{SCHEDD}#{train}")
        pool.run("condor_vacate_job", train, user="trainer")
        self.wait_for_case("the second attempt", SUSPECT, lambda case: case["job"]["attempt"] == 1)
        self.expect_manual_step(case, "would set off periodic_remove", f'Machine != "{SUSPECT}"')
        pool.run("condor_qedit", train, "PeriodicRemove", "NumShadowStarts > 5", user="trainer")
        with pool.configured("cm.test", "SYSTEM_PERIODIC_HOLD = JobRunCount > 2", SCHEDD, "-schedd"):
            self.expect_manual_step(case, "would set off SYSTEM_PERIODIC_HOLD", "submit it again")
        pool.run("condor_qedit", train, "ShouldTransferFiles", '"YES"', user="trainer")
        self.expect_manual_step(case, "its sandbox would be lost", "ON_EXIT_OR_EVICT")
        # The default, under which the job works in place on machines of its own file system domain.
        pool.run("condor_qedit", train, "ShouldTransferFiles", '"IF_NEEDED"', user="trainer")
        with pool.configured(SUSPECT, "START = true", SUSPECT, "-startd"):
            self.expect_manual_step(case, "its START does not test LaggardCase", "condor_reconfig")

        schedd = pool.schedd_pid()
        os.kill(schedd, signal.SIGSTOP)
        try:
            self.order(case, "test")
            self.wait_for_problem(SUSPECT, "took over 8s")
        finally:
            os.kill(schedd, signal.SIGCONT)
        self.wait_for_problem(SUSPECT, "0 other machines have room")

        pool.run("condor_rm", blocker, user="trainer")
        self.wait_for_case("the cordon", SUSPECT, lambda case: case["test"]["phase"] not in ["planning", "cordoning"])
        refused, taken = self.sleep_on(SUSPECT, 2), self.sleep_on(MACHINES[0], 2)
        case = self.wait_for_outcome(SUSPECT, "confirmed")
        self.assertEqual((case["test"]["replacements"], case["test"]["moved_job"]["attempt"]), ([SPARE], 2))
        self.expect_to_need_a_person(SUSPECT, f"{SCHEDD}#{neighbours[0]}")
        self.wait_until_running(taken)
        self.assertEqual(pool.job(refused)["JobStatus"], IDLE)
        self.assertEqual(self.sleepers_on(SUSPECT), pids, "the other slots kept running")

        self.dismiss(case)
        self.wait_until_running(refused)
        self.assertEqual(pool.job(train)["NumShadowStarts"], 3)
