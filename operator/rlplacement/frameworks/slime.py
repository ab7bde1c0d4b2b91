"""slime: stands in for its `create_placement_groups`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, SupportsIndex

import yaml

from rlplacement.client import ray_state
from rlplacement.client.component import Component
from rlplacement.client.connection import connect
from rlplacement.client.errors import PlacementError
from rlplacement.client.placement import Placement
from rlplacement.client.probes import BundleLocation
from rlplacement.client.worker import bundles_with_gpus
from rlplacement.frameworks.gpu_bundles import Gpu, component_for, connected, gpu_bundles, in_gpu_order
from rlplacement.frameworks.group_view import GroupView
from rlplacement.frameworks.segments import spec_of
from rlplacement.frameworks.settings_check import check_settings
from rlplacement.frameworks.sglang_engines import EngineLayout
from rlplacement.importer import slime as settings

# The group, its bundles in rank order, and the physical GPU of each.
Bundles = tuple[Any, list[int], list[int | str]]


def create_placement_groups(args: Any, placement: Placement | str) -> dict[str, Bundles | None]:
    """What slime's function of this name returns for the same `args`, from the placement."""
    placement = connected(placement)
    actor = rollout = None
    train_gpus = args.actor_num_nodes * args.actor_num_gpus_per_node
    if not getattr(args, "debug_rollout_only", False):
        actor = _checked(component_for(placement, "Train", "actor", "train"), train_gpus)
    engines_elsewhere = getattr(args, "debug_train_only", False) or getattr(args, "rollout_external", False)
    if not engines_elsewhere and args.rollout_num_gpus:
        rollout = _checked(component_for(placement, "Rollout", "rollout"), args.rollout_num_gpus)

    unused: Bundles = (None, [], [])
    groups: dict[str, Bundles | None] = {"actor": unused, "rollout": unused, "critic": None}
    if actor and rollout and _are_colocated(args, actor, rollout):
        # slime hands weights from trainer i to the engine on its GPU i, so both get one order.
        trainers, engines = gpu_bundles(actor), gpu_bundles(rollout)
        gpus = in_gpu_order(max(trainers, engines, key=len))
        _engine_layout(args, placement, rollout).check(gpus[: args.rollout_num_gpus])
        groups |= {"actor": _fixed(gpus[: len(trainers)]), "rollout": _fixed(gpus[: len(engines)])}
    else:
        if actor:
            groups["actor"] = _fixed(in_gpu_order(gpu_bundles(actor)))
        if rollout:
            groups["rollout"] = _Engines(args, placement, rollout).bundles()
    if getattr(args, "use_critic", False):
        groups["critic"] = groups["actor"]
        if "critic" in placement:
            groups["critic"] = _fixed(in_gpu_order(gpu_bundles(_checked(placement["critic"], train_gpus))))
    check_settings(placement, "slime", lambda: settings.needs(vars(args), _load))
    return groups


def follows_rebuilds(bundles: Bundles) -> bool:
    """Whether an engine that is started again in these bundles finds the group that has replaced its own."""
    return isinstance(bundles[0], _RepairedGroup)


def _load(path: str) -> Any:
    """A file that an argument names may be only on the nodes that read it."""
    return yaml.safe_load(Path(path).read_bytes()) if Path(path).is_file() else None


def _checked(component: Component, gpus: int) -> Component:
    if (planned := len(gpu_bundles(component))) < gpus:
        raise PlacementError(f"slime's arguments ask for {gpus} GPUs, and {component.name} has {planned}")
    if not all(worker.resources.cpu for worker in component):
        raise PlacementError(f"slime's actors take some CPU: give {component.name} `resources.cpu: 1`")
    return component


def _are_colocated(args: Any, actor: Component, rollout: Component) -> bool:
    """Raises if the placement and `--colocate` disagree. slime offloads its models only with that flag."""
    trainers, engines = gpu_bundles(actor), gpu_bundles(rollout)
    aligned = all(trainer == engine for trainer, engine in zip(trainers, engines, strict=False))
    colocate = getattr(args, "colocate", aligned)
    if colocate and not aligned:
        raise PlacementError(
            f"with --colocate, {actor.name} and {rollout.name} must start on the same GPU: "
            "set `strategy: Colocate`, or drop --colocate"
        )
    if not colocate and not set(trainers).isdisjoint(engines):
        raise PlacementError(
            f"{actor.name} and {rollout.name} share GPUs in the placement: "
            "pass --colocate, or set `strategy: Disaggregate`"
        )
    return bool(colocate)


