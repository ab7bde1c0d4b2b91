"""Copies the package into the folder that is given."""

import shutil
import sys
from pathlib import Path

from rlplacement.client_copy import ACTIVATE, IN_RAY_JOB
from rlplacement.version import __version__

# verl finds its plugins in packages' metadata, of which the operator's image has none for this package.
_METADATA = {
    "METADATA": f"Metadata-Version: 2.1\nName: rlplacement\nVersion: {__version__}\n",
    "entry_points.txt": "[verl.plugins]\nrlplacement = rlplacement.frameworks.verl_plugin\n",
}


def copy_client(folder: Path) -> None:
    here = Path(__file__).parent
    # Kubernetes may run an init container twice.
    shutil.copytree(here.parent, folder / "rlplacement", dirs_exist_ok=True)
    # The start-up hooks of the frameworks' adapters lie beside the package.
    for file in (here / ACTIVATE, here / IN_RAY_JOB, *here.parents[1].glob("rlplacement_*.pth")):
        shutil.copy(file, folder)
    (metadata := folder / f"rlplacement-{__version__}.dist-info").mkdir(exist_ok=True)
    for name, text in _METADATA.items():
        (metadata / name).write_text(text)


if __name__ == "__main__":
    copy_client(Path(sys.argv[1]))
