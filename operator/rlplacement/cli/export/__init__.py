"""`rlplacement export`: a job's manifest, with the worker groups that make Kueue or KAI deliver its plan.

sizing      plans on an empty cluster, to learn which pods the placement needs
pod_sets    cuts those pods into the sets that must each share a domain
schedulers  has each scheduler's annotations for a set
manifest    writes the sets into the RayCluster or RayJob
"""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import click

from rlplacement.api import names
from rlplacement.api.errors import InvalidSpec
from rlplacement.api.spec import PlacementSpec
from rlplacement.api.spelling import counted
from rlplacement.api.yaml_dialect import dump_yaml
from rlplacement.cli.export.manifest import NewGroup, Rewriter, to_apply
from rlplacement.cli.export.pod_sets import PodSet, pod_sets, selectors_of
from rlplacement.cli.export.schedulers import KAI, KUEUE, kai_annotations, kueue_annotations
from rlplacement.cli.export.sizing import SizedJob, size_job
from rlplacement.cli.files.placements import FoundPlacement, is_object_name
from rlplacement.cli.kubectl import Kubectl
from rlplacement.cli.messages import BadInput, note, printable
from rlplacement.cli.output import write_data
from rlplacement.cli.plan import EXIT_DOES_NOT_FIT, print_refusal, read_placement, site_for
from rlplacement.cli.site import Site
from rlplacement.planner import Refusal
from rlplacement.planner.inputs.replica_counts import at_wanted_size
from rlplacement.topology.kuberay import cluster_spec
from rlplacement.topology.pod_affinity import HOSTNAME_KEY

_KUEUE_MAX_GROUPS = 7


def run(
    kubectl: Kubectl,
    *,
    name: str | None,
    files: Sequence[str],
    target: str,
    queue: str | None,
    topology: str | None,
    nodes: str | None,
    levels: Sequence[str],
    gpu_resources: Sequence[str],
    output: str,
) -> int:
    scheduler = KUEUE if target == "kueue" else KAI
    _check_flags(target, queue, topology)
    placement = read_placement(files, name, nodes)
    placement = placement._replace(spec=_at_full_size(placement.spec))
    spec, owner = placement.spec, placement.cluster
    if spec.strategy == "RayDefault":
        raise placement.found.mistake("spec.strategy", "RayDefault has no constraints to export")
    if owner is None:
        reference = f"{spec.cluster_ref.kind} {spec.cluster_ref.name!r}"
        raise BadInput(f"the files hold no {reference}; export rewrites it, so give it with -f")
    try:
        site = site_for(placement, kubectl, nodes, levels, gpu_resources, with_pods=False)
        job = size_job(placement, site, kubectl)
    except InvalidSpec as error:
        raise placement.found.mistake(error.path, error.problem) from None
    if isinstance(job, Refusal):
        print_refusal(f"{placement.name} (on empty nodes)", job, to_stderr=True)
        return EXIT_DOES_NOT_FIT

    sets, left_out = pod_sets(
        spec, job.plan, job.group_of_host, job.spare_pods, with_slices=scheduler is KUEUE
    )
    sets.sort(key=lambda each: _hardest_first(each, job))
    keys, closest = _level_keys(site), job.narrowest_levels()
    annotations = (
        kai_annotations(sets, closest, keys, topology) if topology else kueue_annotations(sets, closest, keys)
    )
    groups = [
        NewGroup(each.kind.group, each.size, asks, selectors_of(each.kind, spec))
        for each, asks in zip(sets, annotations, strict=True)
    ]
    rewriter = Rewriter(scheduler, queue)
    rewritten = rewriter.rewrite(to_apply(owner.kind, owner.data), groups)
    _write(placement, rewritten, output)

    asked = [key for key in keys.values() if any(key in each.values() for each in annotations)]
    notes = [*job.notes, *rewriter.notes, *_general_notes(spec, site, scheduler.name, asked)]
    problems = [each.text for each in left_out if not job.has_one_domain(each.level)]
    notes += [
        f"not asked for, as these nodes are all in one {each.level}: {each.text}"
        for each in left_out
        if job.has_one_domain(each.level)
    ]
    if scheduler is KUEUE:
        notes += _kueue_notes(job, rewritten)
        problems += [f"the pod affinity in {name}" for name, shape in job.shapes.items() if shape.affinity]
    for text in dict.fromkeys(notes):
        note(text)
    if problems:
        heading = (
            f"{scheduler.name} can't express all that {placement.name} requires, so its pods may not fit:"
        )
        click.secho(printable(heading), fg="red", bold=True, err=True)
        click.echo("\n".join(f"  {printable(each)}" for each in problems), err=True)
    return EXIT_DOES_NOT_FIT if problems else 0


