"""Environments with old releases of Ray. `python -m tests.ray_versions` installs them."""

import fcntl
import re
import subprocess
import sys
from pathlib import Path

from tests.isolated import online
from tests.paths import CACHE, ROOT

OLDEST_RAY = "2.49.2"
# Pods with these get labels too. The first has no `--labels`, and only the last takes pairs there.
UNSUPPORTED_RAYS = ("2.5.1", "2.9.3", "2.44.1", "2.45.0")


def python_with_ray(version):
    """Return the interpreter of a cached environment that has this Ray and imports this checkout.

    Only root can install it from inside `tests.isolated`; others run this module once first.
    """
    home = CACHE / "ray" / f"{version}-py{sys.version_info.major}.{sys.version_info.minor}"
    python, uv = home / "bin" / "python", Path(sys.executable).with_name("uv")
    home.parent.mkdir(parents=True, exist_ok=True)
    with (home.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        stamp, wanted = home / "complete", ray_requirements(version)
        wanted += ["pytest", "pytest-timeout"] if version == OLDEST_RAY else []
        if not (python.exists() and stamp.exists() and stamp.read_text() == repr(wanted)):
            subprocess.run([uv, "venv", "-q", "--clear", "--python", sys.executable, home], check=True)
            install = [uv, "pip", "install", "-q", "--compile-bytecode", "--python", python]
            subprocess.run(online([*install, *wanted]), check=True)
            stamp.write_text(repr(wanted))
        next(home.glob("lib/*/site-packages")).joinpath("checkout.pth").write_text(
            f"{ROOT}/operator\n{ROOT}\n"
        )
    return str(python)


def ray_requirements(version):
    """What a driver's environment holds: Ray, and the dependencies of the base install."""
    base = re.search(r"^dependencies = \[(.*?)\]$", (ROOT / "pyproject.toml").read_text(), re.M | re.S)
    # Up to Ray 2.49, its command line fails to import under click 8.3 and later.
    pins = ["click<8.3"] if version in (OLDEST_RAY, *UNSUPPORTED_RAYS) else []
    if version in UNSUPPORTED_RAYS:
        # No driver of ours runs there. The earliest need the packages of their time, and do not say so.
        of_their_time = ["pydantic<2", "numpy<2", "protobuf<5", "setuptools<70", "async-timeout"]
        return [f"ray[default]=={version}", *of_their_time, *pins]
    return [f"ray[default]=={version}", *re.findall(r'"(.+?)"', base[1]), *pins]


if __name__ == "__main__":
    for each in (OLDEST_RAY, *UNSUPPORTED_RAYS):
        print(python_with_ray(each))
