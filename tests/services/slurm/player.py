"""Plays simulated timings of many jobs into real agents, where no scheduler is needed.

Usage: player.py DIR ATTEMPT JOBS, where JOBS is JSON: each job's hosts. Those called bad-* are slow.
"""

import json
import socket
import sys
import time
from collections import defaultdict
from random import Random

folder, attempt, jobs = sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3])
random, agents = Random(attempt), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
work_s = {host: 0.4 if host.startswith("bad-") else 0.25 for hosts in jobs.values() for host in hosts}
step_s, first_s = max(work_s.values()) + 0.02, time.time()

for seq in range(10_000):
    end_s, lines = first_s + (seq + 1) * step_s, defaultdict(list)
    for job, hosts in jobs.items():
        for rank, host in enumerate(hosts):
            start_s = end_s - step_s + work_s[host] + random.uniform(0, 0.004)
            who = {"job": job, "attempt": attempt, "rank": rank, "group": job, "group_size": len(hosts)}
            call = {"op": "all_reduce", "seq": seq, "start_s": start_s, "duration_s": end_s - start_s}
            lines[host].append(json.dumps({**who, **call}))
    time.sleep(max(0, end_s - time.time()))
    for host, batch in lines.items():
        agents.sendto("\n".join(batch).encode(), f"{folder}/{host}.sock")