def _fixed(gpus: Sequence[Gpu]) -> Bundles:
    bundles, ids = [bundle for bundle, _ in gpus], [gpu for _, gpu in gpus]
    if len({bundle.group_id for bundle in bundles}) > 1:
        return GroupView(bundles), list(range(len(bundles))), ids
    return ray_state.group_handle(bundles[0].group_id), [bundle.bundle_index for bundle in bundles], ids


def _engine_layout(args: Any, placement: Placement, rollout: Component) -> EngineLayout:
    # `--sglang-config` gives each group of engines a size of its own.
    size = 1 if getattr(args, "sglang_config", None) else getattr(args, "rollout_num_gpus_per_engine", 1)
    per_node = getattr(args, "num_gpus_per_node", size)
    return EngineLayout(spec_of(placement, rollout.name), min(size, per_node), per_node)


class _Engines:
    """The GPUs of slime's engines. It goes to slime's RolloutManager, and follows repairs from there."""

    def __init__(self, args: Any, placement: Placement, rollout: Component) -> None:
        self._placement, self._name, self._count = placement.name, rollout.name, args.rollout_num_gpus
        self._layout = _engine_layout(args, placement, rollout)
        replicas = self._layout.full_hosts_first(rollout)
        # The replica that each of slime's GPU positions belongs to, for as long as the job runs.
        self._owners = [replica.number for replica in replicas for _ in bundles_with_gpus(replica)]
        self._gpus = in_gpu_order([bundle for replica in replicas for bundle in bundles_with_gpus(replica)])
        self._layout.check(self._gpus[: self._count])

    def bundles(self) -> Bundles:
        if len({bundle.group_id for bundle, _ in self._gpus}) == 1:
            return _fixed(self._gpus)
        return _RepairedGroup(self, self._gpus), list(range(len(self._gpus))), _RepairedIds(self, self._gpus)

    def current(self, position: int) -> Gpu:
        """The GPU at this position now. If its group is broken, this waits for the repair."""
        if not _is_in_place(self._gpus[position][0]):
            replicas = {each.number: each for each in connect(self._placement)[self._name].replicas}
            # slime asks for the engines of a node one by one, and they must still share a host.
            first = position - position % self._layout.per_node
            node = slice(first, min(first + self._layout.per_node, self._count))
            for number in dict.fromkeys(self._owners[node]):
                start, size = self._owners.index(number), self._owners.count(number)
                bundles = bundles_with_gpus(replicas.get(number, ()))
                if len(bundles) != size:
                    raise PlacementError(
                        f"slime restarts an engine in replica {number} of {self._name}, which no longer has "
                        f"its {size} GPUs: slime has a fixed number of engines, so keep all of the replicas"
                    )
                self._gpus[start : start + size] = in_gpu_order(bundles)
            self._layout.check(self._gpus[node])
        return self._gpus[position]


def _is_in_place(bundle: BundleLocation) -> bool:
    state, node_ids = ray_state.group_states([bundle.group_id])[bundle.group_id]
    return state == "CREATED" and node_ids[bundle.bundle_index] == bundle.node_id


class _RepairedGroup(GroupView):
    """slime keeps one group for all engines, and starts a dead engine again in the same bundle of it."""

    def __init__(self, engines: _Engines, gpus: Sequence[Gpu]) -> None:
        super().__init__([bundle for bundle, _ in gpus])
        self._engines = engines

    def locate(self, index: int) -> BundleLocation:
        return self._engines.current(index)[0]


class _RepairedIds(list[int | str]):
    """slime looks an engine's GPU up each time that it starts the engine, and gets today's."""

    def __init__(self, engines: _Engines, gpus: Sequence[Gpu]) -> None:
        super().__init__(gpu for _, gpu in gpus)
        self._engines = engines

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        if isinstance(index, slice):
            return [self[at] for at in range(len(self))[index]]
        return self._engines.current(range(len(self))[index])[1]
