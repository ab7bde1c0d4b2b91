"""`python -m tests.frameworks [pytest arguments]`: these tests, in a cached environment of their own.

The frameworks pin versions that the project's environment must not. PyPI's torch comes with
gigabytes of CUDA, so the CPU build is conda-forge's.
"""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.isolated import online
from tests.paths import CACHE, ROOT

HERE = Path(__file__).parent
CONDA_PACKAGES = ["python=3.12", "pytorch=2.9.1=cpu_generic*"]
REQUIREMENTS = HERE / "requirements.txt"


def install(python, *arguments):
    uv = Path(sys.executable).with_name("uv")
    command = [uv, "pip", "install", "-q", "--python", python, *arguments]
    subprocess.run(online(command), check=True)


def build(home):
    if not shutil.which("micromamba"):
        sys.exit("The framework tests need micromamba for the CPU build of torch: install it on the PATH.")
    print(f"Installing the frameworks in {home}", file=sys.stderr)
    shutil.rmtree(home, ignore_errors=True)
    create = ["micromamba", "create", "-q", "-y", "-p", home, "--override-channels", "-c", "conda-forge"]
    subprocess.run(online([*create, *CONDA_PACKAGES]), check=True)
    # With no dependencies: the frameworks' own would bring in training engines that need a GPU.
    install(home / "bin" / "python", "--no-deps", "--compile-bytecode", "-r", REQUIREMENTS)
    # verl's wheel ships a top-level `tests` package, which would hide ours.
    for stray in home.glob("lib/python3.*/site-packages/tests"):
        shutil.rmtree(stray)
    (home / "complete").touch()


def environment():
    key = hashlib.sha256(f"{CONDA_PACKAGES}{REQUIREMENTS.read_text()}".encode()).hexdigest()[:12]
    home = CACHE / "frameworks" / key
    python, checkout = home / "bin" / "python", home / "checkout"
    home.parent.mkdir(parents=True, exist_ok=True)
    with (home.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (home / "complete").exists():
            build(home)
        # A real install, since verl finds the plugin by its entry point.
        wanted = f"{ROOT}\n{(ROOT / 'pyproject.toml').read_text()}"
        if not checkout.exists() or checkout.read_text() != wanted:
            install(python, "--reinstall-package", "rlplacement", "-c", REQUIREMENTS, "-e", ROOT)
            checkout.write_text(wanted)
    return python


if __name__ == "__main__":
    pytest = [environment(), "-m", "pytest", "-o", f"testpaths={HERE}", *sys.argv[1:]]
    os.chdir(ROOT)
    os.execv(sys.executable, [sys.executable, "-m", "tests.isolated", *pytest])
