"""`rlplacement plan`."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import click

from rlplacement import planner
from rlplacement.api import names
from rlplacement.api.errors import InvalidSpec
from rlplacement.api.plan import Plan, PlannedHost
from rlplacement.api.spec import PlacementSpec, Pool
from rlplacement.api.spelling import counted, nearest, some
from rlplacement.cli import reports
from rlplacement.cli.cluster_pods import ClusterName, groups_in_files, plan_on_pods, usable_groups
from rlplacement.cli.devices import devices_for_pods, devices_for_whole_nodes, with_devices
from rlplacement.cli.drawing.picture import picture_of
from rlplacement.cli.files.documents import source_name
from rlplacement.cli.files.objects import read_manifests
from rlplacement.cli.files.placements import FoundPlacement, find_placement, manifest
from rlplacement.cli.kubectl import Kubectl, KubectlFailed
from rlplacement.cli.kuberay_operator import batch_scheduler_of_kuberay
from rlplacement.cli.messages import BadInput, note, printable, progress
from rlplacement.cli.output import draw, write_data
from rlplacement.cli.site import Site, load_site, other_reservations, parse_levels
from rlplacement.cli.sized_groups import plan_with_sizing, sizes
from rlplacement.planner import Refusal
from rlplacement.planner.pods.planning import PodPlan
from rlplacement.planner.refusal.wording import held_by
from rlplacement.planner.replicas.shortfall import shortfall
from rlplacement.planner.replicas.spares import choose_spares
from rlplacement.topology.hosts import PlacedPod, inventory_of_nodes, use_by_plan
from rlplacement.topology.kuberay import WorkerGroup, shape_of_pod
from rlplacement.topology.levels import DEFAULT_LEVELS, replica_rack
from rlplacement.topology.pods import holds_room
from rlplacement.topology.risk import avoided_nodes

EXIT_DOES_NOT_FIT = 1


def run(
    kubectl: Kubectl,
    *,
    name: str | None,
    files: Sequence[str],
    nodes: str | None,
    levels: Sequence[str],
    gpu_resources: Sequence[str],
    whole_nodes: bool,
    output: str,
) -> int:
    placement = read_placement(files, name, nodes)
    if output == "manual" and placement.spec.strategy == "RayDefault":
        raise placement.found.mistake("spec.strategy", "RayDefault has no pools for -o manual to save")
    try:
        site = site_for(placement, kubectl, nodes, levels, gpu_resources, with_pods=True)
        groups = [] if whole_nodes else groups_in_files(placement, site)
        planned = _plan(placement, site, groups, kubectl)
    except InvalidSpec as error:
        raise placement.found.mistake(error.path, error.problem) from None
    for text in (*_unused_levels(site, asked_for=bool(levels)), *planned.shortages):
        note(text)
    _show(placement, planned, sizes(groups, planned), output)
    return 0 if isinstance(planned.outcome, Plan) else EXIT_DOES_NOT_FIT


def read_placement(files: Sequence[str], name: str | None, nodes: str | None) -> FoundPlacement:
    if [*files, nodes].count("-") > 1:
        raise BadInput("standard input can be read only once; give -f or --nodes a file")
    return find_placement(read_manifests(files), name, ", ".join(map(source_name, files)))


def site_for(
    placement: FoundPlacement,
    kubectl: Kubectl,
    nodes: str | None,
    levels: Sequence[str],
    gpu_resources: Sequence[str],
    *,
    with_pods: bool,
) -> Site:
    if nodes is not None:
        # Here the levels are known already, and the nodes may take long to read.
        planner.validate(placement.spec, [each.name for each in parse_levels(levels) or DEFAULT_LEVELS])
    site = load_site(kubectl, nodes, levels, gpu_resources, with_pods=with_pods)
    return site.avoiding(avoided_nodes(placement.found.metadata))


def spec_for_nodes_of(site: Site, spec: PlacementSpec) -> PlacementSpec:
    if site.origin != "shorthand" or not any(each.node_selector for each in spec.components):
        return spec
    note("made-up nodes are taken to match every nodeSelector")
    components = tuple(each.model_copy(update={"node_selector": None}) for each in spec.components)
    return spec.model_copy(update={"components": components})


def as_manual(spec: PlacementSpec, plan: Plan) -> PlacementSpec:
    """The spec with the pools and ranges that its strategy stands for."""
    written = {pool.name: pool for pool in spec.pools}
    used = dict.fromkeys(each.pool for each in plan.components if each.pool)
    components = tuple(
        component.model_copy(update={"pool": planned.pool, "gpu_range": planned.gpu_range})
        for component, planned in zip(spec.components, plan.components, strict=True)
    )
    pools = tuple(written.get(name) or Pool(name=name) for name in used)
    changes = {"strategy": "Manual", "env_strategy": "Default", "pools": pools, "components": components}
    return spec if spec.strategy == "Manual" else spec.model_copy(update=changes)


def _plan(placement: FoundPlacement, site: Site, groups: Sequence[WorkerGroup], kubectl: Kubectl) -> PodPlan:
    """If the job's cluster is running, its workers count as free unless another placement uses them."""
    spec = spec_for_nodes_of(site, placement.spec)
    cluster = _running_cluster(placement, site, kubectl)
    workers = [(_placed_pod(pod, site), pod) for pod in site.pods if _node_type(pod, cluster) == "worker"]
    others = {}
    if workers and site.origin == "live":
        others = other_reservations(
            replace(kubectl, namespace=cluster.namespace), cluster.name, placement.name
        )
    held = {name for each in others.values() for name, _ in use_by_plan(each, [pod for pod, _ in workers])}
    staying = [pod for pod, _ in workers if pod.name in held]
    if freed := {id(body): body["metadata"].get("uid", "") for pod, body in workers if pod.name not in held}:
        note(f"what {counted(len(freed), 'worker pod')} of {cluster.name} hold is counted as free")
        site = replace(site, pods=[pod for pod in site.pods if id(pod) not in freed])
    if staying:
        note(f"the groups of {', '.join(sorted(others))} stay on {counted(len(staying), 'worker pod')}")
    with progress(f"Planning {placement.name} on {counted(len(site.nodes), 'node')}"):
        if not groups:
            site = with_devices(site, devices_for_whole_nodes(site, kubectl), set(freed.values()))
            inventory = inventory_of_nodes(site.nodes, site.levels, site.gpu_resources, site.used())
            outcome = planner.plan(spec, inventory)
            spares = choose_spares(spec, outcome, inventory) if isinstance(outcome, Plan) else ()
            return _naming_holders(PodPlan(outcome, inventory, spares=spares), site)
        groups = usable_groups(groups, placement.name, others)
        is_steered = any(group.steered_for or group.replica_within for group in groups)
        if is_steered and site.origin == "live" and (scheduler := batch_scheduler_of_kuberay(kubectl)):
            groups = [replace(each, shape=replace(each.shape, batch_scheduler=scheduler)) for each in groups]
        heads = (pod for pod in site.pods if _node_type(pod, cluster) == "head" and holds_room(pod))
        staying += [head for pod in heads if (head := _placed_pod(pod, site)).node in site.node_names]
        shapes = [group.shape for group in groups]
        devices = devices_for_pods(site, kubectl, shapes, placement.manifests, cluster.namespace)
        groups = [replace(group, shape=devices.shape_with_devices(group.shape)) for group in groups]
        staying = [pod._replace(shape=devices.shape_with_devices(pod.shape)) for pod in staying]
        site = with_devices(site, devices, set(freed.values()))
        plan_on = partial(
            plan_on_pods, spec, site, cluster=cluster, staying=staying, others=list(others.values())
        )
        return _naming_holders(plan_with_sizing(spec, site, groups, plan_on), site)


