"""Stands where an agent would, and keeps the lines that the PyTorch hook sends."""

import json
import socket
import threading


class Listener:
    def __init__(self, path):
        self.lines = []
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(str(path))
        self.thread = threading.Thread(target=self.receive, daemon=True)
        self.thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        """Reads what has been sent so far, and stops."""
        self.socket.sendto(b"", self.socket.getsockname())
        self.thread.join()
        self.socket.close()

    def receive(self):
        while datagram := self.socket.recv(1 << 20):
            self.lines += map(json.loads, datagram.splitlines())

    def calls(self, rank):
        return [line for line in self.lines if line["rank"] == rank and "duration_s" in line]

    def notes(self, rank):
        return [line for line in self.lines if line["rank"] == rank and "hook" in line]
