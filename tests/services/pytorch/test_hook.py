"""What the hook sends, and that a job is the same with it. One variable turns it on, with no launcher."""

import itertools
import socket
import sys
from pathlib import Path

import packaged
from harness import ROOT, ServiceTest

sys.path.append(str(ROOT / "tests/gpu"))

from lines import Listener

# Rank 1 is 0.3 s late for each call. A busy machine may take some of that away.
WAITED_S = 0.15
MARK_BYTES = 4 * 777
# The first PyTorch that can play each scene.
SCENES = {
    "each_call": (1, 4),
    "overlapped": (1, 4),
    "in_background": (1, 4),
    "ddp": (1, 4),
    "nothing_is_kept": (1, 4),
    "communication_hook": (1, 11),
    "static_graph": (1, 11),
    "derived_group": (2, 0),
    "compiled_ddp": (2, 0),
    "compiled_step": (2, 4),
}


class Hook(ServiceTest):
    def play(self, name, scenes, **env):
        """Gives what both ranks printed."""
        command = [packaged.installed() / "python", Path(__file__).with_name("scenes.py"), *scenes]
        env |= {**packaged.CLEAN, "STORE": str(self.dir / name), "LAGGARD_TIMINGS_SOCKET": str(self.dir / "socket")}
        env |= {"TORCHINDUCTOR_CACHE_DIR": str(self.dir / "cache")}
        ranks = [self.start(f"{name}-{rank}", *command, env={**env, "RANK": str(rank)}) for rank in range(2)]
        self.wait_for("the job to end", lambda: all(rank.poll() is not None for rank in ranks), 400)
        printed = [(self.dir / f"{name}-{rank}.log").read_text() for rank in range(2)]
        self.assertEqual([rank.returncode for rank in ranks], [0, 0], printed)
        return [line for text in printed for line in text.splitlines() if line.startswith(("gave", "laggard"))]

    def test_every_wait_is_timed_and_results_are_the_same_to_the_bit(self):
        scenes = [name for name, first in SCENES.items() if packaged.torch_version() >= first]
        if unplayed := set(SCENES) - set(scenes):
            print(f"PyTorch {packaged.torch_version()} cannot play {unplayed}", file=sys.stderr)
        with Listener(self.dir / "socket") as listener:
            without = self.play("without", scenes)
            self.assertEqual(listener.lines, [])
            self.assertEqual(self.play("with", scenes, LAGGARD_HOOK="1"), without)

        marks = itertools.accumulate(call["bytes"] == MARK_BYTES for call in listener.calls(0))
        waits, counts = {name: [] for name in scenes}, dict.fromkeys(scenes, 0)
        for mark, call in zip(marks, listener.calls(0)):
            if call["bytes"] != MARK_BYTES:
                counts[scenes[mark - 1]] += 1
                waits[scenes[mark - 1]] += [call["op"]] * (call["duration_s"] > WAITED_S)
        kinds = ["all_reduce", "all_reduce", "broadcast", "reduce", "all_gather", "gather", "scatter", "recv"]
        self.assertEqual(waits["each_call"], [*kinds, "barrier"])
        self.assertEqual((counts["overlapped"], waits["overlapped"], counts["in_background"]), (1, [], 0))
        for name in {"ddp", "communication_hook", "static_graph", "compiled_ddp", "compiled_step"} & set(scenes):
            # In the first step, either rank may be the later to have compiled or started its worker.
            self.assertIn(waits[name].count("all_reduce"), [2, 3], name)
        notes = listener.notes(0)
        self.assertEqual([note for note in notes if "untimed" in note], [])
        self.assertGreater(sum(note.get("loader_s", 0) for note in notes), 0)
        for rank in range(2):
            streams = {}
            for call in listener.calls(rank):
                streams.setdefault((call["group"], call["op"]), []).append(call["seq"])
            self.assertTrue(all(seqs == list(range(1, len(seqs) + 1)) for seqs in streams.values()), streams)

    def test_neither_an_agent_that_takes_nothing_nor_a_bug_stops_the_job(self):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as deaf:
            deaf.bind(str(self.dir / "socket"))
            printed = self.play("job", ["many_calls", "each_call", "broken_hook"], LAGGARD_HOOK="1")
        self.assertEqual(printed[2], "laggard: the hook has turned itself off: ValueError('a bug')")
        self.assertEqual(printed[1].replace("each_call", "broken_hook"), printed[3])
