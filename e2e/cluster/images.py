"""What goes into the images. Each back end has its own way to build and load them."""

import shutil
import sys
from pathlib import Path

from e2e.cluster.programs import digest
from tests.paths import ROOT
from tests.ray_versions import ray_requirements
from tests.raylab import FRUGAL

RAY_DOCKERFILE = Path(__file__).with_name("ray.Dockerfile")
OPERATOR_REPOSITORY = "localhost/rlplacement"
# A dead machine answers nothing, so each check runs into its timeout: about 18 s in all.
FAILURE_DETECTION = {
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_timeout_ms": "4000",
    "RAY_health_check_failure_threshold": "4",
}


def ray_files(version):
    """The text files of a Ray image's build context."""
    variables = "".join(f"ENV {name}={value}\n" for name, value in (FRUGAL | FAILURE_DETECTION).items())
    return {
        "Dockerfile": RAY_DOCKERFILE.read_text() + variables,
        "requirements.txt": "\n".join([*ray_requirements(version), "numpy"]),
    }


def write_ray_context(version, folder):
    for name, text in ray_files(version).items():
        (folder / name).write_text(text)
    shutil.copy(Path(sys.executable).with_name("uv"), folder)


def operator_tag():
    """A tag that changes whenever the image would."""
    sources = (path for path in (ROOT / "operator").rglob("*") if "__pycache__" not in path.parts)
    files = [ROOT / "Dockerfile", ROOT / "requirements" / "operator.txt", *sorted(sources)]
    return "src-" + digest(
        [(str(file.relative_to(ROOT)), file.read_bytes()) for file in files if file.is_file()]
    )
