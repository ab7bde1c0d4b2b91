"""The CPU time and the memory of a process together with its descendants."""

import contextlib
import os
import re
from pathlib import Path

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")


def _statistics():
    """By process id, the fields of /proc/PID/stat from the third on."""
    found = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        # A process may end at any moment.
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            found[int(stat.parent.name)] = stat.read_text().rpartition(")")[2].split()
    return found


def _descendants(pid, statistics):
    found, generation = set(), {pid}
    while generation := {child for child, fields in statistics.items() if int(fields[1]) in generation}:
        found |= generation
    return found


def cpu_seconds(pid):
    """Descendants that have ended count too, as the kernel adds their time to their parent's."""
    statistics = _statistics()
    ticks = (sum(map(int, statistics[each][11:15])) for each in {pid} | _descendants(pid, statistics))
    return sum(ticks) / _TICKS_PER_SECOND


class PeakMemory:
    """A process's own peak, plus the most that its descendants held at any `sample`.

    Descendants count by their proportional set size, since they share pages with each other and with it.
    """

    def __init__(self, pid):
        self._pid, self._descendants_kib = pid, 0

    def sample(self):
        now = sum(map(_pss_kib, _descendants(self._pid, _statistics())))
        self._descendants_kib = max(self._descendants_kib, now)

    @property
    def mib(self):
        return (_read_kib(f"/proc/{self._pid}/status", "VmHWM") + self._descendants_kib) / 1024


def _pss_kib(pid):
    try:
        return _read_kib(f"/proc/{pid}/smaps_rollup", "Pss")
    except (FileNotFoundError, ProcessLookupError):
        return 0


def _read_kib(path, field):
    return int(re.search(rf"^{field}:\s+(\d+) kB", Path(path).read_text(), re.M)[1])
