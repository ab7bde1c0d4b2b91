"""Runs in the job's image as its pod starts. It checks the image, and tells its Python of the client.

PYTHONPATH is not enough: launch scripts overwrite it, and Python runs start-up hooks only from site folders.
"""

import contextlib
import re
import site
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

# What a job imports. The planner's and the importer's libraries are not among them.
OLDEST = {"python": (3, 10), "click": (8, 1), "pydantic": (2, 7), "pyyaml": (6,), "ray": (2, 49)}


def _version(name: str) -> str:
    try:
        return sys.version.split()[0] if name == "python" else metadata.version(name)
    except metadata.PackageNotFoundError:
        return "none"


def main() -> None:
    """Prints the PYTHONUSERBASE to set, if no folder of the image can be written to."""
    for name, oldest in OLDEST.items():
        if tuple(map(int, re.findall(r"\d+", found := _version(name)))) < oldest:
            wanted = ".".join(map(str, oldest))
            sys.exit(f"rlplacement needs {name} {wanted} or later, and this image's python3 has {found}")
    copy = Path(__file__).parents[2]
    text = "\n".join([str(copy), *(hooks.read_text() for hooks in copy.glob("*.pth")), ""])
    own = site.getsitepackages()[0]
    user_bases = {own: ""}
    if site.ENABLE_USER_SITE:
        user_bases[site.getusersitepackages()] = ""
        # Another base would hide the packages that the image has in its own.
        if not Path(site.getusersitepackages()).is_dir():
            base = str(copy / "user")
            user_bases[sysconfig.get_path("purelib", "posix_user", {"userbase": base})] = base
    for folder, user_base in user_bases.items():
        with contextlib.suppress(OSError):
            Path(folder).mkdir(parents=True, exist_ok=True)
            Path(folder, "rlplacement-client.pth").write_text(text)
            print(user_base)
            return
    sys.exit(f"rlplacement can't add a file to {own}: run the pod as the owner of that folder")


if __name__ == "__main__":
    main()
