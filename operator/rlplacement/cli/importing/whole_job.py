"""`rlplacement import --image`: all the objects of a job, for `kubectl apply`."""

import posixpath
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rlplacement.api import names
from rlplacement.api.annotation import placement_annotation
from rlplacement.api.errors import InvalidSpec
from rlplacement.api.spec import PlacementSpec
from rlplacement.api.yaml_dialect import dump_yaml
from rlplacement.cli.export.manifest import to_apply
from rlplacement.cli.export.sizing import size_job
from rlplacement.cli.files.annotations import name_of, placement_of
from rlplacement.cli.files.objects import objects_in
from rlplacement.cli.files.placements import find_placement, is_object_name
from rlplacement.cli.importing.additions import Additions, notes_on, with_additions
from rlplacement.cli.importing.comments import Comments, commented
from rlplacement.cli.importing.installed import Operator, find_operator, needs_compute_domain
from rlplacement.cli.importing.new_job import new_job
from rlplacement.cli.importing.pod_command import check_entrypoint, pod_command
from rlplacement.cli.importing.pod_sizes import fewest_ray_cpus, pod_sizes, pods_needed
from rlplacement.cli.importing.reading import Request
from rlplacement.cli.importing.user_job import read_pod_template
from rlplacement.cli.kubectl import Kubectl
from rlplacement.cli.messages import BadInput, note
from rlplacement.cli.output import write_data
from rlplacement.cli.site import Site, load_site
from rlplacement.importer.setting import Converted
from rlplacement.planner import Refusal
from rlplacement.topology.kuberay import cluster_spec, worker_groups

# KubeRay names Services after a RayJob, with room for its own suffixes.
_JOB_NAME = re.compile(r"[a-z]([-a-z0-9]{0,45}[a-z0-9])?")
_CLUSTER = ("spec", "rayClusterSpec")
_WORKERS = (*_CLUSTER, "workerGroupSpecs", 0)
_COMMENTS: Comments = {
    ("metadata", "annotations", names.PLACEMENT_ANNOTATION): "If the script's sizes change, import it again.",
    ("spec", "entrypoint"): "`run` starts the command again after a fault. It takes --stall-seconds N.",
    ("spec", "backoffLimit"): "How often KubeRay starts over with a new cluster, as after the head is lost.",
    ("spec", "shutdownAfterJobFinishes"): "Add ttlSecondsAfterFinished to keep the pods and logs a while.",
    (*_CLUSTER, "rayVersion"): "KubeRay turns tokens on only from 2.52.0. The image may have a later Ray.",
}

Object = dict[str, Any]


@dataclass(frozen=True)
class JobOptions:
    image: str
    volumes: Sequence[str]
    spares: int | None
    stall_seconds: float | None
    priority_class: str | None
    queue: str | None
    pod_template: str | None
    compute_domain: bool | None
    operator_image: str | None
    nodes: str | None
    levels: Sequence[str]
    gpu_resources: Sequence[str]


@dataclass(frozen=True)
class _PlainJob:
    """A RayJob before the additions."""

    job: Object
    # The objects that come with it.
    others: list[Object]
    # How many pods it needs without spares, if its size is ours to set.
    pods: int | None
    manages_ray: bool
    comments: Comments


def write_job(
    kubectl: Kubectl, request: Request, options: JobOptions, name: str | None, stem: str, output: str
) -> None:
    volumes = _checked_options(options)
    if request.script is None:
        raise BadInput(f"{request.source}: --image needs the script or the RayJob that launches this config")
    if name and not _JOB_NAME.fullmatch(name):
        raise BadInput(
            f"--name: {name!r} can't name a RayJob: use up to 47 characters, a letter first, no dots"
        )
    converted = _placement(request)
    own_name = name_of(request.job.found) if request.job else stem if stem[0].isalpha() else f"job-{stem}"
    prefix = name or own_name[:47].rstrip("-")
    site = load_site(kubectl, options.nodes, options.levels, options.gpu_resources, with_pods=True)
    repair = {"evacuate": True, **converted.spec.get("repair", {})}
    repair |= {"spareHostsPer": {site.levels[-1].name: options.spares}} if options.spares else {}
    fields = {**converted.spec, "repair": repair}
    spec = request.valid_spec(replace(converted, spec=fields), prefix, "RayJob")
    spec = spec.model_copy(update={"repair": spec.repair.model_copy(update={"spare_hosts_per": {}})})
    if request.job:
        plain = _users_job(request, name, options, spec, site, volumes)
    else:
        plain = _job_for_script(request, converted, prefix, options, spec, site, volumes)

    operator = find_operator(kubectl, options.operator_image, offline=options.nodes is not None)
    wanted = [_token_grant(prefix, operator)]
    channel = None
    if _gets_compute_domain(kubectl, site, options, plain):
        wanted.append(_compute_domain(prefix, channel := f"{prefix}-channel"))
    given = {(each.get("kind"), each.get("metadata", {}).get("name")) for each in plain.others}
    others = [
        *plain.others,
        *(each for each in wanted if (each["kind"], each["metadata"]["name"]) not in given),
    ]
    pull_policy = {"imagePullPolicy": operator.pull_policy} if operator.pull_policy else {}
    annotation = placement_annotation(plain.job["metadata"])
    additions = Additions(
        annotation if fields == converted.spec else commented(fields, converted.comments),
        options.image,
        {"image": operator.image, **pull_policy},
        volumes,
        options.priority_class,
        options.queue,
        channel,
        tuple(_gpu_groups(plain.job, site)),
        plain.pods,
        plain.manages_ray,
        options.stall_seconds,
    )

    def objects(spares: int) -> list[Object]:
        job = with_additions(plain.job, replace(additions, pods=plain.pods and plain.pods + spares))
        return [*others, job]

    spares = sum(repair.get("spareHostsPer", {}).values())
    every = _sized_for_the_nodes(objects, spares, site, kubectl)
    for text in dict.fromkeys(notes_on(plain.job, every[-1]) if request.job else ()):
        note(text)
    if namespace := kubectl.namespace or plain.job["metadata"].get("namespace"):
        # An object that came with the user's RayJob may be one that has no namespace.
        for each in every[len(plain.others) if request.job else 0 :]:
            each["metadata"]["namespace"] = namespace
    _write(every, plain.comments, output)


