"""Python runs this at start-up in the test cluster's Ray pods, to make them take turns.

A raylet gives its agents a fixed time to start. When a dozen pods start at once on two cores, none is in
time, and all crash and start again.
"""

import contextlib
import fcntl
import os
import socket
import sys
import threading
import time
from pathlib import Path

# The checkout is the same folder in every pod, so locks on it hold across them.
TURNS = (Path(__file__), Path(__file__).parent)
STARTED = Path("/tmp/ray/ray_current_cluster")
LONGEST_TURN_SECONDS = 30


def take_turn():
    while True:
        for path in TURNS:
            turn = os.open(path, os.O_RDONLY)
            try:
                fcntl.flock(turn, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(turn)
            else:
                return turn
        time.sleep(0.1)


def end_turn_once_started(turn):
    end = time.monotonic() + LONGEST_TURN_SECONDS
    while not STARTED.exists() and time.monotonic() < end:
        time.sleep(0.1)
    os.close(turn)


def await_head(address):
    """KubeRay's init container would otherwise import Ray again and again while the head starts."""
    host, _, port = address.rpartition(":")
    for _ in range(120):
        with contextlib.suppress(OSError), socket.create_connection((host, int(port)), timeout=1):
            return
        time.sleep(0.5)


match [Path(sys.argv[0]).name, *sys.argv[1:]]:
    case ["ray", "start", *flags] if "--head" not in flags:
        threading.Thread(target=end_turn_once_started, args=(take_turn(),), daemon=True).start()
    case ["ray", "health-check", "--address", address]:
        await_head(address)
