"""Pods as KubeRay builds them, and what the API server and the kubelet then do with them."""

import os
import re
import subprocess

import jsonpatch

from rlplacement.topology.levels import DEFAULT_LEVELS
from rlplacement.webhook.labels import Node
from rlplacement.webhook.mutations import awaits_labels, mutate_binding, mutate_pod
from tests.unit.webhook.forms import BASH, GENERATED, OVERWRITE, Form

NODE = Node("gpu-1", {"topology.kubernetes.io/zone": "z1", "nvidia.com/gpu.clique": "c1"})
NODE_LABELS = {
    "zone-id": "z1",
    "rack-id": "z1__c1",
    "host-id": "gpu-1",
    "ray.io/availability-zone": "z1",
    "ray.io/gpu-domain": "c1",
}
FLAGS = ["--address=head:6379", "--block", "--num-gpus=4"]

# Reports each call on a descriptor of its own, in one write: the override, then the arguments.
_FAKE_RAY = """#!/bin/sh
line=$RAY_OVERRIDE_LABELS
for word; do line="$line\x1f$word"; done
printf '%s\x1e' "$line" > "/proc/self/fd/$REPORT"
"""


def ray_pod(form=None, *, flags=FLAGS, node_type="worker", labels=None, annotations=None, **spec):
    form = form or Form({})
    pairs = ",".join(f"{key}={value}" for key, value in sorted(form.group_labels.items()))
    generated = "ray start " + "".join(f" {flag} " for flag in flags + [f"--labels={pairs}"] * bool(pairs))
    command, args = form.command, form.args
    own = "".join(f" {word} " for word in command + args)
    if "ray start" not in own and not OVERWRITE.items() <= form.annotations.items():
        command, args = BASH, [(own and f"{own} && ") + f"ulimit -n 65536; {generated}"]
    env = [{"name": name, "value": value} for name, value in {**form.env, GENERATED: generated}.items()]
    container = {
        "name": "ray",
        "image": "rayproject/ray:2.61.0",
        "command": command,
        "args": args,
        "env": env,
    }
    metadata = {
        "generateName": f"job-{node_type}-",
        "labels": {"ray.io/cluster": "job", "ray.io/group": "gpu", "ray.io/node-type": node_type},
    }
    metadata["labels"] |= labels or {}
    if annotations := form.annotations | (annotations or {}):
        metadata["annotations"] = annotations
    containers = [{key: value for key, value in container.items() if value}]
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": metadata,
        "spec": {"containers": containers, **spec},
    }


def pod_running(*command, **form):
    """A pod whose command KubeRay leaves alone."""
    return ray_pod(Form({}, command=list(command), annotations=OVERWRITE, **form))


def verdict_on(pod, node=None, *, steering=True):
    return mutate_pod(pod, node, DEFAULT_LEVELS, steering=steering)


def admitted(pod, node=None, *, steering=True):
    return jsonpatch.apply_patch(pod, list(verdict_on(pod, node, steering=steering).patch))


def bound(pod, node=NODE):
    if not awaits_labels(pod["metadata"]):
        return pod
    binding = {"metadata": {"name": "pod"}, "target": {"name": node.name}}
    patch = mutate_binding(binding, pod["metadata"], node, DEFAULT_LEVELS).patch
    return annotated(pod, jsonpatch.apply_patch(binding, patch)["metadata"]["annotations"])


def annotated(pod, annotations):
    metadata = pod["metadata"]
    return pod | {"metadata": metadata | {"annotations": metadata.get("annotations", {}) | annotations}}


def process_of(pod):
    """The Ray container's command line and variables, with Kubernetes's expansions done."""
    (container,) = (each for each in pod["spec"]["containers"] if each["name"] == "ray")
    env = {}

    def expand(text):
        return re.sub(r"\$\$|\$\(([^)]*)\)", lambda m: "$" if m[1] is None else env.get(m[1], m[0]), text)

    for variable in container.get("env", ()):
        if "valueFrom" in variable:
            key = variable["valueFrom"]["fieldRef"]["fieldPath"].split("'")[1]
            env[variable["name"]] = pod["metadata"].get("annotations", {}).get(key, "")
        else:
            env[variable["name"]] = expand(variable.get("value", ""))
    return [expand(word) for word in container.get("command", []) + container.get("args", [])], env


def install_fake_ray(directory):
    (directory / "ray").write_text(_FAKE_RAY)
    (directory / "ray").chmod(0o755)
    # A login shell sets its own PATH.
    (directory / ".bash_profile").write_text(f"PATH={directory}:$PATH")


def run(pod, directory, *, path="/usr/bin:/bin"):
    """Run the container, and return its exit code and each call of `ray` as (override, arguments)."""
    argv, env = process_of(pod)
    reader, writer = os.pipe()
    env |= {"PATH": f"{directory}:{path}", "HOME": str(directory), "TMPDIR": str(directory)}
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    with subprocess.Popen(
        argv, env=env | {"REPORT": str(writer)}, cwd=directory, pass_fds=[writer], **quiet
    ) as child:
        os.close(writer)
        with os.fdopen(reader, newline="") as report:
            calls = [call.split("\x1f") for call in report.read().split("\x1e")[:-1]]
    return child.returncode, [(override, arguments) for override, *arguments in calls]
