"""What the kind back end asks of Docker itself. Every command here is one that Docker 20.10 has."""

import contextlib
import json
import os
import subprocess

from e2e.cluster.kind.configuration import BRIDGE, NAME
from e2e.cluster.programs import CommandFailed, call

MTU_OPTION = "com.docker.network.driver.mtu"


def engine():
    """Return what `docker info` says, or None unless a Docker engine answers."""
    with contextlib.suppress(OSError, CommandFailed, subprocess.TimeoutExpired):
        info = json.loads(call("docker", "info", "--format", "{{json .}}", timeout=10))
        # The client describes itself also when it reaches no engine, and Podman's has no such field.
        return info if info.get("ServerVersion") else None
    return None


def endpoint():
    return _inspect("context")["Endpoints"]["docker"]["Host"]


def create_network():
    """Give the cluster a network of its own, on which a container can be given a chosen address."""
    # Docker allows that only if the subnet was named, and it has no other way to say which one is free.
    call("docker", "network", "create", NAME)
    pools = _inspect("network", NAME)["IPAM"]["Config"]
    subnet = next(pool["Subnet"] for pool in pools if ":" not in pool["Subnet"])
    call("docker", "network", "rm", NAME)
    options = [f"--opt=com.docker.network.bridge.name={BRIDGE}"]
    # A new network does not inherit the engine's MTU, which is lowered behind a VPN and on some clouds.
    if mtu := _inspect("network", "bridge")["Options"].get(MTU_OPTION):
        options.append(f"--opt={MTU_OPTION}={mtu}")
    call("docker", "network", "create", f"--subnet={subnet}", *options, NAME)


def remove_cluster():
    """Remove the nodes, their volumes and the network. The kernel drops every route through its bridge."""
    if nodes := _containers("--all"):
        call("docker", "rm", "--force", "--volumes", *nodes)
    if NAME in call("docker", "network", "ls", "--format={{.Name}}").split():
        call("docker", "network", "rm", NAME)


def is_running(container):
    return container in _containers()


def address_of(container):
    return _networks(container)[NAME]["IPAddress"]


def kill(container):
    # Docker refuses to kill a container that has stopped.
    if is_running(container):
        call("docker", "kill", container)


def start(container, address):
    """Start it unless it runs. Docker would give it the lowest free address, which may be another node's."""
    if is_running(container):
        return
    if NAME in _networks(container):
        call("docker", "network", "disconnect", NAME, container)
    call("docker", "network", "connect", f"--ip={address}", NAME, container)
    call("docker", "start", container)


def build_archive(image, context, archive):
    """Build an image into a file, and leave no copy among the user's images."""
    # `kind load` can fail on an image with an attestation. Only buildx knows the flag that turns them off.
    call(
        "docker", "build", "--tag", image, context, env={**os.environ, "BUILDX_NO_DEFAULT_ATTESTATIONS": "1"}
    )
    try:
        call("docker", "save", "--output", archive, image)
    finally:
        call("docker", "rmi", image)


def _containers(*flags):
    label = f"--filter=label=io.x-k8s.kind.cluster={NAME}"
    return call("docker", "ps", *flags, label, "--format={{.Names}}").split()


def _networks(container):
    return _inspect("container", container)["NetworkSettings"]["Networks"]


def _inspect(kind, *name):
    return json.loads(call("docker", kind, "inspect", *name))[0]
