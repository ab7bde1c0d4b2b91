"""Writes an RLPlan by compare-and-swap."""

from rlplacement.api import names
from rlplacement.controller.cache import Cache
from rlplacement.controller.objects import Object, StoredPlan
from rlplacement.runtime.kube import PLANS, Json, Kube, KubeError


async def write_plan(
    kube: Kube, cache: Cache, name: str, spec: Json, *, owner: Object, kind: Json, over: StoredPlan | None
) -> Json:
    """Fails with 409 unless `over` is still what is stored. `kind` has the owner's apiVersion and kind."""
    reference = {**kind, "name": owner.name, "uid": owner.uid, "controller": True}
    body: Json = {
        "apiVersion": names.API_VERSION,
        "kind": names.PLAN_KIND,
        "metadata": {"name": name, "ownerReferences": [reference]},
        "spec": spec,
    }
    if over is None:
        return await kube.create(PLANS.path(owner.namespace), body)
    body["metadata"]["resourceVersion"] = str(over.version)
    try:
        return await kube.replace(PLANS.path(owner.namespace, name), body)
    except KubeError as error:
        if error.status == 404:
            cache.plans.drop(over)
        raise
