"""The user's own manifests: a RayJob, whose entrypoint is read as a script, and a pod template."""

import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rlplacement.api.errors import InvalidSpec
from rlplacement.cli.files.documents import MANIFEST_LIMIT, parse_documents, read_text, source_name
from rlplacement.cli.files.launch_files import LaunchFiles
from rlplacement.cli.files.objects import Found, objects_in
from rlplacement.cli.files.schemas import SCHEMAS, prune
from rlplacement.cli.messages import BadInput
from rlplacement.importer import unknown
from rlplacement.importer.shell.commands import Script
from rlplacement.topology.kuberay import cluster_spec
from rlplacement.topology.ray_start import ray_container

_TEXTS = {"*": str}
# The fields that `import` reads or adds to, beside those that `plan` reads.
_CONTAINER = {
    "image": str,
    "workingDir": str,
    "env": [{"name!": str, "value": str}],
    "volumeMounts": [{"name!": str, "mountPath!": str, "subPath": str}],
}
_VOLUME = {"name!": str, "configMap": {"name": str, "items": [{"key!": str, "path!": str}]}}
_TEMPLATE = {"spec!": {"containers!": [_CONTAINER], "initContainers": [{"name!": str}], "volumes": [_VOLUME]}}
_WHOLE_TEMPLATE = {"metadata": {"labels": _TEXTS, "annotations": _TEXTS}, "spec": {"*": lambda value: value}}
_GROUP = {"template!": _TEMPLATE}
_CLUSTER = {"headGroupSpec!": _GROUP, "workerGroupSpecs": [_GROUP]}
_JOB = {
    "metadata!": {"name": str, "annotations": _TEXTS},
    "spec!": {"entrypoint!": str, "runtimeEnvYAML": str, "rayClusterSpec": _CLUSTER},
}


@dataclass(frozen=True)
class UserJob:
    found: Found
    # All of the file's objects.
    objects: list[Found]

    def script(self, variables: Mapping[str, str], files: LaunchFiles) -> Script:
        """It sees the variables of the head pod, and the files of the ConfigMaps that are given with it."""
        job: dict[str, Any] = _checked(self.found) | {"kind": "RayJob"}
        pod = cluster_spec(job).get("headGroupSpec", {}).get("template", {}).get("spec", {})
        container = ray_container(pod)
        environment = {
            each["name"]: each.get("value", unknown.mark(f"${each['name']}, which the cluster supplies"))
            for each in container.get("env", ())
        }
        source = f"{self.found.source}: spec.runtimeEnvYAML"
        for document in parse_documents(job["spec"].get("runtimeEnvYAML", ""), source, as_text=True):
            try:
                environment |= prune(document, {"env_vars": _TEXTS}).get("env_vars", {})
            except ValueError as error:
                raise BadInput(f"{source}: {error}") from None
        mounted = self._mounted_files(pod)

        def read(path: str) -> tuple[str, str] | None:
            return (path, mounted[path]) if path in mounted else files.script(path)

        folder = {"PWD": container.get("workingDir", "")}
        return Script(
            "entrypoint", job["spec"]["entrypoint"], (), {**environment, **variables, **folder}, read
        )

    def _mounted_files(self, pod: Mapping[str, Any]) -> dict[str, str]:
        maps = {
            each.metadata.get("name"): each.data.get("data")
            for each in self.objects
            if each.kind == "ConfigMap"
        }
        volumes = {each["name"]: each.get("configMap", {}) for each in pod.get("volumes", ())}
        files = {}
        for mount in ray_container(pod).get("volumeMounts", ()):
            volume = volumes.get(mount["name"], {})
            data = maps.get(volume.get("name"))
            renamed = {each["key"]: each["path"] for each in volume.get("items", ())}
            for key, text in data.items() if isinstance(data, dict) else ():
                within = posixpath.relpath(f"/{renamed.get(key, key)}", f"/{mount.get('subPath', '')}")
                if not within.startswith(".."):
                    files[posixpath.normpath(posixpath.join(mount["mountPath"], within))] = str(text)
        return files


def _checked(job: Found) -> dict[str, Any]:
    job.checked()
    try:
        fields: dict[str, Any] = prune(job.data, _JOB)
    except InvalidSpec as error:
        raise job.mistake(error.path.lstrip("."), error.problem) from None
    return fields


def find_user_job(path: str, files: LaunchFiles) -> UserJob | None:
    if not re.search("RayJob|rayClusterSpec", files.text(path)):
        return None
    documents = parse_documents(files.text(path), source_name(path))
    if not any(isinstance(each, dict) and each.keys() & {"kind", "apiVersion"} for each in documents):
        return None
    objects = list(objects_in(documents, source_name(path)))
    jobs = [each for each in objects if each.kind == "RayJob"]
    for each in objects:
        if each not in jobs and isinstance(spec := each.data.get("spec"), dict) and "entrypoint" in spec:
            raise each.mistake("kind", f"expected RayJob, not {each.kind[:40]!r}")
    if len(jobs) > 1:
        raise BadInput(f"{source_name(path)}: holds {len(jobs)} RayJobs; import one at a time")
    return UserJob(jobs[0], objects) if jobs else None


def read_pod_template(path: str | None) -> dict[str, Any]:
    """The file holds a Pod, a PodTemplate, or the inner part of one. Its first container is Ray's."""
    documents = parse_documents(read_text(path, MANIFEST_LIMIT), path) if path else [{}]
    if len(documents) != 1 or not isinstance(given := documents[0], dict):
        raise BadInput(f"--pod-template {path}: expected one pod template in YAML or JSON")
    if given.get("kind") not in (None, "Pod", "PodTemplate"):
        raise BadInput(
            f"--pod-template {path}: expected a Pod or a PodTemplate, not {str(given['kind'])[:40]}"
        )
    given = _without_nulls(given.get("template", given))
    try:
        template = prune(given if {"spec", "metadata"} & {*given} else {"spec": given}, _WHOLE_TEMPLATE)
        pod = template.setdefault("spec", {})
        pod["containers"] = pod.get("containers") or [{}]
        prune(template, _TEMPLATE)
        prune({"spec": {"headGroupSpec": {"template": template}}}, SCHEMAS["RayCluster"])
    except (ValueError, TypeError) as error:
        problem = str(error).replace(".spec.headGroupSpec.template", "").lstrip(".")
        raise BadInput(f"--pod-template {path}: {problem}") from None
    return dict(template)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
