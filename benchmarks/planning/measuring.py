"""Times a call, and reports a ratio against its target."""

import gc
import time
from typing import Any, NamedTuple


class Timing(NamedTuple):
    wall: float
    cpu: float
    result: Any


def timed(call):
    # The operator's planning processes set this threshold, which spares them most collections.
    gc.set_threshold(500_000)
    gc.collect()
    wall, cpu = time.perf_counter(), time.process_time()
    result = call()
    return Timing(time.perf_counter() - wall, time.process_time() - cpu, result)


def meets(what, value, most):
    print(f"{what}: {value:.3g} (target: at most {most:g}) {'ok' if value <= most else 'MISSED'}")
    return value <= most
