"""Choose the back end, and list all that the machine lacks: `python -m e2e.cluster.backends demo|tests`.

make runs this before there is a .venv, so it and all that it imports use only the standard library.
"""

import functools
import importlib.util
import os
import sys

from e2e.cluster import kind, local, programs
from e2e.cluster.layout import STATE
from e2e.cluster.programs import CommandFailed, MissingPrerequisite
from tests.paths import ROOT

BACKENDS = {"local": local, "kind": kind}
BACKEND_VARIABLE = "RLPLACEMENT_TEST_BACKEND"
COMPLETE = STATE / "complete"
OLDEST_PYTHON = (3, 11)


@functools.cache
def backend():
    """The one whose cluster exists, or the one that the user names, or `local` wherever that can run."""
    if sys.platform != "linux":
        raise MissingPrerequisite("the test cluster needs Linux, as its images hold programs of this machine")
    existing = "local" if local.is_running() else "kind" if kind.has_state() else None
    name = os.environ.get(BACKEND_VARIABLE) or existing or ("kind" if any(local.obstacles()) else "local")
    if name not in BACKENDS:
        raise MissingPrerequisite(f"{BACKEND_VARIABLE} is {name!r}; it must be local or kind")
    # The two share a folder, and the other's cluster could never be stopped once that was gone.
    if existing not in (None, name):
        raise MissingPrerequisite(
            f"a {existing} cluster exists: run `make cluster-down` without {BACKEND_VARIABLE} first"
        )
    os.environ[BACKEND_VARIABLE] = name
    return BACKENDS[name]


def is_up():
    return COMPLETE.exists() and backend().is_running()


def check(*, for_tests):
    """Raise with everything that is missing. This builds, installs and changes nothing."""
    missing = [
        *_missing_in_python(),
        *programs.not_on_path("micromamba", "go"),
        *backend().missing(for_tests=for_tests, is_up=is_up()),
    ]
    if not missing:
        return
    lines = [f"the {os.environ[BACKEND_VARIABLE]} cluster needs:", *(f"  - {each}" for each in missing)]
    if backend() is kind and (obstacles := list(local.obstacles())):
        lines.append(f"The local back end needs no Docker, but here it lacks: {'; '.join(obstacles)}.")
    raise MissingPrerequisite("\n".join(lines))


def _missing_in_python():
    if sys.version_info < OLDEST_PYTHON:
        wanted = ".".join(map(str, OLDEST_PYTHON))
        yield f"Python {wanted} or later (`make PYTHON=python{wanted}`): this is {sys.version.split()[0]}"
    if not (ROOT / ".venv/bin/uv").exists() and not importlib.util.find_spec("ensurepip"):
        yield "Python's ensurepip module, which makes .venv (the package python3-venv)"


if __name__ == "__main__":
    try:
        check(for_tests=sys.argv[1:] != ["demo"])
    except (MissingPrerequisite, CommandFailed) as error:
        sys.exit(f"error: {error}")