def _checked_options(options: JobOptions) -> dict[str, str]:
    """Returns the volumes' claims by their paths."""
    for flag, image in (("--image", options.image), ("--operator-image", options.operator_image)):
        if image is not None and not re.fullmatch(r"[A-Za-z0-9][-\w.:/@+]*", image, re.ASCII):
            raise BadInput(f"{flag}: {image[:80]!r} is not the name of an image")
    for flag, value, most in (
        ("--queue", options.queue, 63),
        ("--priority-class", options.priority_class, 253),
    ):
        if value is not None and not (is_object_name(value) and len(value) <= most):
            raise BadInput(
                f"{flag} {value[:80]!r}: expected up to {most} lower-case letters, digits and dashes"
            )
    volumes: dict[str, str] = {}
    for text in options.volumes:
        claim, _, path = text.partition(":")
        if not is_object_name(claim) or not re.fullmatch(r"/[^:]*[^:/]/?", path):
            raise BadInput(f"--volume {text[:80]!r}: expected a claim and a path, such as checkpoints:/data")
        if volumes.setdefault(posixpath.normpath(path), claim) != claim:
            raise BadInput(f"--volume: two claims can't both be at {path}")
    return volumes


def _placement(request: Request) -> Converted:
    """A RayJob that carries a placement keeps it, so its entrypoint may be any program."""
    if request.job and (request.overrides or request.variables):
        raise BadInput(f"{request.source}: with --image, write overrides and variables in the RayJob itself")
    if request.job and placement_annotation(request.job.found.metadata) is not None:
        fields = placement_of(request.job.found).data["spec"]
        return Converted({key: value for key, value in fields.items() if key != "clusterRef"}, ())
    # The job is handed all overrides, so those that do not change the placement are not idle.
    converted = request.read(note_idle=False)
    if converted.unplaced:
        raise BadInput(
            f"{request.source}: the job would lack the GPUs of {', '.join(converted.unplaced)}; import it "
            f"without --image, add them, and give a RayJob with the result in {names.PLACEMENT_ANNOTATION}"
        )
    return converted


def _job_for_script(
    request: Request,
    converted: Converted,
    name: str,
    options: JobOptions,
    spec: PlacementSpec,
    site: Site,
    volumes: Mapping[str, str],
) -> _PlainJob:
    template = read_pod_template(options.pod_template)
    mounts = [*volumes, *_mount_paths(template)]
    if not mounts:
        note("the job has no --volume, and `rlplacement run` refuses checkpoints on a pod's own disk")
    command = pod_command(request, converted, mounts)
    sizes = pod_sizes(spec, site, template["spec"])
    gpus = int(sizes.worker[sizes.gpu_resource])
    pods = pods_needed(spec, site, gpus)
    config_map, job = new_job(
        name, command, template, sizes, pods + (options.spares or 0), fewest_ray_cpus(spec, gpus, pods)
    )
    container = ("template", "spec", "containers", 0)
    comments = {
        (
            *_CLUSTER,
            "headGroupSpec",
            *container,
            "resources",
        ): "The head runs only the script. Give a busy driver more.",
        (*_WORKERS, "replicas"): "Kueue admits a fixed number of pods, and this counts the spares."
        if options.queue
        else "The operator asks for the pods that the placement needs, up to maxReplicas.",
        (
            *_WORKERS,
            "rayStartParams",
        ): "This leaves CPUs for the framework's own actors, beside the placement's.",
        (*_WORKERS, *container): "Add your variables here and in the head, such as a token from a Secret.",
        (*_WORKERS, *container, "resources"): f"The CPUs and memory for these GPUs are {sizes.origin}.",
    }
    return _PlainJob(job, [config_map], pods, command.manages_ray, comments)


