"""Images with no Docker and no registry: a Debian base from mmdebstrap, the rest from Dockerfiles."""

import contextlib
import shutil
import tempfile
from pathlib import Path

from e2e.cluster import images, programs
from e2e.cluster.layout import RAY_VERSIONS, ray_image
from e2e.cluster.programs import cached, call
from tests.isolated import online
from tests.paths import CACHE

BASE_IMAGE = "localhost/base:test"
PAUSE_IMAGE = "localhost/pause:test"
BASE_PACKAGES = "python3,python3-venv,ca-certificates,procps,wget,libstdc++6"
# A containerd root with the images unpacked. Every node's disk starts as a copy.
SEED = CACHE / "seed"
STORE = CACHE / "buildah"
TRUSTED = "/etc/ssl/certs/ca-certificates.crt"

UNPACK = """
containerd --root "$0" --state "$1/state" --address "$1/socket" --config "$1/config.toml" &
until ctr --address "$1/socket" version; do kill -0 $!; sleep 0.2; done
for archive in "$1"/*.tar; do ctr --address "$1/socket" -n k8s.io images import "$archive"; done
kill $! && wait
"""


def seed():
    inputs = (BASE_PACKAGES, [images.ray_files(version) for version in RAY_VERSIONS])
    cached(SEED.name, inputs, _make_seed)


@contextlib.contextmanager
def operator_archive(image, source):
    with programs.locked("operator-image"), _scratch() as folder:
        _base()
        _build(image, source, "--layers")
        _save(image, folder / "operator.tar")
        yield folder / "operator.tar"


@contextlib.contextmanager
def program_archive(image, binary):
    with _scratch() as folder:
        _wrap(image, binary, '["/program"]')
        _save(image, folder / "program.tar")
        _buildah("rmi", image)
        yield folder / "program.tar"


def _make_seed(folder):
    with _scratch() as scratch:
        _base()
        for version in RAY_VERSIONS:
            with _scratch() as context:
                images.write_ray_context(version, context)
                _build(ray_image(version), context)
        _wrap(PAUSE_IMAGE, shutil.which("catatonit"), '["/program", "-P"]')
        for index, image in enumerate([*map(ray_image, RAY_VERSIONS), PAUSE_IMAGE]):
            _save(image, scratch / f"{index}.tar")
            _buildah("rmi", image)
        (scratch / "config.toml").write_text(
            'version = 2\ndisabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]'
        )
        call("unshare", "--net", "--mount", "--pid", "--fork", "sh", "-ec", UNPACK, folder, scratch)


def _base():
    def make(folder):
        folder.mkdir()
        # This machine's own sources, where it has Debian's, since it may reach no others.
        sources = [path for path in [Path("/etc/apt/sources.list.d/debian.sources")] if path.exists()]
        options = ["-q", "--variant=essential", f"--include={BASE_PACKAGES}"]
        call(*online(["mmdebstrap", *options, "bookworm", folder / "root.tar", *sources]))
        container = _buildah("from", "scratch").strip()
        _buildah("add", container, folder / "root.tar", "/")
        _buildah("config", "--env", "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", container)
        _buildah("commit", "--rm", container, BASE_IMAGE)
        (folder / "root.tar").unlink()

    cached(STORE.name, BASE_PACKAGES, make)


def _wrap(image, program, entrypoint):
    with _scratch() as context:
        shutil.copy(program, context / "program")
        (context / "Dockerfile").write_text(f"FROM scratch\nCOPY program /program\nENTRYPOINT {entrypoint}\n")
        _build(image, context)


def _build(image, context, *options):
    isolation = ["--pull-never", "--isolation=chroot", "--network=host"]
    # The build trusts what this machine trusts, in case a proxy stands before the package registries.
    trust = [f"--volume={TRUSTED}:{TRUSTED}:ro"]
    _buildah("bud", *isolation, *trust, f"--build-arg=BASE={BASE_IMAGE}", *options, "-t", image, context)


def _save(image, archive):
    _buildah("push", image, f"docker-archive:{archive}:{image}")


def _buildah(*arguments):
    store = ["--root", STORE / "images", "--runroot", STORE / "run", "--storage-driver=overlay"]
    # Mounts of its own, so that a build that is killed leaves none behind.
    return call(*online(["unshare", "--mount", "buildah", *store, *arguments]))


@contextlib.contextmanager
def _scratch():
    with tempfile.TemporaryDirectory(prefix="rlplacement-") as folder:
        yield Path(folder)