def _check_flags(target: str, queue: str | None, topology: str | None) -> None:
    if target == "kai" and topology is None:
        raise BadInput("--for kai needs --topology, the name of KAI's Topology object")
    if target == "kueue" and topology is not None:
        raise BadInput("--topology is only for KAI; Kueue takes its Topology from the queue's flavor")
    for flag, value, most in (("--queue", queue, 63), ("--topology", topology, 253)):
        if value is not None and not (is_object_name(value) and len(value) <= most):
            raise BadInput(
                f"{flag} {value[:80]!r}: expected up to {most} lower-case letters, digits and dashes"
            )


def _hardest_first(pods: PodSet, job: SizedJob) -> tuple[int, bool, int]:
    together = pods.size if pods.required else pods.slice_size
    return -job.shapes[pods.kind.group].ray.gpus, not pods.kind.selected_by, -together


def _level_keys(site: Site) -> dict[str, str]:
    """The node label of each level, wide to narrow. Of several, it is the one that most nodes use."""
    keys = {}
    for level in site.levels:
        used = Counter(level.key_on(node["metadata"].get("labels", {})) for node in site.nodes)
        keys[level.name] = max(level.node_labels, key=lambda key: used[key])
    return keys | {names.HOST_LEVEL: HOSTNAME_KEY}


def _at_full_size(spec: PlacementSpec) -> PlacementSpec:
    """A queue admits a job whole, so it is asked for every replica that is wanted."""
    components = tuple(each.model_copy(update={"min_replicas": None}) for each in spec.components)
    return at_wanted_size(spec.model_copy(update={"components": components}))


def _general_notes(spec: PlacementSpec, site: Site, scheduler: str, keys: Sequence[str]) -> Iterator[str]:
    if keys:
        guessed = "; name your own with --level" if site.origin == "shorthand" else ""
        yield f"the levels of {scheduler}'s Topology must include {', '.join(keys)}{guessed}"
    constraints = [each for c in spec.components for each in (c.topology, c.spread, c.near, *c.segments)]
    if any(each and each.preferred for each in (spec.topology, *constraints)):
        yield f"{scheduler} is not told of preferred levels; the plan meets those that its pods allow"


def _kueue_notes(job: SizedJob, rewritten: Mapping[str, Any]) -> Iterator[str]:
    if (count := len(cluster_spec(rewritten)["workerGroupSpecs"])) > _KUEUE_MAX_GROUPS:
        yield f"the job has {counted(count, 'worker group')}; Kueue takes 7 in 0.17, 9 in 0.18 and 17 in 0.19"
    if any(shape.claims for shape in job.shapes.values()):
        yield "Kueue chooses nodes without counting claimed devices; steering does count them"


def _write(placement: FoundPlacement, rewritten: Mapping[str, Any], output: str) -> None:
    objects = [
        rewritten if each is placement.cluster else to_apply(each.kind, each.data)
        for each in placement.manifests
    ]
    if output == "json":
        write_data({"apiVersion": "v1", "kind": "List", "items": objects}, output)
    else:
        sys.stdout.write("---\n".join(map(dump_yaml, objects)))
