"""Starts a benchmark again where it can reach the test cluster."""

import subprocess
import sys


def rerun_on_cluster(module):
    again = [sys.executable, "-m", module, *sys.argv[1:]]
    return subprocess.call([sys.executable, "-m", "e2e.cluster", "run", "--", *again])
