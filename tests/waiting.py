"""Tests wait for a condition, and never for a fixed time."""

import time


def wait_until(check, what, *, timeout=180, interval=0.2, retry=()):
    """Return the first true value of `check()`. Exceptions of the types in `retry` count as not yet."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            if last := check():
                return last
        except retry as error:
            last = error
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}; last saw {last!r}")
        time.sleep(interval)
