"""Finds, inspects and kills the processes of one start of the command, on the node where it is called.

A process is known by the variable that it has inherited, so one that has left its parent or its session is
found too. Ray ships this module by value, so it must import nothing of rlplacement.
"""

import contextlib
import ctypes
import os
import re
import resource
import signal
import time
from pathlib import Path
from typing import NamedTuple

import ray  # noqa: F401  # This puts Ray's own copy of psutil on the path.

# isort: split
import psutil

# Ray sets this in its workers. It tells apart the nodes that share a machine, and those from the command.
RAYLET_VARIABLE = "RAY_RAYLET_PID"

_EXIT_SECONDS = 20
_SAMPLE_SECONDS = 2
# An idle Ray worker uses a few hundredths of a core.
_COMPUTING_CORES = 0.2
_MAX_STACK_CHARACTERS = 20_000


class Mark(NamedTuple):
    variable: str
    value: str
    # Whether Ray's workers and their children are meant, or else the command and its children.
    workers: bool


def kill(mark: Mark) -> None:
    """Waits for the processes to exit, since they hold their GPU memory until then."""
    deadline = time.monotonic() + _EXIT_SECONDS
    # A process may start another before it is killed.
    while (found := _find(mark)) and time.monotonic() < deadline:
        _send(found, signal.SIGKILL)
        _wait_for_exit(found, deadline)


def freeze(mark: Mark) -> None:
    _send(_find(mark), signal.SIGSTOP)


def is_computing(mark: Mark) -> bool:
    found = _find(mark)
    for process in found:
        with contextlib.suppress(psutil.Error):
            process.cpu_percent()
    time.sleep(_SAMPLE_SECONDS)
    for process in found:
        with contextlib.suppress(psutil.Error):
            if process.cpu_percent() > 100 * _COMPUTING_CORES or process.status() == psutil.STATUS_DISK_SLEEP:
                return True
    return False


def abort_for_stacks(mark: Mark) -> list[tuple[str, str]]:
    """Ends the Python processes with SIGABRT, on which `faulthandler` prints the stack of every thread.

    Unlike a debugger, this needs no privilege. The command's stacks go straight to its standard error. Those
    of the workers are read from their logs, and returned with the names of the processes.
    """
    found, pythons, filters = _find(mark), [], []
    logs: dict[Path, tuple[str, int]] = {}
    for process in found:
        with contextlib.suppress(psutil.Error, OSError):
            title = " ".join(process.cmdline()).strip()[:80]
            if "python" in Path(process.exe()).name and title != "ray::IDLE":
                pythons.append(process)
                if mark.workers and (log := Path(f"/proc/{process.pid}/fd/2").resolve()).is_file():
                    logs.setdefault(log, (f"{title} (pid {process.pid})", log.stat().st_size))
                # With a limit of exactly 1, Linux writes no core, not even into a pipe.
                hard_limit = process.rlimit(resource.RLIMIT_CORE)[1]
                process.rlimit(resource.RLIMIT_CORE, (1, 1) if hard_limit else (0, 0))
            elif not mark.workers and Path(f"/proc/{process.pid}/fd/0").is_fifo() and not process.children():
                # The stacks may have to pass through it, as in `2>&1 | tee log`.
                filters.append(process)
    # A signal to the whole process may go to another thread, while the main one runs on from where it hung.
    to_thread = getattr(ctypes.CDLL(None), "tgkill", None)
    for process in pythons:
        if not to_thread or to_thread(process.pid, process.pid, signal.SIGABRT) != 0:
            _send([process], signal.SIGABRT)
    _send([*pythons, *filters], signal.SIGCONT)
    deadline = time.monotonic() + _EXIT_SECONDS
    _wait_for_exit(pythons, deadline)
    _wait_for_exit(filters, time.monotonic() + 1)
    # A child that is known only by its parent could not be found again, and older Rays leave it running.
    _send(found, signal.SIGKILL)
    _wait_for_exit(found, deadline)
    return [(title, _read_stacks(log, offset)) for log, (title, offset) in logs.items()]


def _read_stacks(log: Path, offset: int) -> str:
    with log.open(errors="replace") as file:
        file.seek(offset)
        lines = re.findall(
            r"^(?:(?:Current thread|Thread) 0x.*|Stack \(most.*|  File .*)$", file.read(), re.M
        )
    # Without the ids of the threads, ranks that hang in the same place have the same text.
    return re.sub(r" 0x\w+", "", "\n".join(lines))[-_MAX_STACK_CHARACTERS:]


def _find(mark: Mark) -> list[psutil.Process]:
    raylet = os.environ.get(RAYLET_VARIABLE) if mark.workers else None
    found, others = {}, {}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if _has_exited(process):
                continue
            others[process] = {process.ppid(), os.getpgid(process.pid)}
            variables = process.environ()
            if variables.get(mark.variable) == mark.value and variables.get(RAYLET_VARIABLE) == raylet:
                found[process.pid] = process
    # A child that was given an environment of its own is known by its parent or its process group.
    while kin := [each for each, ids in others.items() if each.pid not in found and ids & found.keys()]:
        found |= {each.pid: each for each in kin}
    return list(found.values())


def _send(found: list[psutil.Process], number: int) -> None:
    for process in found:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def _wait_for_exit(found: list[psutil.Process], deadline: float) -> None:
    """psutil's own wait would reap the command, and would wait in vain for zombies that nobody reaps."""
    while not all(map(_has_exited, found)) and time.monotonic() < deadline:
        time.sleep(0.02)


def _has_exited(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.Error:
        return True
