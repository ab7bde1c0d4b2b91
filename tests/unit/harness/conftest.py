import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from e2e.cluster import programs
from e2e.cluster.layout import KUBERNETES_VERSION
from tests.paths import ROOT

ENGINE = {
    "ServerVersion": "20.10.24+dfsg1",
    "OperatingSystem": "Ubuntu 24.04.1 LTS",
    "KernelVersion": os.uname().release,
    "DockerRootDir": "/nonexistent",
    "NCPU": 4,
    "MemTotal": 16 * 2**30,
    "SecurityOptions": ["name=seccomp,profile=builtin"],
    "CgroupDriver": "systemd",
    "CgroupVersion": "2",
    **dict.fromkeys(("MemoryLimit", "PidsLimit", "CPUShares"), True),
}
# Not being root also keeps every test from starting the local back end.
AS_A_USER = """
import os, pathlib, runpy, signal, sys
# A shell starts background jobs with SIGINT ignored, and their children inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.geteuid = lambda: 1000
from e2e.cluster import kind
kind.machine.INOTIFY = pathlib.Path(os.environ["MACHINE"]).parent
"""


class Machine:
    """A user's machine with Docker: the real kind, stand-ins for the rest, and a cache of its own."""

    def __init__(self, folder):
        self.folder, self.bin, self.cluster = folder, folder / "bin", folder / "rlplacement" / "cluster"
        self.bin.mkdir()
        script = folder / "stand_in"
        script.write_text(f"#!{sys.executable} -IS\n" + Path(__file__).with_name("stand_in.py").read_text())
        script.chmod(0o755)
        for name in ("docker", "ip", "sudo", "kubectl", "helm", "go", "micromamba"):
            (self.bin / name).symlink_to(script)
        (self.bin / "kind").symlink_to(programs.kind())
        self._file = folder / "machine.json"
        self._file.write_text("{}")
        self.set(containers={}, networks={"bridge": {}}, images=[], calls=[], fails=None, signal=None)
        self.set(engine=ENGINE, endpoint="unix:///docker.sock", kubernetes=f"v{KUBERNETES_VERSION}")
        self.set(routes=[{"dst": "default", "dev": "eth0"}, {"dst": "192.168.1.0/24", "dev": "eth0"}])

    def __getitem__(self, key):
        return json.loads(self._file.read_text())[key]

    def set(self, **values):
        self._file.write_text(json.dumps(json.loads(self._file.read_text()) | values))

    def python(self, script, *options, **variables):
        env = {"PATH": self.bin, "MACHINE": self._file, "XDG_CACHE_HOME": self.folder, **variables}
        command = [sys.executable, *options, "-c", AS_A_USER + script]
        return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=300)

    def run(self, module, *arguments, options=(), **variables):
        script = f"sys.argv[1:] = {arguments!r}; runpy.run_module({module!r}, run_name='__main__')"
        return self.python(script, *options, **variables)

    def belongings(self):
        """All that a cluster could leave behind."""
        return [*(self[key] for key in ("containers", "networks", "images", "routes")), self.cluster.exists()]


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)
