"""Importing this holds each parallel test process to one core.

Otherwise each runtime in each process starts a thread for each core, and they spend their time waiting for each other.
"""

import os

if worker := os.environ.get("PYTEST_XDIST_WORKER"):
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[int(worker.removeprefix("gw")) % len(cores)]])
