"""One worker of a placement, and the options that put an actor in its place."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any

from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rlplacement.api.spec import Resources
from rlplacement.client import probes, ray_state
from rlplacement.client.errors import PlacementError
from rlplacement.client.nodes import Node
from rlplacement.client.probes import BundleLocation

# In older versions, an actor crashes at start if it asks for a GPU and also sets CUDA_VISIBLE_DEVICES.
_FIRST_RAY_WITHOUT_GPU_CRASH = (2, 61)


class ProbeBatch(list[BundleLocation]):
    """The bundles whose GPUs are probed together. It pickles as empty, to keep a pickled worker small."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ProbeBatch, ()


@dataclass(frozen=True)
class Worker:
    """One rank of one replica. It is small when pickled, so it can be handed to its actor."""

    component: str
    replica: int
    rank: int
    # Its position among the ranks of its replica that are on its host.
    local_rank: int
    # None under RayDefault, where Ray chooses.
    node: Node | None = field(repr=False)
    group_id: str | None = field(repr=False)
    bundle_index: int | None
    # Its footprint, as in the spec.
    resources: Resources = field(compare=False, repr=False)
    # The workers that `near` or `perHostOf` pairs it with.
    peers: tuple["Worker", ...] = field(compare=False, repr=False)
    # What Ray is asked for, which is less than the footprint on a time-shared GPU.
    num_gpus: float = field(compare=False, repr=False)
    # The bundles that hold its GPUs: several, if it has several GPUs and time-shares them.
    gpu_bundles: tuple[int, ...] = field(compare=False, repr=False)
    runtime_env: Mapping[str, Any] = field(compare=False, repr=False, default_factory=dict)
    # Further arguments for `Actor.options`.
    _options: Mapping[str, Any] = field(compare=False, repr=False, default_factory=dict)
    _batch: ProbeBatch = field(compare=False, repr=False, default_factory=ProbeBatch)

    def __str__(self) -> str:
        return f"{self.component} replica {self.replica} rank {self.rank}"

    @property
    def host(self) -> str | None:
        return self.node.host if self.node else None

    @property
    def address(self) -> str | None:
        return self.node.address if self.node else None

    @property
    def node_id(self) -> str | None:
        return self.node.node_id if self.node else None

    @property
    def domains(self) -> Mapping[str, str | None]:
        return self.node.domains if self.node else {}

    @property
    def group(self) -> Any:
        """Ray's `PlacementGroup`, or None under RayDefault."""
        return ray_state.group_handle(self.group_id) if self.group_id else None

    def options(self, **overrides: Any) -> dict[str, Any]:
        """Arguments for `Actor.options`. A `runtime_env` is merged; any other override replaces ours."""
        options: dict[str, Any] = {"num_cpus": self.resources.cpu, "num_gpus": self.num_gpus}
        if self.resources.memory:
            options["memory"] = self.resources.memory
        if self.resources.custom:
            options["resources"] = dict(self.resources.custom)
        if self.group_id:
            options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(self.group, self.bundle_index)
        elif self.node:
            options["label_selector"] = dict(self.node.label_selector)
        runtime_env = self.runtime_env
        if len(self.gpu_bundles) > 1:
            variable = self._devices()[0].variable
            devices = {variable: ",".join(self.gpu_ids()), f"RAY_EXPERIMENTAL_NOSET_{variable}": "1"}
            runtime_env = merge_runtime_envs({"env_vars": devices}, runtime_env)
            if ray_state.ray_version() < _FIRST_RAY_WITHOUT_GPU_CRASH:
                options["num_gpus"] = 0
        if runtime_env := merge_runtime_envs(runtime_env, overrides.pop("runtime_env", None)):
            options["runtime_env"] = runtime_env
        return {**options, **self._options, **overrides}

    def gpu_ids(self) -> tuple[str, ...]:
        """The worker's physical GPUs, as `CUDA_VISIBLE_DEVICES` names them. The node is asked once."""
        return tuple(gpu for devices in self._devices() for gpu in devices.ids)

    def _devices(self) -> list[probes.Devices]:
        if self.resources.gpu and not self.group_id:
            raise PlacementError(f"{self} has no GPUs of its own: under RayDefault, Ray chooses them")
        return probes.devices(bundles_with_gpus([self]), along_with=self._batch)


def merge_runtime_envs(under: Mapping[str, Any], over: Mapping[str, Any] | None) -> dict[str, Any]:
    """Keys of `over` replace those of `under`, except `env_vars`, which is merged variable by variable."""
    over = over or {}
    merged = {**under, **over}
    if variables := {**under.get("env_vars", {}), **(over.get("env_vars") or {})}:
        merged["env_vars"] = variables
    return merged


def scheduling_target(worker: Worker) -> object:
    """Returns what Ray schedules the worker's actor by. If it changes, Ray can't restart the actor."""
    if worker.group_id:
        return worker.group_id, worker.bundle_index
    return worker.node and worker.node.label_selector


def current_node_ids(workers: Sequence[Worker]) -> dict[Worker, str | None]:
    """The live Ray node that has each worker's bundle now. Workers that Ray may put anywhere are left out."""
    ray_state.require_ray()
    groups = ray_state.group_states({worker.group_id for worker in workers if worker.group_id})
    live = ray_state.live_nodes()
    found = {}
    for worker in workers:
        node_id = worker.node_id
        if worker.group_id and worker.bundle_index is not None:
            node_ids = groups[worker.group_id].node_ids
            node_id = node_ids[worker.bundle_index] if node_ids else None
        if worker.node or worker.group_id:
            found[worker] = node_id if node_id in live else None
    return found


def displaced(workers: Sequence[Worker]) -> dict[Worker, str | None]:
    """The workers that are not on the node that they name, each with the node that it is on, if any."""
    found = current_node_ids(workers)
    return {worker: now for worker, now in found.items() if now is None or now != worker.node_id}


def bundles_with_gpus(workers: Iterable[Worker]) -> list[BundleLocation]:
    """Returns the bundles in the workers' order, and only once where workers share one."""
    bundles = (
        BundleLocation(worker.group_id, index, worker.node.node_id)
        for worker in workers
        if worker.group_id and worker.node
        for index in worker.gpu_bundles
    )
    return list(dict.fromkeys(bundles))


def assign_by_host(workers: Iterable[Worker], over: Iterable[Worker]) -> dict[Worker, tuple[Worker, ...]]:
    """Assigns each worker to one of `over` on its host, or round-robin to any if its host has none."""
    shares: dict[Worker, list[Worker]] = {owner: [] for owner in over}
    if not shares:
        return {}
    on_host = defaultdict(list)
    for owner in shares:
        on_host[owner.host].append(owner)
    turns = {host: cycle(owners) for host, owners in on_host.items()}
    anywhere = cycle(shares)
    for worker in workers:
        shares[next(turns.get(worker.host, anywhere))].append(worker)
    return {owner: tuple(share) for owner, share in shares.items()}