def _users_job(
    request: Request,
    name: str | None,
    options: JobOptions,
    spec: PlacementSpec,
    site: Site,
    volumes: Mapping[str, str],
) -> _PlainJob:
    assert request.job is not None
    found = request.job.found
    if options.pod_template:
        raise BadInput("--pod-template is for a script; a RayJob has its own pods")
    if any(each.kind == names.KIND for each in request.job.objects):
        raise BadInput(f"{request.source}: move the {names.KIND}'s spec into {names.PLACEMENT_ANNOTATION}")
    job = to_apply(found.kind, found.data)
    job["metadata"] |= {"name": name} if name else {}
    if not cluster_spec(job):
        raise found.mistake("spec.rayClusterSpec", "is required with --image, as its pods need the client")
    try:
        groups = _gpu_groups(job, site)
    except ValueError as error:
        raise found.mistake("spec", str(error)) from None
    if not groups:
        raise found.mistake("spec.rayClusterSpec", "has no worker group with GPUs")
    mounts = [*volumes, *_mount_paths(cluster_spec(job)["headGroupSpec"]["template"])]
    manages_ray = check_entrypoint(request, mounts)
    pods = None
    # A placement of the user's may select nodes, and then made-up ones can't tell how many pods it needs.
    if not any(each.node_selector for each in spec.components):
        shapes = [each.shape for each in worker_groups(job, site.gpu_resources) if each.shape.group in groups]
        if len(shapes) == 1 and shapes[0].hosts_per_replica == 1 and shapes[0].ray.gpus:
            pods = pods_needed(spec, site, shapes[0].ray.gpus)
        elif options.spares or options.queue:
            note(f"the sizes of {', '.join(groups)} are left as they are; see that they count the spares")
    others = [to_apply(each.kind, each.data) for each in request.job.objects if each is not found]
    return _PlainJob(job, others, pods, manages_ray, {})


def _mount_paths(template: Mapping[str, Any]) -> list[str]:
    return [each["mountPath"] for each in template["spec"]["containers"][0].get("volumeMounts") or ()]


def _gpu_groups(job: Object, site: Site) -> list[str]:
    shapes = (group.shape for group in worker_groups(job, site.gpu_resources))
    return [shape.group for shape in shapes if shape.ray.gpus or shape.claims]


def _gets_compute_domain(kubectl: Kubectl, site: Site, options: JobOptions, plain: _PlainJob) -> bool:
    if options.compute_domain is not None:
        return options.compute_domain
    # A node can be in only one domain.
    claims = [claim for group in worker_groups(plain.job, site.gpu_resources) for claim in group.shape.claims]
    has_one = any(re.search("channel|compute-?domain|imex", " ".join(claim[:2])) for claim in claims)
    has_one |= any(each.get("kind") == "ComputeDomain" for each in plain.others)
    return not has_one and needs_compute_domain(kubectl, site)


def _sized_for_the_nodes(
    objects: Callable[[int], list[Object]], spares: int, site: Site, kubectl: Kubectl
) -> list[Object]:
    """`objects` takes the number of spare pods, which depends on how many racks the plan uses."""
    first = objects(spares)
    placement = find_placement(list(objects_in(first, "the job")), None, "the job")
    try:
        sized = size_job(placement, site, kubectl)
    except InvalidSpec as error:
        raise BadInput(f"the job does not suit this cluster: {error}") from None
    if isinstance(sized, Refusal):
        note(f"the job will wait for nodes, as it does not fit even when these are empty: {sized.reason}")
        return first
    racks = len({host.domains for host in sized.plan.hosts})
    return objects(spares * racks) if spares and racks > 1 else first


def _token_grant(name: str, operator: Operator) -> Object:
    return {
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "RoleBinding",
        "metadata": {"name": f"{name}-ray-token"},
        "roleRef": {
            "apiGroup": "rbac.authorization.k8s.io",
            "kind": "ClusterRole",
            "name": f"{operator.service_account}-tokens",
        },
        "subjects": [
            {"kind": "ServiceAccount", "name": operator.service_account, "namespace": operator.namespace}
        ],
    }


def _compute_domain(name: str, channel: str) -> Object:
    return {
        "apiVersion": "resource.nvidia.com/v1beta1",
        "kind": "ComputeDomain",
        "metadata": {"name": name},
        "spec": {"numNodes": 0, "channel": {"resourceClaimTemplate": {"name": channel}}},
    }


def _write(objects: Sequence[Object], own: Comments, output: str) -> None:
    if output == "json":
        write_data({"apiVersion": "v1", "kind": "List", "items": objects}, output)
        return
    comments = {**_COMMENTS, **own}
    grant = "# This lets the operator read Secrets in this namespace, by name, as it must for Ray's token.\n"
    texts = [
        grant * each["metadata"].get("name", "").endswith("-ray-token") + dump_yaml(each)
        for each in objects[:-1]
    ]
    sys.stdout.write("---\n".join([*texts, commented(objects[-1], comments, above=True)]))
