"""One rank of a stand-in job: works for WORK_S, meets the others, and tells its host's agent.

Usage: rank.py SOCKET WORK_S. It meets the others by writing a byte and waiting for one.
"""

import itertools
import json
import os
import socket
import sys
import time

path, work_s = sys.argv[1], float(sys.argv[2])
agent = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
for seq in itertools.count():
    time.sleep(work_s)
    start_s = time.time()
    os.write(1, b".")
    if not os.read(0, 1):
        break
    call = {"rank": int(os.environ["RANK"]), "group": "world", "op": "all_reduce", "seq": seq}
    agent.sendto(json.dumps(call | {"start_s": start_s, "duration_s": time.time() - start_s}).encode(), path)
