"""What real Ray does with a job by itself, in each form that a careful user might give it."""

import time
from collections import defaultdict
from contextlib import contextmanager
from itertools import permutations

from ray._private.state import available_resources_per_node
from ray.util import placement_group, placement_group_table, remove_placement_group

from tests.planning.cost import packings
from tests.waiting import wait_until

PACK = {"strategy": "PACK"}
BY_RACK = {"topology_strategy": {"rack-id": "STRICT_PACK", "ray.io/node-id": "PACK"}}
# Ray retries a group until it fits. With nothing else changing, a few failures are final.
_FAILED_ATTEMPTS = 3
_POLL_SECONDS = 0.005


class NativeRay:
    def __init__(self, lab, cluster):
        """Starts a Ray node for each host of an idle cluster."""
        self._name_of = {}
        self._size = {host.name: host.gpus for host in cluster.hosts}
        for host in cluster.hosts:
            node = lab.add_node(
                gpus=host.gpus, cpus=0, labels={"host-id": host.name, "rack-id": host.domains[-1]}
            )
            self._name_of[node.id] = host.name

    @contextmanager
    def occupied(self, inventory):
        """Takes GPUs until each node has as many free as the inventory says."""
        taken = {host.name: self._size[host.name] - host.gpus for host in inventory.hosts}
        taken = {name: gpus for name, gpus in taken.items() if gpus}
        others = placement_group(
            [{"GPU": gpus} for gpus in taken.values()],
            bundle_label_selector=[{"host-id": name} for name in taken],
        )
        wait_until(lambda: others.wait(1), "the other tenants' group")
        self._settle({host.name: host.gpus for host in inventory.hosts})
        yield
        remove_placement_group(others)
        self._settle(self._size)

    def attempts(self, spec, inventory, options):
        """An assignment or None, with its seconds, for each form and each order of the components."""
        # One group for a whole component can help PACK; it cannot be in one rack.
        cuts = (False, True) if options is PACK else (False,)
        return [
            self._attempt(order, inventory, options, whole)
            for whole in cuts
            for order in permutations(spec.components)
        ]

    def _attempt(self, components, inventory, options, whole):
        hosts = {host.name: host for host in inventory.hosts}
        assignment, groups, seconds = defaultdict(list), [], 0.0
        for name, bundle, count in (each for component in components for each in _groups(component, whole)):
            start = time.perf_counter()
            groups.append(placement_group([{"GPU": bundle}] * count, **options))
            nodes = _nodes_of(groups[-1])
            seconds += time.perf_counter() - start
            if nodes is None:
                assignment = None
                break
            # The user numbers the ranks along the tree, as well as anyone could.
            chosen = sorted(
                (hosts[self._name_of[node]] for node in nodes), key=lambda host: (host.domains, host.name)
            )
            assignment[name] += [host for host in chosen for _ in range(bundle)]
        for group in reversed(groups):
            remove_placement_group(group)
        self._settle({host.name: host.gpus for host in inventory.hosts})
        return assignment, seconds

    def _settle(self, free):
        """Waits until Ray's own view of the free GPUs, which lags, has stayed right for a while."""

        def agrees():
            seen = available_resources_per_node()
            return all(seen[node].get("GPU", 0) == free[name] for node, name in self._name_of.items())

        # Nodes report every 100 ms, so a report from before the last change may be on its way.
        wait_until(
            lambda: agrees() and (time.sleep(0.12) or agrees()), "Ray's count of free GPUs", interval=0.02
        )


def _groups(component, whole):
    """Each group as its component, the GPUs of a bundle, and the number of bundles.

    A run that must share a host is one bundle, and a run that must share a rack is one group.
    """
    sizes = {constraint.required: size for constraint, size in packings(component)}
    bundle, workers = sizes.get("host", 1), component.replicas * component.workers
    group = workers if whole else sizes.get("rack", component.workers)
    return [(component.name, bundle, group // bundle)] * (workers // group)


def _nodes_of(group):
    """The node of each bundle, or None if Ray finds no room."""

    def decided():
        table = placement_group_table(group)
        if not table or table["state"] == "CREATED":
            return table
        stats = table["stats"]
        stuck = (
            stats["scheduling_state"] == "NO_RESOURCES" and stats["scheduling_attempt"] >= _FAILED_ATTEMPTS
        )
        return table if stuck or stats["scheduling_state"] == "INFEASIBLE" else None

    table = wait_until(decided, "Ray to decide on a group", interval=_POLL_SECONDS)
    return list(table["bundles_to_node_id"].values()) if table["state"] == "CREATED" else None