def _node_type(pod: Mapping[str, Any], cluster: ClusterName) -> str | None:
    """Gives "head" or "worker" for a pod of this cluster."""
    metadata = pod.get("metadata") or {}
    labels = metadata.get("labels") or {}
    in_namespace = cluster.namespace in (None, metadata.get("namespace"))
    is_own = in_namespace and labels.get(names.KUBERAY_CLUSTER) == cluster.name
    return labels.get(names.KUBERAY_NODE_TYPE) if is_own else None


def _naming_holders(planned: PodPlan, site: Site) -> PodPlan:
    """Adds to a refusal whose pods hold GPUs. It knows only the pods that the user may list, or has given."""
    if isinstance(planned.outcome, Plan) or not (holders := held_by(site.gpus_by_holder())):
        return planned
    reason = f"{planned.outcome.reason.rstrip('.')}. In use: {holders}."
    return replace(planned, outcome=replace(planned.outcome, reason=reason))


def _placed_pod(pod: Mapping[str, Any], site: Site) -> PlacedPod:
    metadata, spec = pod["metadata"], pod["spec"]
    shape = shape_of_pod(spec, metadata["labels"], site.gpu_resources)
    slot_id = metadata.get("annotations", {}).get(names.SLOT_ANNOTATION)
    return PlacedPod(
        metadata.get("name", ""), spec.get("nodeName", ""), shape, slot_id, replica_rack(metadata["labels"])
    )


