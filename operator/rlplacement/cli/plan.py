"""`rlplacement plan`."""

from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal

from rlplacement import planner
from rlplacement.api.errors import InvalidSpec
from rlplacement.api.plan import Plan
from rlplacement.api.spec import PlacementSpec, Pool
from rlplacement.api.spelling import counted, nearest
from rlplacement.cli import reports
from rlplacement.cli.drawing.picture import picture_of
from rlplacement.cli.files.documents import source_name
from rlplacement.cli.files.objects import read_manifests
from rlplacement.cli.files.placements import FoundPlacement, find_placement, manifest
from rlplacement.cli.kubectl import Kubectl, KubectlFailed
from rlplacement.cli.messages import BadInput, note, progress
from rlplacement.cli.output import draw, say_refusal, write_data
from rlplacement.cli.planning import Outcome, is_worker_of, plan_on_nodes, plan_on_pods
from rlplacement.cli.shorthand import GPU_RESOURCE
from rlplacement.cli.site import Site, load_site, parse_levels
from rlplacement.planner import Refusal
from rlplacement.topology.kuberay import PodShape, cluster_spec, head_shape, worker_shapes
from rlplacement.topology.levels import DEFAULT_LEVELS
from rlplacement.topology.node_rules import NodeRules, unjudged_rules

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
    if [*files, nodes].count("-") > 1:
        raise BadInput("standard input can be read only once; give -f or --nodes a file")
    placement = find_placement(read_manifests(files), name, ", ".join(map(source_name, files)))
    if output == "manual" and placement.spec.strategy == "RayDefault":
        raise placement.found.mistake("spec.strategy", "RayDefault has no pools for -o manual to save")
    try:
        if nodes is not None:
            # Here the levels are known already, and the nodes may take long to read.
            planner.validate(placement.spec, [each.name for each in parse_levels(levels) or DEFAULT_LEVELS])
        site = load_site(kubectl, nodes, levels, gpu_resources, with_pods=True)
        site = _without_own_workers(site, placement, kubectl)
        outcome = _plan(placement, site, [] if whole_nodes else _shapes(placement, site))
    except InvalidSpec as error:
        raise placement.found.mistake(error.path, error.problem) from None
    for text in (*_unused_levels(site, asked_for=bool(levels)), *outcome.notes):
        note(text)
    _show(placement, outcome, output)
    return 0 if isinstance(outcome.result, Plan) else EXIT_DOES_NOT_FIT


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


def _plan(placement: FoundPlacement, site: Site, shapes: Sequence[PodShape]) -> Outcome:
    spec = placement.spec
    if site.origin == "shorthand" and any(each.node_selector for each in spec.components):
        note("made-up nodes are taken to match every nodeSelector")
        components = tuple(each.model_copy(update={"node_selector": None}) for each in spec.components)
        spec = spec.model_copy(update={"components": components})
    with progress(f"Planning {placement.name} on {counted(len(site.nodes), 'node')}"):
        return plan_on_pods(spec, site, shapes) if shapes else plan_on_nodes(spec, site)


def _without_own_workers(site: Site, placement: FoundPlacement, kubectl: Kubectl) -> Site:
    """The job's cluster may be running already. What its workers hold is the job's to use."""
    if not site.pods:
        return site
    reference = placement.spec.cluster_ref
    namespace = kubectl.namespace or placement.found.metadata.get("namespace")
    cluster = reference.name
    if site.origin == "live":
        namespace = namespace or kubectl.current_namespace()
        if reference.kind == "RayJob":
            try:
                job = replace(kubectl, namespace=namespace).get("rayjobs.ray.io", reference.name) or {}
            except KubectlFailed:
                job = {}
            cluster = (job.get("status") or {}).get("rayClusterName") or cluster
    others = [pod for pod in site.pods if not is_worker_of(pod, namespace, cluster)]
    if own := len(site.pods) - len(others):
        note(f"what the {counted(own, 'worker pod')} of {cluster} hold is counted as free")
    return replace(site, pods=others)


def _shapes(placement: FoundPlacement, site: Site) -> list[PodShape]:
    if placement.cluster is None:
        return []
    owner = placement.cluster.checked()
    title = f"{placement.cluster.kind} {placement.spec.cluster_ref.name}"
    try:
        shapes = [shape for shape in worker_shapes(owner, site.gpu_resources) if shape.count]
        head = head_shape(owner, site.gpu_resources) if placement.spec.use_head else None
    except ValueError as error:
        raise placement.cluster.mistake("spec", str(error)) from None
    shapes += [head] if head else []
    if not any(shape.ray.gpus or shape.ray.cpu for shape in shapes):
        note(f"{title} has no worker pods with resources, so each node is taken as one host")
        return []
    pods = counted(sum(shape.count for shape in shapes), "pod")
    note(
        f"planning on the {pods} of {title}, on the nodes that steering would choose (or give --whole-nodes)"
    )
    for group in cluster_spec(owner).get("workerGroupSpecs", ()):
        if rules := unjudged_rules(group.get("template", {}).get("spec", {})):
            note(f"not judged for the pods of {group['groupName']}: {', '.join(rules)}")
    return [_for_made_up_nodes(shape) for shape in shapes] if site.origin == "shorthand" else shapes


def _for_made_up_nodes(shape: PodShape) -> PodShape:
    """Made-up nodes have the labels, the GPUs' vendor and the devices that any pod asks for."""
    requests = {name: shape.requests[name] for name in ("cpu", "memory") if name in shape.requests}
    requests |= {GPU_RESOURCE: Decimal(shape.ray.gpus)} if shape.ray.gpus else {}
    return replace(shape, requests=requests, rules=NodeRules())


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


def _show(placement: FoundPlacement, outcome: Outcome, output: str) -> None:
    result = outcome.result
    if isinstance(result, Refusal):
        if output in ("json", "yaml"):
            write_data({"fits": False, "proved": result.proved, "reason": result.reason}, output)
        else:
            say_refusal(placement.name, result, to_stderr=output in ("svg", "manual"))
    elif output in ("json", "yaml"):
        ranks = reports.rank_rows(result, outcome.inventory, outcome.pod_groups)
        write_data({"fits": True, **reports.plan_summary(result)}, output, ranks=ranks)
    elif output == "manual":
        write_data(manifest(placement.found.metadata, as_manual(placement.spec, result)), "yaml")
    else:
        draw(picture_of(placement.name, result, outcome.inventory), output)
