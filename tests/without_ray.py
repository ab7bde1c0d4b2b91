"""Placements from the real planner on many cluster shapes, with stand-ins for what an adapter asks Ray.

Real Ray starts too few nodes on one machine to try a framework's placement code on uneven racks.
"""

import random
from collections import Counter

import ray
from ray.util.placement_group import PlacementGroup

from rlplacement.client import probes, ray_state
from tests.clusters import host, inventory
from tests.unit.client.placements import placed

# The hosts in each rack. All have room for 8 hosts.
RACKS = [(8,), (3, 3, 2), (2, 3, 3), (4, 4), (5, 3), (1, 2, 5), (2, 2, 2, 2), (3, 3, 3), (1, 6, 4), (18,)]


def cluster(racks, gpus=8):
    """A head with no GPUs, and racks of this many hosts."""
    hosts = [host(f"r{r}-h{h:02}", gpus, rack=f"r{r}") for r, size in enumerate(racks) for h in range(size)]
    return inventory(host("head", 0, rack="system", head=True), *hosts)


def reserve(patch, spec, hosts, *, seed=0, shuffle_bundles=False, **options):
    """Plans, and answers for Ray until the MonkeyPatch is undone. Groups take GPUs in a seeded order."""
    placement = placed(spec, hosts, **options)
    plan, ids, rng = placement.plan, placement._snapshot.group_ids, random.Random(seed)
    node_of = {node.host: node.node_id for node in placement.nodes}
    taken, devices, handles, states = Counter(), {}, {}, {}
    for group, group_id in rng.sample(list(zip(plan.groups, ids, strict=True)), len(ids)):
        nodes = tuple(node_of[plan.hosts[bundle.host].name] for bundle in group.bundles)
        specs = [{"GPU": len(bundle.gpus), "CPU": bundle.cpu} for bundle in group.bundles]
        handles[group_id] = PlacementGroup(ray.PlacementGroupID(bytes.fromhex(group_id)), specs)
        states[group_id] = ray_state.GroupState("CREATED", nodes)
        order = range(len(nodes))
        for index in rng.sample(order, len(order)) if shuffle_bundles else order:
            first = taken[nodes[index]]
            taken[nodes[index]] += specs[index]["GPU"]
            gpus = tuple(map(str, range(first, taken[nodes[index]])))
            devices[group_id, index] = probes.Devices("CUDA_VISIBLE_DEVICES", gpus)
    removed = ray_state.GroupState("REMOVED", ())
    patch.setattr(probes, "devices", lambda bundles, along_with=(): [devices[each[:2]] for each in bundles])
    patch.setattr(ray_state, "group_handle", handles.__getitem__)
    patch.setattr(
        ray_state, "group_states", lambda asked: {each: states.get(each, removed) for each in asked}
    )
    return placement


def place_of(strategy):
    """The node id and the GPUs that Ray would give an actor with this scheduling strategy."""
    group_id, index = strategy.placement_group.id.hex(), strategy.placement_group_bundle_index
    node_id = ray_state.group_states([group_id])[group_id].node_ids[index]
    return [node_id, ",".join(probes.devices([probes.BundleLocation(group_id, index, node_id)])[0].ids)]
