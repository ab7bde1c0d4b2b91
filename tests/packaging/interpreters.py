"""Finds other Pythons: on the PATH, under pyenv, or else from conda-forge."""

import os
import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

from e2e.cluster import programs

OLDEST = (3, 10)
_DESCRIBE = "import sys; print(sys.implementation.name, sys.version_info.releaselevel, *sys.version_info[:2])"


def oldest():
    return _installed().get(OLDEST) or _from_conda("python-oldest", f"python={OLDEST[0]}.{OLDEST[1]}")


def newest():
    version = max(_installed())
    if version <= sys.version_info[:2] and shutil.which("micromamba"):
        return _from_conda("python-newest", "python")
    return _installed()[version]


def _from_conda(name, package):
    return programs.conda(name, [package]) / "bin" / "python"


@cache
def _installed():
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    # A shim answers only where pyenv has been told to use its version.
    folders = [
        *pyenv.glob("versions/*/bin"),
        *(Path(each) for each in os.get_exec_path() if "shims" not in each),
    ]
    found = {sys.version_info[:2]: Path(sys.executable)}
    for path in (path for folder in folders for path in folder.glob("python3.*")):
        match = re.fullmatch(r"python3\.(\d+)", path.name)
        if match and (version := (3, int(match[1]))) >= OLDEST and version not in found:
            answer = subprocess.run([path, "-c", _DESCRIBE], capture_output=True, text=True, check=False)
            if answer.stdout.split() == ["cpython", "final", *map(str, version)]:
                found[version] = path
    return found
