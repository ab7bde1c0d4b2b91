"""The CustomResourceDefinitions, generated from the models."""

from typing import Any

from rlplacement.api import names
from rlplacement.api.crd_schema import Schema, structural_schema
from rlplacement.api.spec import PlacementSpec
from rlplacement.api.status import PlacementStatus


def definitions() -> list[dict[str, Any]]:
    return [_placements(), _plans()]


def _placements() -> dict[str, Any]:
    ready, degraded = (f'.status.conditions[?(@.type=="{kind}")]' for kind in ("Ready", "Degraded"))
    definition = _definition(
        names.KIND,
        names.PLURAL,
        "Places the components of an RL job on a Ray cluster, from the rack to the rank.",
        {"spec": structural_schema(PlacementSpec), "status": structural_schema(PlacementStatus)},
        [
            _column("Ready", "string", f"{ready}.status"),
            _column("Reason", "string", f"{ready}.reason"),
            _column("Cluster", "string", ".spec.clusterRef.name"),
            _column("GPUs", "integer", ".status.plan.gpus"),
            _column("Racks", "integer", ".status.plan.domains.rack"),
            _column("Hosts", "integer", ".status.plan.domains.host"),
            _column("Age", "date", ".metadata.creationTimestamp"),
            _column("Degraded", "string", f"{degraded}.status", wide=True),
            _column("Strategy", "string", ".spec.strategy", wide=True),
            _column("Domains", "string", ".status.plan.domains", wide=True),
            _column("Message", "string", f"{ready}.message", wide=True),
        ],
    )
    definition["spec"]["names"]["shortNames"] = ["rlp"]
    definition["spec"]["versions"][0]["subresources"] = {"status": {}}
    return definition


def _plans() -> dict[str, Any]:
    spec = {
        "description": "The stored plan.",
        "type": "object",
        # An older definition must not cut fields from a plan that a newer controller wrote.
        "x-kubernetes-preserve-unknown-fields": True,
        "properties": {
            "format": {"description": "The version of the format of `data`.", "type": "integer"},
            "revision": {"description": "Rises with each new plan.", "type": "integer"},
            "data": {"description": "The plan, compressed.", "type": "string"},
        },
    }
    return _definition(
        names.PLAN_KIND,
        names.PLAN_PLURAL,
        "An RLPlacement's stored plan, or a steered RayCluster's slots. Only the controller writes it.",
        {"spec": spec},
        [
            _column("Revision", "integer", ".spec.revision"),
            _column("Age", "date", ".metadata.creationTimestamp"),
        ],
    )


def _definition(
    kind: str, plural: str, description: str, parts: dict[str, Schema], columns: list[dict[str, Any]]
) -> dict[str, Any]:
    schema = {
        "description": description,
        "type": "object",
        "required": ["spec"],
        "properties": {
            "apiVersion": {"description": f"Always {names.API_VERSION}.", "type": "string"},
            "kind": {"description": f"Always {kind}.", "type": "string"},
            "metadata": {"type": "object"},
            **parts,
        },
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{names.GROUP}"},
        "spec": {
            "group": names.GROUP,
            "scope": "Namespaced",
            "names": {"kind": kind, "listKind": f"{kind}List", "plural": plural, "singular": kind.lower()},
            "versions": [
                {
                    "name": names.VERSION,
                    "served": True,
                    "storage": True,
                    "additionalPrinterColumns": columns,
                    "schema": {"openAPIV3Schema": schema},
                }
            ],
        },
    }


def _column(name: str, kind: str, path: str, *, wide: bool = False) -> dict[str, Any]:
    return {"name": name, "type": kind, "jsonPath": path} | ({"priority": 1} if wide else {})
