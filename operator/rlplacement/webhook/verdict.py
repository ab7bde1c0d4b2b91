"""What a hook decided, and how the API server is told."""

import base64
import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from rlplacement.api.errors import InvalidSpec

Patch = list[dict[str, Any]]
Outcome = Literal[
    "flag",
    "override",
    "labelled",
    "unlabelled",
    "opted_out",
    "accepted",
    "refused",
    "ignored",
    "error",
    "held",
    "notice_up",
]


class Verdict(NamedTuple):
    outcome: Outcome
    patch: Sequence[Mapping[str, Any]] = ()
    # What the object's author should know.
    warnings: tuple[str, ...] = ()
    refusal: InvalidSpec | None = None
    # This is set to refuse the request only for now.
    try_again_because: str | None = None


def review(request: Mapping[str, Any], verdict: Verdict) -> dict[str, Any]:
    response = {"uid": request["uid"], "allowed": not (verdict.refusal or verdict.try_again_because)}
    if verdict.patch:
        response["patchType"] = "JSONPatch"
        response["patch"] = base64.b64encode(json.dumps(verdict.patch).encode()).decode()
    if verdict.warnings:
        response["warnings"] = verdict.warnings
    if refusal := verdict.refusal:
        # With these details, kubectl prints it as it does the API server's own refusals.
        cause = {"reason": "FieldValueInvalid", "field": refusal.path, "message": refusal.problem}
        group, kind = request["kind"].get("group"), request["kind"]["kind"]
        details = {"group": group, "kind": kind, "name": request.get("name"), "causes": [cause]}
        response["status"] = {"code": 422, "reason": "Invalid", "message": str(refusal), "details": details}
    if verdict.try_again_because:
        response["status"] = {"code": 429, "reason": "TooManyRequests", "message": verdict.try_again_because}
    return {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}
