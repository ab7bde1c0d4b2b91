"""Builders of required affinity between pods."""

HOSTNAME_KEY = "kubernetes.io/hostname"
WORKERS = {"ray.io/node-type": "worker"}


def with_affinity(group, key, selects=WORKERS, *, anti=False, **fields):
    term = {"topologyKey": key, "labelSelector": {"matchLabels": selects}, **fields}
    affinity = group["template"]["spec"].setdefault("affinity", {})
    kind = "podAntiAffinity" if anti else "podAffinity"
    affinity[kind] = {"requiredDuringSchedulingIgnoredDuringExecution": [term]}
    return group
