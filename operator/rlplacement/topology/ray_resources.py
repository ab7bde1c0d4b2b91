"""What a placement may use of live Ray nodes, given the groups and actors that are on them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

from rlplacement.api.plan import Bundle, Plan
from rlplacement.topology.inventory import ROUNDING_ERROR, Inventory, RayAmounts
from rlplacement.topology.live_hosts import LiveHost
from rlplacement.topology.ray_state import RayActor, RayGroup, Survey

# What one bundle or actor holds, with the id or name of the host on which it does.
ResourceUse = tuple[str, RayAmounts]
SIZED_BY_ANOTHER = "sized by another placement"


def bundle_resources(bundle: Bundle) -> dict[str, float]:
    """The bundle as Ray is asked for it. Groups' names hold a hash of this, so it must never change."""
    amounts = {"GPU": len(bundle.gpus), "CPU": bundle.cpu, "memory": bundle.memory, **dict(bundle.custom)}
    return {name: round(float(amount), 4) for name, amount in amounts.items() if amount}


def resources_of_bundles(plan: Plan) -> Iterator[RayAmounts]:
    """Gives `bundle_resources` of each of the plan's bundles. Equal ones are one object."""
    of_content = cache(lambda *content: bundle_resources(Bundle(0, *content)))
    return map(of_content, *(each.cells() for each in plan.bundles.columns[1:]))


def usable_part(
    total: RayAmounts, ours: RayAmounts, theirs: RayAmounts, unusable_because: str | None
) -> RayAmounts | None:
    """What a placement may use of one host. On an unusable host, that is only what it holds already."""
    if unusable_because:
        return ours or None
    return {name: max(amount - theirs.get(name, 0), ours.get(name, 0)) for name, amount in total.items()}


def free_inventory(
    hosts: Iterable[LiveHost],
    levels: Sequence[str],
    survey: Survey,
    uid: str,
    actors: Sequence[RayActor] = (),
    missing: Iterable[ResourceUse] = (),
) -> Inventory:
    """What the placement with this UID may use: all that is free, and what Ray says it holds.

    `missing` has bundles that it had and Ray has lost, by host name. They may return to an unusable host.
    """
    nodes, had = {node.id: node for node in survey.nodes}, total_by_host(missing)
    ours = total_by_host(use_in_ray(group for group in survey.groups if group.owner == uid))
    uses = use_in_ray((group for group in survey.groups if group.owner != uid), actors)
    theirs, fractions = total_by_host(uses), unusable_gpu_fractions(uses)
    found, left_out = [], Counter[str]()
    for host in hosts:
        if (node := nodes.get(host.ray.id)) is None:
            continue
        # Only Ray's count of what is available knows about tasks, but it lags behind its table of
        # groups. So whichever of the two shows more use is believed.
        held = ours[node.id]
        used = {
            name: max(theirs[node.id][name], total - node.available.get(name, 0) - held.get(name, 0))
            for name, total in node.total.items()
        }
        used["GPU"] = used.get("GPU", 0) + fractions.get(node.id, 0)
        for name, amount in had[host.name].items() if host.unusable_because else ():
            held[name] = max(
                held[name], min(held[name] + amount, node.total.get(name, 0) - used.get(name, 0))
            )
        free = usable_part(node.total, held, used, host.unusable_because)
        if free is None:
            left_out[str(host.unusable_because)] += 1
        else:
            found.append(host.with_resources(free))
    return Inventory(tuple(levels), tuple(found), dict(left_out))


def has_unexplained_use(survey: Survey, actors: Sequence[RayActor]) -> bool:
    """Whether something other than a group or an actor, such as a task, uses resources. It may end unseen."""
    explained = total_by_host(use_in_ray(survey.groups, actors))
    return any(
        node.available.get(name, 0) + explained[node.id][name] < total * (1 - ROUNDING_ERROR)
        for node in survey.nodes
        for name, total in node.total.items()
        if name != "object_store_memory" and not name.startswith("node:")
    )


def use_in_ray(groups: Iterable[RayGroup], actors: Iterable[RayActor] = ()) -> list[ResourceUse]:
    """What these groups and actors hold, by Ray node id."""
    bundles = (pair for group in groups for pair in zip(group.nodes, group.bundles, strict=False))
    return [*bundles, *((actor.node, actor.resources) for actor in actors)]


def total_by_host(uses: Iterable[ResourceUse]) -> dict[str, dict[str, float]]:
    """Sums the uses on each host. Any other host or resource reads as zero."""
    totals: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for host, amounts in uses:
        for name, amount in amounts.items():
            totals[host][name] += amount
    return totals


def unusable_gpu_fractions(uses: Iterable[ResourceUse]) -> dict[str, float]:
    """By host, what is left of partly used GPUs. Ray counts it as free, but our bundles need whole GPUs."""
    remainders: dict[str, list[float]] = defaultdict(list)
    for host, amounts in uses:
        if 0 < (fraction := amounts.get("GPU", 0)) < 1:
            gpus = remainders[host]
            # Ray puts a fraction on the first GPU that has enough left.
            index = next((i for i, left in enumerate(gpus) if left + ROUNDING_ERROR >= fraction), len(gpus))
            if index == len(gpus):
                gpus.append(1)
            gpus[index] -= fraction
    return {host: sum(gpus) for host, gpus in remainders.items()}