def _running_cluster(placement: FoundPlacement, site: Site, kubectl: Kubectl) -> ClusterName:
    reference = placement.spec.cluster_ref
    namespace = kubectl.namespace or placement.found.metadata.get("namespace")
    if site.origin != "live" or not site.pods:
        return ClusterName(namespace, reference.name)
    namespace, job = namespace or kubectl.current_namespace(), None
    if reference.kind == "RayJob":
        with contextlib.suppress(KubectlFailed):
            job = replace(kubectl, namespace=namespace).get("rayjobs.ray.io", reference.name)
    return ClusterName(namespace, ((job or {}).get("status") or {}).get("rayClusterName") or reference.name)


def _unused_levels(site: Site, *, asked_for: bool) -> list[str]:
    """A mistyped key would otherwise pass for a cluster without racks."""
    keys = {key for node in site.nodes for key, value in node["metadata"].get("labels", {}).items() if value}
    unused = [level for level in site.levels if keys.isdisjoint(level.node_labels)]
    if not asked_for:
        bare = site.nodes and site.levels[-1] in unused
        advice = "name the label with --level, or see `rlplacement topology`"
        return [f"no node has a known {site.levels[-1].name} label; {advice}"] if bare else []
    notes = []
    for level in unused:
        close = nearest(level.node_labels[0], sorted(keys))
        hint = f"; did you mean {close!r}?" if close else ""
        notes.append(f"no node has the label {level.node_labels[0]} of the level {level.name}{hint}")
    return notes


def _show(placement: FoundPlacement, planned: PodPlan, sizing: Sequence[dict[str, Any]], output: str) -> None:
    result = planned.outcome
    if isinstance(result, Refusal):
        if output in ("json", "yaml"):
            write_data({"fits": False, "proved": result.proved, "reason": result.reason}, output)
        else:
            print_refusal(placement.name, result, to_stderr=output in ("svg", "manual"))
        return
    more = _report_sizes(placement.spec, result, [each.host for each in planned.spares], sizing)
    if output in ("json", "yaml"):
        ranks = reports.rank_rows(result, planned.inventory.hosts)
        write_data({"fits": True, **reports.plan_summary(result), **more}, output, ranks=ranks)
    elif output == "manual":
        write_data(manifest(placement.found.metadata, as_manual(placement.spec, result)), "yaml")
    else:
        draw(picture_of(placement.name, result, planned.inventory, spares=planned.spares), output)


def _report_sizes(
    spec: PlacementSpec, plan: Plan, spares: Sequence[PlannedHost], sizing: Sequence[dict[str, Any]]
) -> dict[str, Any]:
    """Notes the pods, the spares and what the plan lacks, and returns those that apply as plain data."""
    for each in sizing:
        pods = counted(each["pods"], "pod")
        note(f"sizing would set replicas: {each['replicas']} on {each['workerGroup']}, which makes {pods}")
    if spares:
        note(f"spare hosts would run on {some([host.node for host in spares])}")
    if lacking := shortfall(spec, plan, spares):
        note(f"the job would be Ready, but {lacking}")
    data = {"sizing": list(sizing), "spareHosts": [host.node for host in spares], "shortfall": str(lacking)}
    return {key: value for key, value in data.items() if value}


def print_refusal(name: str, refusal: Refusal, *, to_stderr: bool) -> None:
    verdict = (
        f"{name} does not fit" if refusal.proved else f"No plan was found for {name}, though one may exist"
    )
    click.secho(f"{verdict}:", fg="red", bold=True, err=to_stderr)
    click.echo(f"  {printable(refusal.reason)}", err=to_stderr)
