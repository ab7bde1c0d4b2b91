"""`rlplacement import`.

reading      sorts the command's words, and has the importer read the files that they name
user_job     reads a RayJob or a pod template of the user's
whole_job    with `--image`: gathers what the modules below need, and lists the objects to apply
pod_command  the command that runs a script in a pod, and the files that it needs there
pod_sizes    the GPUs, CPUs and memory of pods that fit the nodes
new_job      a plain RayJob for a script
additions    what rlplacement adds to a RayJob, be it that one or the user's
installed    the operator's image and account, and whether the nodes need a ComputeDomain
comments     writes comments into YAML
"""

import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlplacement.cli.files.placements import is_object_name, manifest
from rlplacement.cli.importing.comments import commented
from rlplacement.cli.importing.reading import read_request
from rlplacement.cli.kubectl import Kubectl
from rlplacement.cli.messages import BadInput
from rlplacement.cli.output import write_data


def run(
    kubectl: Kubectl,
    words: Sequence[str],
    rest: Sequence[str],
    *,
    name: str | None,
    cluster: str | None,
    output: str,
    framework: str | None,
    gpus_per_host: int | None,
    require_rack: bool,
    launch: int | None,
    **job_options: Any,
) -> None:
    """`rest` holds the words after `--`."""
    kind = "RayJob" if cluster and cluster.startswith("rayjob/") else "RayCluster"
    cluster = cluster and cluster.removeprefix(f"{kind.lower()}/")
    for flag, value in (("--name", name), ("--cluster", cluster), ("--namespace", kubectl.namespace)):
        if value is not None and not is_object_name(value):
            raise BadInput(
                f"{flag}: {value!r} is not a Kubernetes name: use lower-case letters, digits and dashes"
            )
    request = read_request(words, rest, framework, gpus_per_host, require_rack, launch)
    stem = re.sub(r"[^a-z0-9]+", "-", Path(request.paths[0]).stem.lower())[:63].strip("-") or "imported"
    if job_options["image"] is not None:
        from rlplacement.cli.importing.whole_job import JobOptions, write_job

        if cluster:
            raise BadInput("--cluster: with --image, the job has a cluster of its own; name it with --name")
        write_job(kubectl, request, JobOptions(**job_options), name, stem, output)
        return
    if any(value not in (None, ()) for value in job_options.values()):
        raise BadInput("these options are for a whole job, which is written only with --image")

    namespace = kubectl.namespace
    if job := request.job:
        if not cluster and not job.found.metadata.get("name"):
            raise job.found.mistake("metadata.name", "is required, unless --image puts the placement inside")
        kind, cluster = (kind, cluster) if cluster else ("RayJob", job.found.metadata["name"])
        name, namespace = name or cluster, namespace or job.found.metadata.get("namespace")
    name = name or stem
    converted = request.read()
    data = manifest(
        {"name": name, "namespace": namespace}, request.valid_spec(converted, cluster or name, kind)
    )
    if converted.comments:
        # What was read is written in full, also where it is the default, and in the order of its comments.
        data["spec"] = {"clusterRef": data["spec"]["clusterRef"], **converted.spec}
    if output == "yaml":
        sys.stdout.write(
            commented(data, {("spec", *path): text for path, text in converted.comments.items()})
        )
    else:
        write_data(data, output)
