"""Turns an assignment that was drawn without the planner into a plan, valid or not."""

from collections import Counter, defaultdict

from rlplacement.api.plan import Bundle, Group, Plan, PlannedComponent, PlannedHost, PlannedWorker
from rlplacement.api.ranges import format_ranges
from tests.planning.ranges import pool_gpus, pool_of


def draw(spec, inventory, **host_names):
    """`draw(spec, inventory, train="a a b b")` names the host of each worker."""
    hosts = {host.name: host for host in inventory.hosts}
    assignment = {name: [hosts[each] for each in text.split()] for name, text in host_names.items()}
    return plan_from(spec, inventory.levels, assignment)


def plan_from(spec, levels, assignment, peers=None):
    used = list({host.name: host for hosts in assignment.values() for host in hosts}.values())
    position_of = {host.name: position for position, host in enumerate(used)}
    hosts = {name: [position_of[host.name] for host in each] for name, each in assignment.items()}
    numbers = pool_gpus(spec)
    devices = _devices(spec, hosts, numbers)
    keys = _group_keys(spec, hosts, devices)
    users = Counter(
        (host, gpu)
        for name in hosts
        for host, gpus in zip(hosts[name], devices[name], strict=True)
        for gpu in gpus
    )
    # The needs in each bundle, by group key, then by host, GPUs and the owner of a bundle with no GPU.
    groups = defaultdict(lambda: defaultdict(Counter))
    components = []
    for component in spec.components:
        name, asked = component.name, component.resources
        own_peers = (peers or {}).get(name) or _peers(component, hosts)
        workers = []
        for at, (host, gpus, key) in enumerate(zip(hosts[name], devices[name], keys[name], strict=True)):
            shared = any(users[host, gpu] > 1 for gpu in gpus)
            own = [(host, (gpu,), None) for gpu in gpus] if shared else [(host, gpus, (name, at))]
            for bundle in own:
                groups[key][bundle].update({})
            groups[key][own[0]].update({"cpu": asked.cpu, "memory": asked.memory, **asked.custom})
            where = list(groups).index(key), list(groups[key]).index(own[0])
            workers.append(PlannedWorker(*divmod(at, component.workers), host, gpus, *where, own_peers[at]))
        filled = format_ranges(dict.fromkeys(number for each in numbers.get(name, ()) for number in each))
        target = component.per_host_of or (component.near and component.near.component)
        pool, role = pool_of(spec, component), component.effective_role
        components.append(PlannedComponent(name, role, pool, filled or None, asked, target, tuple(workers)))
    return Plan(
        levels,
        tuple(PlannedHost(host.name, host.node, host.domains) for host in used),
        tuple(Group(key, tuple(map(_bundle, bundles.items()))) for key, bundles in groups.items()),
        tuple(components),
        optimal=False,
        fewest_domains={},
    )


def _bundle(item):
    (host, gpus, _), needs = item
    return Bundle(host, gpus, needs.pop("cpu", 0), needs.pop("memory", 0), tuple(needs.items()))


def _devices(spec, hosts, numbers):
    """Each worker's GPUs on its host, handed out from 0."""
    taken = defaultdict(dict)
    devices = {}
    for component in spec.components:
        name, pool = component.name, pool_of(spec, component)
        devices[name] = [
            tuple(taken[host].setdefault((pool, number), len(taken[host])) for number in own)
            for host, own in zip(hosts[name], numbers.get(name) or [()] * len(hosts[name]), strict=True)
        ]
    return devices


def _group_keys(spec, hosts, devices):
    if spec.layout != "PerReplica":
        return {
            name: [f"host-{host}" if spec.layout == "PerHost" else "all" for host in each]
            for name, each in hosts.items()
        }
    keys = {
        each.name: [f"{each.name}-{at // each.workers}" for at in range(len(hosts[each.name]))]
        for each in spec.components
    }
    first_user = {}
    for name in keys:
        for at, host in enumerate(hosts[name]):
            for gpu in devices[name][at]:
                other, position = first_user.setdefault((host, gpu), (name, at))
                old, new = keys[name][at], keys[other][position]
                for column in keys.values() if old != new else ():
                    column[:] = [new if key == old else key for key in column]
    return keys


def _peers(component, hosts):
    own = hosts[component.name]
    if component.per_host_of:
        targets = hosts[component.per_host_of]
        return [tuple(at for at, other in enumerate(targets) if other == host) for host in own]
    if component.near:
        return [(at * len(hosts[component.near.component]) // len(own),) for at in range(len(own))]
    return [()] * len(own)
