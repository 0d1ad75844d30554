"""The hook's GPU path, against a stand-in for `torch.cuda` that has no way to synchronise."""

import json
import os
import sys
import unittest
from types import SimpleNamespace
from unittest import mock

from harness import ROOT

sys.path.append(str(ROOT / "python"))

from laggard_hook.collectives import Collectives
from laggard_hook.recorder import MAX_UNSENT_CALLS, Recorder, Stream
from laggard_hook.reporter import Reporter


class Gpu:
    """Work is queued until `queued_ms`, and has run until `run_ms`."""

    def __init__(self):
        self.queued_ms, self.run_ms, self.stream, self.device = 0.0, -1.0, "compute", None
        self.is_capturing, self.events = False, 0
        gpu = self

        class Event:
            def __init__(self, enable_timing):
                assert enable_timing
                gpu.events += 1

            def record(self, stream):
                assert not gpu.is_capturing and stream == gpu.stream
                self.ms = gpu.queued_ms

            def query(self):
                assert not gpu.is_capturing and gpu.device == 3
                return self.ms <= gpu.run_ms

            def elapsed_time(self, other):
                assert self.query() and other.query()
                return other.ms - self.ms

        class CUDAGraph:
            def capture_begin(self):
                gpu.is_capturing = True

            def capture_end(self):
                gpu.is_capturing = False

        self.Event, self.CUDAGraph = Event, CUDAGraph

    def current_stream(self, _):
        return self.stream

    def is_current_stream_capturing(self):
        return self.is_capturing

    def set_device(self, index):
        self.device = index


class Tensor:
    def __init__(self, kind="cuda", index=3):
        self.device = SimpleNamespace(type=kind, index=index)

    def numel(self):
        return 8

    def element_size(self):
        return 2


class GpuPath(unittest.TestCase):
    def setUp(self):
        self.gpu, self.sent, self.stream = Gpu(), [], Stream("{", '"op":"all_reduce"')
        self.torch = SimpleNamespace(cuda=self.gpu, Tensor=Tensor, _utils=None)
        self.recorder = Recorder(self.torch)
        self.enterContext(mock.patch("laggard_hook.recorder.say"))
        self.enterContext(mock.patch.dict(os.environ, LAGGARD_RUN_DIR=""))
        with mock.patch("threading.Thread"), mock.patch("atexit.register"):
            self.reporter = Reporter(self.recorder, "{", 1, 2)
        self.addCleanup(self.reporter.socket.close)
        self.addCleanup(self.reporter.urgent.close)
        self.reporter.send = lambda _, agents, lines: self.sent.extend(map(json.loads, lines.splitlines()))
        self.calls = Collectives(
            self.torch, self.recorder, SimpleNamespace(stream=lambda *_: self.stream, new_cache=dict), []
        )

    def queue(self, milliseconds):
        self.gpu.queued_ms += milliseconds

    def call(self, compute_ms, call_ms):
        """As NCCL makes a blocking call: on the current stream, with nothing to wait for."""
        self.queue(compute_ms)
        issue = self.calls.issuing("all_reduce", "allreduce", lambda *_: self.queue(call_ms))
        issue(None, [Tensor()], SimpleNamespace(asyncOp=False))

    def report(self, run_ms):
        self.gpu.run_ms = run_ms
        self.sent.clear()
        self.reporter.report()
        return [line for line in self.sent if "seq" in line]

    def test_times_are_the_gpus_and_come_once_it_has_run(self):
        self.call(100, 5)
        self.call(200, 7)
        self.assertEqual(self.report(50), [])
        (first,) = self.report(200)
        (second,) = self.report(400)
        self.assertEqual([first["duration_s"], second["duration_s"]], [0.005, 0.007])
        self.assertAlmostEqual(second["start_s"] - first["start_s"], 0.205, places=5)

    def test_a_rank_is_in_the_call_that_its_gpu_has_come_to(self):
        for _ in range(3):
            self.call(100, 10)
        self.assertEqual(self.report(50) + self.report(50), [])
        self.assertEqual([(it["seq"], "duration_s" in it) for it in self.report(215)], [(1, True)])
        self.assertEqual([(it["seq"], "duration_s" in it) for it in self.report(215)], [(2, False)])

    def test_a_batch_of_sends_and_receives_is_one_wait(self):
        work = object()
        self.calls.starting_batch(lambda: None)()
        for op in ["send", "recv"]:
            self.calls.issuing(op, op, lambda *_: None)(None, [Tensor()], 0, 0)
        self.calls.ending_batch(lambda: work)()
        self.queue(50)
        self.calls.waiting(lambda _: self.queue(20))(work)
        self.assertEqual([line["duration_s"] for line in self.report(100)], [0, 0.02])

    def test_no_event_is_touched_while_a_graph_is_captured(self):
        self.call(100, 5)
        graph = self.gpu.CUDAGraph()
        graph.capture_begin()
        self.call(1, 1)
        self.assertEqual(self.report(1000), [])
        self.assertEqual(self.sent[0]["untimed"], "unseen_calls")
        graph.capture_end()
        self.assertEqual([line["seq"] for line in self.report(1000)], [1])
        self.assertTrue(self.recorder.is_on)

    def test_calls_on_another_stream_are_said_to_overlap(self):
        for stream, overlaps in [("compute", False), ("all-gather", True)]:
            self.gpu.stream = stream
            self.call(1, 1)
            self.report(0)
            self.assertEqual(self.sent[0]["overlaps"], overlaps)

    def test_memory_is_bounded(self):
        for _ in range(100):
            self.call(1, 1)
            self.report(self.gpu.queued_ms)
        self.assertLess(self.gpu.events, 5)
        for _ in range(MAX_UNSENT_CALLS + 10):
            self.call(1, 1)
        self.assertEqual(len(self.recorder.finished), MAX_UNSENT_CALLS)

    def test_a_second_gpu_or_another_kind_of_device_turns_it_off(self):
        for other in [Tensor(index=4), Tensor("xpu")]:
            recorder = Recorder(self.torch)
            self.assertEqual([recorder.can_time(Tensor()), recorder.can_time(other)], [True, False])
