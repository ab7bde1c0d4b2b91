"""Placements as a driver gets them, made by the real planner with no Ray running."""

from rlplacement import planner
from rlplacement.api.parsing import dump_spec
from rlplacement.api.plan import Plan
from rlplacement.api.plan_codec import encode_plan
from rlplacement.api.published import Published, PublishedNode, encode_nodes
from rlplacement.client.placement import Placement
from rlplacement.client.snapshot import Snapshot


def published(spec, cluster, *, node_ids=(), group_ids=(), **fields):
    """A host's Ray node id is `id-<host>`, unless `node_ids` names another; likewise for groups."""
    plan = planner.plan(spec, cluster)
    assert isinstance(plan, Plan), plan
    nodes = [
        PublishedNode(
            name=host.name,
            ray_node_id=dict(node_ids).get(host.name, f"id-{host.name}"),
            address=f"10.0.0.{rank}",
            domains=host.domains,
            gpus=host.gpus,
            head=host.head,
            pin=("host-id", host.name),
        )
        for rank, host in enumerate(cluster.hosts)
    ]
    groups = {group.key: f"{dict(group_ids).get(at, at):036x}" for at, group in enumerate(plan.groups)}
    heading = {"name": "job", "uid": "u", "sequence": 1, "ready": True, "reason": "Reserved"}
    return Published(
        **heading | {"observed_generation": 1, "generation": 1, "revision": 1} | fields,
        spec=dump_spec(spec),
        plan=encode_plan(plan),
        nodes=encode_nodes(nodes),
        groups=groups,
    )


def placed(spec, cluster, **options):
    return Placement(Snapshot(published(spec, cluster, **options)))
