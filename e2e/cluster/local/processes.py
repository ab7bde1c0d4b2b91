"""Daemons that outlive the command that started them, found again through a record on disk."""

import contextlib
import os
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path

from e2e.cluster.layout import STATE
from tests.waiting import wait_until

RECORDS = STATE / "processes"
LOGS = STATE / "logs"


def identity(pid):
    """What tells this process from any that had or will have its id; None if it has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    state, threads, started = fields[0], fields[17], fields[19]
    # The first thread shows as a zombie while the others still hold the ports.
    return None if (state, threads) == ("Z", "1") else f"{pid} {boot} {started}"


@dataclass(frozen=True)
class Process:
    name: str

    @classmethod
    def recorded(cls):
        return [cls(record.name) for record in RECORDS.glob("*")]

    @property
    def pid(self):
        """The process's id, or None unless that id still belongs to the process that we started."""
        with contextlib.suppress(OSError, IndexError):
            record = (RECORDS / self.name).read_text()
            if identity(record.split()[0]) == record:
                return int(record.split()[0])
        return None

    def start(self, *command, env=None):
        """Start it unless it runs."""
        if self.pid:
            return
        for folder in (RECORDS, LOGS):
            folder.mkdir(parents=True, exist_ok=True)
        with (LOGS / f"{self.name}.log").open("a") as log:
            child = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                env=env,
                start_new_session=True,
            )
        (RECORDS / self.name).write_text(identity(child.pid) or "")

    def signal(self, number):
        if pid := self.pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.wait()

    def wait(self):
        wait_until(lambda: self.pid is None, f"{self.name} to end", interval=0.05)

    def wait_for_own_network(self):
        """Wait until a process started under `unshare --net` has left our network namespace."""
        ours = Path("/proc/self/ns/net").readlink()
        wait_until(lambda: Path(f"/proc/{self.pid}/ns/net").readlink() != ours, self.name, interval=0.02)
