"""Install the programs that the test cluster is made of, once, under the user's cache folder."""

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from e2e.cluster.layout import KUBERNETES_VERSION
from tests.isolated import online
from tests.paths import CACHE

CLIENTS = (f"kubernetes-client={KUBERNETES_VERSION}", "kubernetes-helm=4.2")
SERVERS = (
    f"kubernetes-server={KUBERNETES_VERSION}",
    f"kubernetes-node={KUBERNETES_VERSION}",
    "etcd",
    "cni-plugins",
)
ADVICE_FOR = {
    "micromamba": "it fetches kubectl, helm and Kubernetes (https://mamba.readthedocs.io)",
    "go": "it fetches and builds KubeRay and Kueue (https://go.dev/dl)",
    "ip": "it adds the tests' routes to the pods (the package iproute2)",
    "apt-get": "without it, put Prometheus's promtool on the PATH",
}
# Leaving out the debug data shortens builds that take many minutes, and so does a higher GOGC.
GO_FLAGS = ("-gcflags=all=-dwarf=false", "-ldflags=-s -w")
DEBIAN_PACKAGE_OF = {
    "buildah": "buildah",
    "catatonit": "catatonit",
    "conntrack": "conntrack",
    "containerd": "containerd",
    "ip": "iproute2",
    "iptables": "iptables",
    "mmdebstrap": "mmdebstrap",
    "nft": "nftables",
    "openssl": "openssl",
    "runc": "runc",
}


class MissingPrerequisite(Exception):
    """Something that the user has to install."""


@dataclass(frozen=True)
class GoProgram:
    """A release of another project's program. Without a registry to pull its image from, it is built."""

    module: str
    version: str
    # The main package's folder in the module.
    package: str = ""
    published_image: str = ""

    @property
    def name(self):
        return Path(self.module, self.package).name

    def binary(self):
        target = f"{Path(self.module, self.package)}@{self.version}"

        def make(folder):
            go("install", *GO_FLAGS, target, GOBIN=str(folder), CGO_ENABLED="0", GOGC="400")

        return cached(f"{self.name}-{self.version}", target, make) / self.name

    def source(self):
        """Return the module's folder, which has its CRDs and roles."""
        return Path(json.loads(go("mod", "download", "-json", f"{self.module}@{self.version}"))["Dir"])


def say(text):
    print(f"[cluster] {text}", file=sys.stderr, flush=True)


def call(*command, **options):
    """Run a command and return its output; on failure, raise with all that it printed."""
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, **options)
    if done.returncode:
        raise CommandFailed(
            f"`{' '.join(words)[:500]}` exited with {done.returncode}:\n{done.stdout}{done.stderr}"
        )
    return done.stdout


class CommandFailed(RuntimeError):
    pass


def digest(*inputs):
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]


@contextlib.contextmanager
def locked(name):
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{name}.lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def cached(name, inputs, make):
    """Return the folder that `make(folder)` fills, made again if `inputs` changed or it was cut short."""
    folder, stamp = CACHE / name, CACHE / f"{name}.stamp"
    with locked(name):
        if not (folder.exists() and stamp.exists() and stamp.read_text() == digest(inputs)):
            say(f"installing {name} in {folder}")
            stamp.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            make(folder)
            stamp.write_text(digest(inputs))
    return folder


def not_on_path(*names):
    return [f"`{name}` on the PATH: {ADVICE_FOR[name]}" for name in names if not shutil.which(name)]


def need(program):
    if missing := not_on_path(program):
        raise MissingPrerequisite(f"this needs {missing[0]}")


def conda(name, packages):
    def make(folder):
        need("micromamba")
        call(*online(["micromamba", "create", "-q", "-y", "-p", folder, "-c", "conda-forge", *packages]))

    return cached(name, packages, make)


def client(name):
    """Return the path of `kubectl` or `helm`: the pinned one, or without micromamba the user's own."""
    if not shutil.which("micromamba") and (own := shutil.which(name)):
        return Path(own)
    return conda("clients", CLIENTS) / "bin" / name


def servers():
    return conda("servers", SERVERS)


def coredns():
    # Apart from the servers, whose libraries it conflicts with.
    return conda("dns", ("coredns",)) / "bin" / "coredns"


def kind():
    # The release that has a node image for KUBERNETES_VERSION.
    return conda("kind", ("kubernetes-kind=0.31.0",)) / "bin" / "kind"


def actionlint():
    """With shellcheck beside it, which it runs on the workflows' scripts."""
    return conda("actionlint", ("actionlint=1.7.12", "shellcheck")) / "bin" / "actionlint"


def promtool():
    """Return the user's own, or Debian's. That is only unpacked, since installing it starts a server."""
    if own := shutil.which("promtool"):
        return Path(own)

    def make(folder):
        need("apt-get")
        subprocess.run(online(["apt-get", "update", "-qq"]), capture_output=True)
        # It has a package of its own from Debian 13 on.
        package = "promtool" if call("apt-cache", "search", "--names-only", "^promtool$") else "prometheus"
        folder.mkdir()
        call(*online(["apt-get", "download", package]), cwd=folder)
        call("dpkg-deb", "--extract", *folder.glob("*.deb"), folder)

    return cached("promtool", "debian", make) / "usr/bin/promtool"


def go(*arguments, **variables):
    need("go")
    return call(*online(["go", *arguments]), env={**os.environ, **variables}, cwd=CACHE)


def missing_debian_packages():
    return sorted(package for program, package in DEBIAN_PACKAGE_OF.items() if not shutil.which(program))


def install_debian_packages():
    missing = missing_debian_packages()
    if not missing:
        return
    say(f"installing {' '.join(missing)}")
    quiet = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
    # One broken third-party source fails the update; the install then says whether that matters.
    subprocess.run(online(["apt-get", "update", "-qq"]), env=quiet, capture_output=True)
    call(*online(["apt-get", "install", "-y", "-qq", *missing]), env=quiet)
