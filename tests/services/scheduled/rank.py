"""One rank of a simulated training job. It passes the timings that the fabric plays to its agent.

It names neither its job nor its attempt, so the agent has to find both. Like a real rank, it fails
when a peer goes.
"""

import contextlib
import os
import socket
import sys

folder, port, group, size = sys.argv[1:]
host = os.environ["MACHINE"]
rank = os.environ.get("RANK") or os.environ["_CONDOR_PROCNO"]
agent = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
with socket.create_connection(("127.0.0.1", int(port))) as fabric:
    fabric.sendall(f"{group} {size} {rank} {host}\n".encode())
    for line in fabric.makefile("rb"):
        with contextlib.suppress(OSError):
            agent.sendto(line, f"{folder}/{host}.sock")
sys.exit(1)
