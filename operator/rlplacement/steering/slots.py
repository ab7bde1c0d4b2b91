"""A cluster's slots and assignments, and the form in which they are stored."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from rlplacement.api.errors import UnreadableFormat
from rlplacement.api.packing import pack, unpack
from rlplacement.topology.levels import label_value

FORMAT = 1


class Slot(NamedTuple):
    """A steered pod's identity, which its replacement inherits. The order of the fields is stored."""

    group: str
    replica: int
    host: int
    # The node rank is 0, which is the head's, until the slot is first given a node.
    rank: int = 0
    # The node to which its pod was sent, or to which the next one should go.
    node: str = ""
    # The UID of its latest pod, if it has had one, and when the node was chosen, in seconds since the epoch.
    pod: str = ""
    since: float = 0
    # Whether that pod is to be evicted. Only `pod_moves.start_move` sets this.
    leaving: bool = False

    @property
    def id(self) -> str:
        return f"{self.group}-{self.replica}-{self.host}"

    @property
    def replica_id(self) -> str:
        return f"{self.group}-{self.replica}"


def slot_named(slot_id: str) -> Slot | None:
    group, *numbers = slot_id.rsplit("-", 2)
    replica, host = (whole_number(each) for each in [*numbers, "", ""][:2])
    return None if replica is None or host is None else Slot(group, replica, host)


def whole_number(text: str | None) -> int | None:
    return int(text) if text and text.isascii() and text.isdigit() and len(text) < 10 else None


def placement_retry_key(placement: str) -> str:
    """A key of `SlotTable.retries`. Its other keys are replica ids, which never have a slash."""
    return f"placement/{placement}"


class Assignment(NamedTuple):
    """Where a placement's next plan goes. It is stored before its new pods exist, until it is reserved."""

    # See `demand.version_of`.
    made_for: str
    # The ids of the slots that it uses, and the names of such pods as have none. Each slot has its node.
    hosts: tuple[str, ...]
    # Whether it has all of the surplus replicas and spares that the spec wants.
    is_complete: bool
    # From `encode_plan`, with the hosts named as above. It is empty if the ranks must be planned later.
    plan: str = ""


class NodeRequest(NamedTuple):
    """What a cluster asks of a node autoscaler. The order of the fields is stored."""

    # The state of the cluster's placements for which it was made, and when it was last opened or given up.
    cause: str
    since: float
    # The UIDs of the pods that ask for nodes.
    pods: tuple[str, ...] = ()
    # By sized worker group, how many pods it is to have for that purpose.
    sized: Mapping[str, int] = {}
    # How often it has been opened for this cause.
    rounds: int = 0
    # How many of the pods have nodes, and since when.
    came: int = 0
    came_at: float = 0
    given_up_because: str = ""
    # The nodes at risk that the pods took in place of new ones. It asks again once these have gone.
    nodes_at_risk: tuple[str, ...] = ()

    @property
    def is_open(self) -> bool:
        return bool(self.pods or self.sized)


@dataclass(frozen=True)
class SlotTable:
    # The key is the slot's id.
    slots: Mapping[str, Slot] = field(default_factory=dict)
    # How often pods were deleted to be sent elsewhere, by replica id or `placement_retry_key`.
    retries: Mapping[str, int] = field(default_factory=dict)
    # For each node on which the scheduler refused a pod, the time until which it is left out.
    avoided_nodes: Mapping[str, float] = field(default_factory=dict)
    # By placement name.
    assignments: Mapping[str, Assignment] = field(default_factory=dict)
    node_request: NodeRequest | None = None

    @cached_property
    def assigned(self) -> set[str]:
        return {host for each in self.assignments.values() for host in each.hosts}

    @cached_property
    def by_pod(self) -> dict[str, Slot]:
        return {slot.pod: slot for slot in self.slots.values()}

    @cached_property
    def by_label(self) -> dict[str, Slot]:
        """By the value of the `slot-id` label that the slot's Ray node has."""
        return {label_value(key): slot for key, slot in self.slots.items()}

    @cached_property
    def replicas(self) -> dict[str, list[Slot]]:
        found: dict[str, list[Slot]] = {}
        for slot in sorted(self.slots.values()):
            found.setdefault(slot.replica_id, []).append(slot)
        return found

    def with_slots(self, slots: Iterable[Slot]) -> "SlotTable":
        changed = {slot.id: slot for slot in slots}
        return replace(self, slots={**self.slots, **changed}) if changed else self

    def without_assignment(self, placement: str) -> "SlotTable":
        """The slots that were made for it go too, unless they have had a pod."""
        if (gone := self.assignments.get(placement)) is None:
            return self
        unused = {host for host in gone.hosts if host in self.slots and not self.slots[host].pod}
        return replace(
            self,
            slots={key: slot for key, slot in self.slots.items() if key not in unused},
            assignments={name: each for name, each in self.assignments.items() if name != placement},
        )

    def nodes_chosen_since(self, old: "SlotTable") -> set[str]:
        return {slot.node for key, slot in self.slots.items() if slot != old.slots.get(key)}

    def with_chosen_at(self, old: float, new: float) -> "SlotTable":
        """Dates the slots whose nodes were chosen at the `old` time to the `new` one."""
        return self.with_slots(slot._replace(since=new) for slot in self.slots.values() if slot.since == old)

    def with_retry(self, keys: Iterable[str]) -> "SlotTable":
        raised = {key: self.retries.get(key, 0) + 1 for key in keys}
        return replace(self, retries={**self.retries, **raised})


def encode_table(table: SlotTable) -> dict[str, Any]:
    """The `spec` of an RLPlan."""
    data = {
        "slots": sorted(table.slots.values()),
        "retries": dict(table.retries),
        "shunned": dict(table.avoided_nodes),
    }
    optional = {"assignments": dict(table.assignments), "nodeRequest": table.node_request}
    return {"format": FORMAT, "data": pack(data | {key: value for key, value in optional.items() if value})}


def decode_table(spec: Mapping[str, Any]) -> SlotTable:
    if spec.get("format") != FORMAT:
        raise UnreadableFormat(f"the slots are stored in format {spec.get('format')}; upgrade rlplacement")
    try:
        data = unpack(spec["data"])
        table = SlotTable(retries=dict(data["retries"]), avoided_nodes=dict(data["shunned"]))
        assignments = {
            name: Assignment(*row)._replace(hosts=tuple(row[1]))
            for name, row in dict(data.get("assignments", {})).items()
        }
        if row := data.get("nodeRequest"):
            request = NodeRequest(*row)
            request = request._replace(pods=tuple(request.pods), nodes_at_risk=tuple(request.nodes_at_risk))
            table = replace(table, node_request=request)
        return replace(table, assignments=assignments).with_slots(Slot(*row) for row in data["slots"])
    except (LookupError, TypeError, ValueError) as error:
        raise UnreadableFormat(f"the stored slots are damaged: {error}") from None
