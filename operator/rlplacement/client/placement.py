"""A placement as its driver sees it, and what a repair or an edit did to it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from rlplacement.api.parsing import parse_spec
from rlplacement.api.plan import Plan
from rlplacement.api.published import Published
from rlplacement.api.spec import PlacementSpec, Role
from rlplacement.api.summary import summarise
from rlplacement.client import probes, ray_state, waiting
from rlplacement.client.component import Component
from rlplacement.client.nodes import Node
from rlplacement.client.ray_state import Actor
from rlplacement.client.risks import Move, Risk
from rlplacement.client.snapshot import Snapshot, owned_by_operator
from rlplacement.client.worker import (
    Worker,
    assign_by_host,
    bundles_with_gpus,
    current_node_ids,
    displaced,
    scheduling_target,
)


class Occupants(NamedTuple):
    """What Ray reports on one host."""

    # The workers whose bundle is on this host.
    workers: tuple[Worker, ...]
    actors: tuple[Actor, ...]


@dataclass(frozen=True)
class Change:
    """The difference between two views of a placement. Workers that are not listed are untouched."""

    # The newer placement. The workers below belong to it, except those in `removed`.
    placement: "Placement"
    added: tuple[Worker, ...]
    removed: tuple[Worker, ...]
    # These are in a new group. Ray does not restart their actors: kill those and start new ones.
    rebuilt: tuple[Worker, ...]
    # These are in the same group on a new Ray node, where Ray restarts actors that have `max_restarts`.
    healed: tuple[Worker, ...]
    # These two are all that held when the newer placement was read, and not only what is new.
    at_risk: tuple[Risk, ...] = ()
    moves: tuple[Move, ...] = ()


class Placement(Mapping[str, Component]):
    """The components by name, as they were when connected. It can be pickled and sent to actors."""

    def __init__(self, snapshot: Snapshot, *, release_on_exit: bool = False) -> None:
        self._snapshot = snapshot
        self._release_on_exit = release_on_exit

    def __reduce__(self) -> tuple[type, tuple[Snapshot]]:
        return Placement, (self._snapshot,)

    def __getitem__(self, name: str) -> Component:
        if name not in self._snapshot.planned:
            raise KeyError(f"placement {self.name!r} has no component {name!r}; it has {', '.join(self)}")
        return self._snapshot.component(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._snapshot.planned)

    def __len__(self) -> int:
        return len(self._snapshot.planned)

    def __repr__(self) -> str:
        return f"<Placement {self.name}, generation {self.generation}: {', '.join(self)}>"

    @property
    def name(self) -> str:
        return self._snapshot.published.name

    @property
    def generation(self) -> int:
        """The generation of the spec that is in force."""
        return waiting.generation_in_force(self._snapshot.published)

    @property
    def revision(self) -> int:
        """Rises with each new plan, repairs included."""
        return self._snapshot.published.revision

    @property
    def plan(self) -> Plan:
        return self._snapshot.plan

    @property
    def spec(self) -> PlacementSpec:
        """The spec that the plan was made for."""
        return parse_spec(self._snapshot.published.spec)

    @property
    def workers(self) -> tuple[Worker, ...]:
        return self._snapshot.workers

    @property
    def nodes(self) -> tuple[Node, ...]:
        """Every Ray node in rank order, the head first, whether or not the job uses it."""
        return self._snapshot.nodes

    @property
    def pools(self) -> dict[str, tuple[Node, ...]]:
        """The nodes of each pool, in rank order."""
        pools: dict[str, set[Node]] = defaultdict(set)
        for component in self.values():
            if component.pool:
                pools[component.pool].update(component.nodes)
        return {name: tuple(sorted(nodes, key=lambda node: node.rank)) for name, nodes in pools.items()}

    def by_role(self, role: Role) -> tuple[Component, ...]:
        return tuple(self[name] for name, each in self._snapshot.planned.items() if each.role == role)

    def gpu_ids(self) -> dict[str, tuple[str, ...]]:
        """The physical GPUs that the placement holds on each host. The nodes are asked once."""
        bundles = bundles_with_gpus(self.workers)
        on_node: dict[str, list[str]] = defaultdict(list)
        for bundle, devices in zip(bundles, probes.devices(bundles), strict=True):
            on_node[bundle.node_id] += devices.ids
        return {node.host: tuple(on_node[node.node_id]) for node in self.nodes if node.node_id in on_node}

    def trainers_by_buffer(
        self, buffer: str = "buffer", train: str = "train"
    ) -> dict[Worker, tuple[Worker, ...]]:
        """Assigns each train worker to a buffer worker on its host, or round-robin if its host has none."""
        return assign_by_host(self[train], self[buffer])

    def planned(self) -> dict[str, tuple[Worker, ...]]:
        """The workers that the plan puts on each host."""
        on_host = defaultdict(list)
        for worker in self.workers:
            on_host[worker.host].append(worker)
        return {node.host: tuple(on_host[node.host]) for node in self.nodes if node.host in on_host}

    def actual(self) -> dict[str, Occupants]:
        """What is on each host now. A node that joined since `connect` goes by its Ray node id."""
        workers = defaultdict(list)
        for worker, node_id in current_node_ids(self.workers).items():
            workers[node_id].append(worker)
        actors = defaultdict(list)
        for actor in ray_state.live_actors():
            actors[actor.node_id].append(actor)
        hosts = {node.node_id: node.host for node in self.nodes}
        hosts |= {node_id: node_id for node_id in (*workers, *actors) if node_id and node_id not in hosts}
        return {
            host: Occupants(tuple(workers[node_id]), tuple(actors[node_id]))
            for node_id, host in hosts.items()
            if node_id in workers or node_id in actors
        }

    def lost(self) -> tuple[Worker, ...]:
        """The workers whose bundle is on no node now, or on a new one that is not yet published as Ready."""
        moved = displaced(self.workers)
        # Ray heals a group some seconds before the operator has checked it. In between, a driver would
        # find nothing lost and no change, and would start its actors with the dead node's address.
        if any(moved.values()):
            found = waiting.check(self.name, ray_state.published(self.name))
            if isinstance(found, Snapshot):
                return tuple(worker for worker, node_id in moved.items() if node_id is None)
        return tuple(moved)

    def at_risk(self) -> tuple[Risk, ...]:
        """The hosts whose nodes may go soon, as published now, with the workers of the latest plan."""
        return latest.at_risk if (latest := self._latest()) else ()

    def moves(self) -> tuple[Move, ...]:
        """The notices of an evacuation, as published now, with the workers of the latest plan."""
        return latest.moves if (latest := self._latest()) else ()

    def changes_since(self, earlier: "Placement") -> Change:
        old = _by_rank(earlier.workers)
        new = _by_rank(self.workers)
        kept = [(old[key], worker) for key, worker in new.items() if key in old]
        same_target = [(was, now) for was, now in kept if scheduling_target(was) == scheduling_target(now)]
        return Change(
            placement=self,
            added=tuple(worker for key, worker in new.items() if key not in old),
            removed=tuple(worker for key, worker in old.items() if key not in new),
            rebuilt=tuple(now for was, now in kept if scheduling_target(was) != scheduling_target(now)),
            healed=tuple(now for was, now in same_target if was.node_id != now.node_id),
            at_risk=self._snapshot.at_risk,
            moves=self._snapshot.moves,
        )

    def wait_for_change(self, timeout: float | None = None, *, risks: bool = False) -> Change | None:
        """Waits until the placement is Ready again after a repair or an edit. None if time runs out.

        With `risks`, a difference in the hosts at risk or in the notices of an evacuation counts too.
        """
        ray_state.require_ray()
        settled = self._snapshot.published
        for _ in waiting.attempts(timeout):
            published = ray_state.published(self.name)
            found = None if published == settled else waiting.check(self.name, published)
            if isinstance(found, Snapshot):
                change = Placement(found).changes_since(self)
                edited = change.placement.generation != self.generation
                if edited or change.added or change.removed or change.rebuilt or change.healed:
                    return change
                if risks and _warnings(found.published) != _warnings(self._snapshot.published):
                    return change
                settled = found.published
        return None

    def summary(self) -> str:
        """A few lines for a log: the workers of each component, and the domains that they span."""
        status = summarise(self.plan, self.generation, self.revision)
        rows = [("component", "workers", *(f"{level}s" for level in status.domains))]
        rows += [
            (each.name, str(each.workers), *map(str, each.domains.values())) for each in status.components
        ]
        rows += [("total", str(status.workers), *map(str, status.domains.values()))]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        title = f"{self.name}: generation {self.generation}, {status.gpus} GPUs in {status.groups} groups"
        return "\n".join([title, *table, *self.plan.broken_preferences])

    def release(self) -> None:
        """Frees what a driver reserved, and so kills its actors. The operator's groups are left alone."""
        if not owned_by_operator(self._snapshot.published):
            from rlplacement.client import plain_ray

            ray_state.require_ray()
            plain_ray.release(self._snapshot.published.uid)

    def __enter__(self) -> "Placement":
        return self

    def __exit__(self, *_: object) -> None:
        """Releases only in the driver that reserved, and not in an actor that connects or gets a copy."""
        if self._release_on_exit:
            self.release()

    def _latest(self) -> Snapshot | None:
        ray_state.require_ray()
        published = ray_state.published(self.name)
        # A driver may ask at every step, so the plan is decoded only if there is something to report.
        return Snapshot(published) if published and published.plan and any(_warnings(published)) else None


def _by_rank(workers: Iterable[Worker]) -> dict[tuple[str, int, int], Worker]:
    return {(worker.component, worker.replica, worker.rank): worker for worker in workers}


def _warnings(published: Published) -> tuple[object, ...]:
    return frozenset(published.at_risk), published.moves
