"""The stored plan, with what the controller must remember beside it.

It is the spec of the RLPlan that has the placement's name and is owned by it.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any, Literal, NamedTuple, TypeVar

from rlplacement.api import names
from rlplacement.api.errors import InvalidSpec, UnreadableFormat
from rlplacement.api.packing import pack, unpack
from rlplacement.api.parsing import dump_spec, parse_spec
from rlplacement.api.plan import Plan, PlannedHost
from rlplacement.api.plan_codec import decode_plan, encode_plan
from rlplacement.api.spec import PlacementSpec
from rlplacement.api.status import PlanStatus
from rlplacement.api.summary import summarise

FORMAT = 1

# A Ray label, with its value, that selects one Ray node.
Pin = tuple[str, str]

T = TypeVar("T")


def by_group(plan: Plan, of_each_bundle: Iterable[T]) -> dict[str, list[T]]:
    """Splits a column of the plan's bundles by group key. Making an object of each bundle would be slow."""
    cells = iter(of_each_bundle)
    return {key: list(islice(cells, len(bundles))) for key, bundles in plan.groups}


def hosts_by_group(plan: Plan) -> dict[str, list[int]]:
    """By group key, the position of each bundle's host."""
    return by_group(plan, plan.bundles.column("host").numbers)


def groups_on(plan: Plan, hosts: set[int] | frozenset[int]) -> set[str]:
    """The keys of the groups that have a bundle on a host at one of these positions."""
    return {key for key, own in hosts_by_group(plan).items() if not hosts.isdisjoint(own)} if hosts else set()


class Spare(NamedTuple):
    """An empty host. A group of one bundle holds it, which keeps Ray's autoscaler and other jobs away."""

    host: PlannedHost
    pin: Pin
    resources: Mapping[str, float]


@dataclass(frozen=True)
class Reservation:
    """A plan that is tied to Ray nodes."""

    revision: int
    # The spec that the plan was made for. Repairs go on with it while a later edit is refused.
    generation: int
    spec: PlacementSpec
    plan: Plan
    # One for each of the plan's hosts.
    pins: tuple[Pin, ...]
    # By group key, the names of groups that were created when their hosts had other pins.
    inherited_names: Mapping[str, str] = field(default_factory=dict)
    # By node, the labels that last gave the plan's hosts their domains or met its selectors. They stand
    # in for any that vanish.
    node_labels: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    spares: tuple[Spare, ...] = ()

    @cached_property
    def encoded_plan(self) -> str:
        return encode_plan(self.plan)

    @cached_property
    def summary(self) -> PlanStatus:
        return summarise(self.plan, self.generation, self.revision)

    @property
    def slots_by_group(self) -> dict[str, tuple[str, ...]]:
        """By group key, the `slot-id` labels of the steered pods that hold the group's bundles."""
        pins = {key: {self.pins[host] for host in own} for key, own in hosts_by_group(self.plan).items()}
        return {
            key: tuple(sorted(value for label, value in own if label == names.SLOT_ID))
            for key, own in pins.items()
        }


class Move(NamedTuple):
    """The end of a healthy group, of which its drivers get notice. `controller/moves.py` has its life."""

    reason: Literal["Evacuated", "Edited"]
    group: str
    # From this time on, in seconds since the epoch, the group's actors are no longer waited for.
    deadline: float
    phase: Literal["Announced", "Due", "Ready"] = "Due"
    # The `slot-id` labels of the pods that are replaced, if no running host has room for the group.
    slots: tuple[str, ...] = ()
    # The generation of the edit that ends the group.
    generation: int = 0


@dataclass(frozen=True)
class Record:
    # The RayCluster that the rest is about.
    cluster_uid: str = ""
    reservation: Reservation | None = None
    # The highest revision so far, and the sequence number of the last job. Neither ever falls.
    revision: int = 0
    sequence: int = 0
    # Identifies the value that was last published in Ray. It is empty while a Ray job's result is unknown.
    announced: str = ""
    # When each broken group was first seen broken, in seconds since the epoch.
    broken_since: Mapping[str, float] = field(default_factory=dict)
    moves: tuple[Move, ...] = ()


def encode_record(record: Record) -> dict[str, Any]:
    held = record.reservation
    data = {
        "clusterUid": record.cluster_uid,
        "sequence": record.sequence,
        "announced": record.announced,
        "brokenSince": dict(record.broken_since),
        "moves": record.moves,
        "reservation": held
        and {
            "revision": held.revision,
            "generation": held.generation,
            "spec": dump_spec(held.spec),
            "plan": held.encoded_plan,
            "pins": held.pins,
            "inheritedNames": dict(held.inherited_names),
            "nodeLabels": dict(held.node_labels),
            "spares": held.spares,
        },
    }
    return {"format": FORMAT, "revision": record.revision, "data": pack(data)}


def decode_record(spec: Mapping[str, Any]) -> Record:
    """Reads the `spec` of an RLPlan."""
    if spec.get("format") != FORMAT:
        raise UnreadableFormat(f"the plan is stored in format {spec.get('format')}; upgrade rlplacement")
    try:
        data = unpack(spec["data"])
        held = data["reservation"]
        record = Record(
            cluster_uid=data["clusterUid"],
            revision=spec["revision"],
            sequence=data["sequence"],
            announced=data["announced"],
            broken_since=data["brokenSince"],
            moves=tuple(Move(*row)._replace(slots=tuple(row[4])) for row in data.get("moves", ())),
            reservation=held
            and Reservation(
                revision=held["revision"],
                generation=held["generation"],
                spec=parse_spec(held["spec"]),
                plan=decode_plan(held["plan"]),
                pins=tuple((label, value) for label, value in held["pins"]),
                inherited_names=held["inheritedNames"],
                # A stored record may lack these two.
                node_labels=held.get("nodeLabels", {}),
                spares=tuple(
                    Spare(PlannedHost(name, node, tuple(domains)), (label, value), resources)
                    for (name, node, domains), (label, value), resources in held.get("spares", ())
                ),
            ),
        )
        return _with_due_groups(record, data["due"]) if data.get("due") else record
    except (LookupError, TypeError, InvalidSpec) as error:
        raise UnreadableFormat(f"the stored plan is damaged: {error}") from None


def _with_due_groups(record: Record, due: Mapping[str, tuple[float, bool]]) -> Record:
    """A stored record may have its moves under `due`: each deadline, and whether pods are replaced."""
    slots = record.reservation.slots_by_group if record.reservation else {}
    moves = (
        Move("Evacuated", key, deadline, slots=slots.get(key, ()) if replaces_pods else ())
        for key, (deadline, replaces_pods) in due.items()
    )
    return replace(record, moves=tuple(moves))
