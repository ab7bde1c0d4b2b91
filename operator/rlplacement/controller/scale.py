"""Decides a placement's `scale.replicas`, which a HorizontalPodAutoscaler can't read while it is unset.

The controller fills it in, and notes the value in an annotation. While the two are equal, nobody else has
scaled the placement, and the value follows the component's `replicas`. It is pure.
"""

from typing import NamedTuple

from rlplacement.runtime.kube import Json


class ScaledSpec(NamedTuple):
    spec: Json
    # The text of the annotation that notes what the controller filled in, or None for no annotation.
    filled_replicas: str | None = None


def with_scale_filled(stored: ScaledSpec) -> ScaledSpec:
    """What a placement that the user wrote should be."""
    if not (scale := stored.spec.get("scale")):
        return ScaledSpec(stored.spec)
    return with_scale_kept(stored.spec | {"scale": {"component": scale.get("component")}}, stored)


def with_scale_kept(spec: Json, stored: ScaledSpec | None) -> ScaledSpec:
    """What to store for `spec`, so that what anyone else has scaled the stored placement to is kept."""
    scale = spec.get("scale") or {}
    scaled = next(
        (each for each in spec.get("components", ()) if each["name"] == scale.get("component")), None
    )
    if scaled is None:
        return ScaledSpec(spec)
    old = (stored.spec.get("scale") or {}) if stored else {}
    scaled_by_others = stored and "replicas" in old and str(old["replicas"]) != stored.filled_replicas
    # A count that was chosen for one component says nothing about another.
    if scaled_by_others and old.get("component") == scaled["name"]:
        return ScaledSpec(spec | {"scale": old})
    replicas = scale.get("replicas", scaled.get("replicas", 1))
    return ScaledSpec(spec | {"scale": scale | {"replicas": replicas}}, str(replicas))
