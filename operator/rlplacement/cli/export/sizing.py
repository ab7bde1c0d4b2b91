"""Plans a job on empty nodes, to learn which pods it needs.

What runs on the nodes now says nothing of the moment when a queued job gets its turn.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from rlplacement.api.plan import Plan
from rlplacement.api.spelling import counted
from rlplacement.cli.cluster_pods import ClusterName, declared_groups, for_nodes_of, plan_on_pods
from rlplacement.cli.devices import devices_for_pods, with_devices
from rlplacement.cli.files.placements import FoundPlacement
from rlplacement.cli.kubectl import Kubectl
from rlplacement.cli.messages import progress
from rlplacement.cli.plan import spec_for_nodes_of
from rlplacement.cli.site import Site
from rlplacement.planner import Refusal
from rlplacement.topology.inventory import Host
from rlplacement.topology.kuberay import PodShape, WorkerGroup, cluster_spec


@dataclass(frozen=True)
class SizedJob:
    plan: Plan
    # All the pods that the plan could choose from.
    candidates: Sequence[Host]
    # By position in the plan. The head is left out.
    group_of_host: Mapping[int, str]
    # The worker groups that the plan uses, as the manifest has them.
    shapes: Mapping[str, PodShape]

    @property
    def spare_pods(self) -> dict[str, int]:
        used = Counter(self.group_of_host.values())
        return {name: max(shape.count - used[name], 0) for name, shape in self.shapes.items()}

    @property
    def notes(self) -> list[str]:
        return [
            f"{name} grows from {self.shapes[name].count:,} to {counted(pods, 'pod')}, which the plan needs"
            for name, pods in Counter(self.group_of_host.values()).items()
            if pods > self.shapes[name].count
        ]

    def narrowest_levels(self) -> dict[str, str | None]:
        """By worker group, the narrowest level whose label all of its planned nodes have."""
        depths = {name: set(range(len(self.plan.levels))) for name in self.shapes}
        for host, name in self.group_of_host.items():
            depths[name] &= {depth for depth, domain in enumerate(self.plan.hosts[host].domains) if domain}
        return {name: self.plan.levels[max(known)] if known else None for name, known in depths.items()}

    def has_one_domain(self, level: str | None) -> bool:
        """Whether every node that the pods may go to is in the same domain of this level."""
        if level not in self.plan.levels:
            return False
        domains = {host.domains[self.plan.levels.index(level)] for host in self.candidates}
        return len(domains) == 1 and None not in domains


def size_job(placement: FoundPlacement, site: Site, kubectl: Kubectl) -> SizedJob | Refusal:
    """The groups keep their sizes if the job fits on those. Otherwise they grow, up to `maxReplicas`."""
    assert placement.cluster is not None
    workers, head = declared_groups(placement, site)
    _check_worker_groups(placement, workers)
    written = cluster_spec(placement.cluster.checked())["workerGroupSpecs"]
    suspended = {group["groupName"] for group in written if group.get("suspend")}
    workers = [_as_single_pods(group) for group in workers if group.shape.group not in suspended]
    groups = for_nodes_of(site, [*workers, *head])
    spec, namespace = spec_for_nodes_of(site, placement.spec), placement.found.metadata.get("namespace")
    cluster = ClusterName(kubectl.namespace or namespace, spec.cluster_ref.name)
    shapes = [group.shape for group in groups]
    devices = devices_for_pods(site, kubectl, shapes, placement.manifests, cluster.namespace)
    groups = [replace(group, shape=devices.shape_with_devices(group.shape)) for group in groups]
    empty = replace(with_devices(site, devices), pods=[], claimed=())
    # `plan_on_pods` takes a group with no pods to be at its `maxReplicas`.
    growing = [
        each if each.shape.head else replace(each, shape=replace(each.shape, count=0)) for each in groups
    ]
    attempts = [[each for each in groups if each.shape.count], growing]
    with progress(f"Planning {placement.name} on {counted(len(site.nodes), 'node')}"):
        for attempt in filter(None, attempts):
            planned = plan_on_pods(spec, empty, attempt, cluster)
            if isinstance(planned.outcome, Plan):
                return _sized(planned.outcome, planned.inventory.hosts, workers, grown=attempt is growing)
    assert isinstance(planned.outcome, Refusal)
    return planned.outcome


def _check_worker_groups(placement: FoundPlacement, workers: Sequence[WorkerGroup]) -> None:
    assert placement.cluster is not None
    if not any(group.shape.ray.gpus or group.shape.ray.cpu or group.shape.claims for group in workers):
        raise placement.cluster.mistake("spec", "has no worker group with resources to place the job on")
    for name, count in Counter(group.shape.group.lower() for group in workers).items():
        if count > 1:
            raise placement.cluster.mistake("spec", f"{count} worker groups are named {name!r}")


def _as_single_pods(group: WorkerGroup) -> WorkerGroup:
    """The other scheduler keeps no KubeRay replica together, and nothing steers the pods."""
    most = group.max_replicas * group.shape.hosts_per_replica
    return WorkerGroup(replace(group.shape, hosts_per_replica=1), max_replicas=most, labels=group.labels)


def _sized(
    plan: Plan, candidates: Sequence[Host], workers: Sequence[WorkerGroup], *, grown: bool
) -> SizedJob:
    """The planner joins groups whose pods are alike, as `a+b`. Their hosts go to `a` until it is full."""
    by_name = {host.name: host for host in candidates}
    room = Counter({each.shape.group: each.max_replicas if grown else each.shape.count for each in workers})
    group_of_host = {}
    for position, planned in enumerate(plan.hosts):
        if not (host := by_name[planned.name]).head:
            group_of_host[position] = name = next(each for each in host.worker_group.split("+") if room[each])
            room[name] -= 1
    used = set(group_of_host.values())
    shapes = {each.shape.group: each.shape for each in workers if each.shape.group in used}
    return SizedJob(plan, candidates, group_of_host, shapes)
