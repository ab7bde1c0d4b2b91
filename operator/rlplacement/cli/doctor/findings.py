"""What the checks of `rlplacement doctor` are given, and what each returns."""

from concurrent.futures import Future
from typing import Any, Literal, NamedTuple

from rlplacement.cli.installation import controller_settings
from rlplacement.runtime.settings import Settings

Object = dict[str, Any]


class CannotCheck(Exception):
    """A check lacks what it needs, so its result is `unknown`."""


class ClusterObjects(NamedTuple):
    """What kubectl returned. `result()` raises KubectlFailed if it failed, most often for lack of a right."""

    namespace: str
    api_groups: frozenset[str]
    our_deployments: Future[list[Object]]
    kuberay_deployments: Future[list[Object]]
    # A Ray pod as the API server would have stored it.
    trial_pod: Future[Object]
    nodes: Future[list[Object]]
    pods: Future[list[Object]]
    ray_clusters: Future[list[Object]]
    ray_jobs: Future[list[Object]]
    placements: Future[list[Object]]
    rbac: Future[list[Object]]
    leases: Future[list[Object]]


class Finding(NamedTuple):
    result: Literal["ok", "warning", "failed", "unknown"]
    detail: str
    remedy: str = ""


def or_empty(objects: Future[list[Object]]) -> list[Object]:
    return [] if objects.exception() else objects.result()


def settings_of(objects: ClusterObjects) -> Settings:
    try:
        return controller_settings(or_empty(objects.our_deployments))
    except ValueError as error:
        raise CannotCheck(str(error)) from None


def name_of(found: Object) -> str:
    return "/".join(filter(None, [found["metadata"].get("namespace"), found["metadata"]["name"]]))
