"""Runs benchmarks, each in a process of its own: `python -m benchmarks [NAME]...`, by default all."""

import ast
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).resolve().parent


def available():
    """The modules of this folder that define `main`."""
    return [
        path.stem
        for path in sorted(FOLDER.glob("[!_]*.py"))
        if any(getattr(node, "name", None) == "main" for node in ast.parse(path.read_text()).body)
    ]


def main(names) -> int:
    known = available()
    if unknown := [name for name in names if name not in known]:
        print(f"no benchmark is named {unknown[0]!r}; choose from {', '.join(known)}", file=sys.stderr)
        return 2
    failed = []
    for name in names or known:
        print(f"\n== {name}", flush=True)
        if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], cwd=FOLDER.parent).returncode:
            failed.append(name)
    print(f"\nFailed, or missed a target: {', '.join(failed)}" if failed else "\nEvery target is met.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
