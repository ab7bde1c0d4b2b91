"""What a framework's settings need of a placement: its components, and the segments of each.

`rlplacement import` writes these as a spec, and an adapter can compare them with a running placement.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rlplacement.api.errors import InvalidSpec
from rlplacement.api.fields import MAX_WORKERS
from rlplacement.api.spec import Role
from rlplacement.frameworks.configs.setting import Converted, Setting


@dataclass(frozen=True)
class Size:
    """A number of consecutive ranks, with the settings that it came from."""

    count: int
    origin: str

    @classmethod
    def read(cls, setting: Setting, default: int | None = None) -> "Size":
        count = setting.count(default)
        if count == 0:
            raise setting.mistake("expected a whole number from 1 up, not 0")
        return cls(count, f"{setting.path} ({count}{'' if setting.given else ' by default'})")

    def __mul__(self, other: "Size") -> "Size":
        if 1 in (self.count, other.count):
            return other if other.count > 1 else self
        # Settings of one section are named with the section only once.
        section = self.origin.split(" ")[0].rpartition(".")[0] + "."
        return Size(self.count * other.count, f"{self.origin} x {other.origin.removeprefix(section)}")

    def __floordiv__(self, other: "Size") -> "Size":
        if self.count % other.count:
            raise InvalidSpec(other.origin, f"does not divide {self.count}, which is {self.origin}")
        if other.count == 1:
            return self
        return Size(self.count // other.count, f"{self.count} / {other.origin}")

    def called(self, what: str) -> "Size":
        return Size(self.count, f"{what}: {self.origin}")


@dataclass(frozen=True)
class SegmentNeed:
    size: int
    # Either `host` or `rack`.
    level: str
    # A rack is only preferred, unless the settings say that the ranks need one NVLink domain.
    required: bool
    origin: str


@dataclass(frozen=True)
class ComponentNeed:
    """Each worker takes one GPU."""

    name: str
    role: Role
    replicas: int
    workers: int
    # The settings that give the number of GPUs.
    origin: str
    # Narrowest first. Each size divides the next, and `workers`.
    segments: tuple[SegmentNeed, ...]
    # Whether it runs on the GPUs of the first component, rank for rank.
    colocated: bool = False

    @property
    def gpus(self) -> int:
        return self.replicas * self.workers


@dataclass(frozen=True)
class Needs:
    components: tuple[ComponentNeed, ...]
    # What is not carried over, or could not be known.
    notes: tuple[str, ...] = ()
    layout: str | None = None

    @property
    def strategy(self) -> str:
        return "Colocate" if any(each.colocated for each in self.components) else "Disaggregate"


def worker_group(
    name: str, role: Role, nodes: Size, per_node: Size, groups: Iterable[Size], rack: Size | None = None
) -> ComponentNeed:
    """One replica that fills whole nodes, such as the trainers. Each run of `rack` ranks needs one rack."""
    total = _within_limit(Size(nodes.count * per_node.count, f"{nodes.origin} x {per_node.origin}"))
    segments = _nested(total, per_node.called("a node"), groups, rack)
    return ComponentNeed(name, role, 1, total.count, total.origin, segments)


def engines(
    gpus: Size,
    engine: Size,
    per_node: Size,
    groups: Iterable[Size] = (),
    *,
    colocated: bool = False,
    require_rack: bool = False,
) -> ComponentNeed:
    """The component `rollout`, with a replica for each inference engine that fits on the GPUs."""
    replicas = _within_limit(gpus).count // engine.count
    if not replicas:
        raise InvalidSpec(engine.origin, f"an engine is larger than all {gpus.count} GPUs of {gpus.origin}")
    whole = engine.called("an engine")
    if engine.count <= per_node.count:
        segments = _nested(engine, whole, groups, None)
    else:
        node = Size(math.gcd(engine.count, per_node.count), f"a node: {per_node.origin}")
        segments = _nested(engine, node, [*groups, whole], whole if require_rack else None)
    return ComponentNeed("rollout", "Rollout", replicas, engine.count, gpus.origin, segments, colocated)


def idle_gpus(gpus: Size, rollout: ComponentNeed) -> list[str]:
    idle = gpus.count - rollout.gpus
    return [f"{gpus.origin}: engines of {rollout.workers} GPUs leave {idle} unused"] if idle else []


def _within_limit(gpus: Size) -> Size:
    if gpus.count > MAX_WORKERS:
        raise InvalidSpec(gpus.origin, f"makes {gpus.count:,} GPUs; the limit is {MAX_WORKERS:,}")
    return gpus


def _nested(total: Size, host: Size, groups: Iterable[Size], rack: Size | None) -> tuple[SegmentNeed, ...]:
    """Segments must nest. A group that does not is widened to the shortest run that holds whole groups."""
    left = sorted((group for group in groups if group.count > 1), key=lambda group: group.count)
    for group in [*left, *([rack] if rack else [])]:
        if total.count % group.count:
            raise InvalidSpec(group.origin, f"does not divide the {total.count} GPUs of {total.origin}")
    by_size: dict[int, SegmentNeed] = {}
    size = 1
    for level, required, bound in (("host", True, host), ("rack", True, rack), ("rack", False, None)):
        if required and bound is None:
            continue
        inside = [group for group in left if bound is None or bound.count % group.count == 0]
        left = [group for group in left if group not in inside]
        for group in [*inside, *([bound] if bound else [])]:
            size = math.lcm(size, group.count)
            origin = group.origin + ("" if size == group.count else f", widened to {size} so that it nests")
            if size not in by_size:
                by_size[size] = SegmentNeed(size, level, required, origin)
            elif origin.partition(": ")[2] not in by_size[size].origin:
                by_size[size] = replace(by_size[size], origin=f"{by_size[size].origin}; {origin}")
    return tuple(segment for segment in by_size.values() if segment.size > 1)


def as_spec(needs: Needs, *, require_rack: bool = False) -> Converted:
    comments: dict[tuple[str | int, ...], str] = {}
    components = []
    for index, need in enumerate(needs.components):
        component: dict[str, Any] = {"name": need.name, "workers": need.workers}
        component["resources"] = {"gpu": 1, "cpu": 1}
        # By its name alone, `reward` would be a trainer, which Colocate lays on the same GPUs as `train`.
        component |= {"role": need.role} if need.role == "Other" else {}
        component |= {"replicas": need.replicas} if need.replicas > 1 else {}
        comments["components", index, "name"] = f"{need.gpus} GPU{'s' * (need.gpus > 1)}: {need.origin}"
        for position, segment in enumerate(need.segments):
            constraint = {"required" if segment.required or require_rack else "preferred": segment.level}
            if need.role == "Rollout" and segment.size == need.workers:
                component["topology"] = constraint
                comments["components", index, "topology"] = segment.origin
            else:
                component.setdefault("segments", []).append({"size": segment.size, **constraint})
                comments["components", index, "segments", position] = segment.origin
        components.append(component)
    layout = {"layout": needs.layout} if needs.layout else {}
    notes = [*needs.notes, *([] if require_rack else _note_on_racks(needs.components))]
    return Converted({"strategy": needs.strategy, **layout, "components": components}, tuple(notes), comments)


def _note_on_racks(components: Sequence[ComponentNeed]) -> list[str]:
    sizes = [segment.size for each in components for segment in each.segments if not segment.required]
    if not sizes:
        return []
    return [
        f"the size of a rack is not known, so groups of up to {max(sizes)} GPUs only prefer one; "
        "--require-rack makes them require it"
    ]
