"""What a framework's settings need of a placement: its components, and the segments of each.

`rlplacement import` writes these as a spec, and an adapter can compare them with a running placement.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from rlplacement.api.errors import InvalidSpec
from rlplacement.api.fields import MAX_WORKERS
from rlplacement.api.spec import Role
from rlplacement.importer.setting import Converted, Setting


@dataclass(frozen=True)
class Size:
    """A number of consecutive ranks, with the settings that it came from."""

    count: int
    origin: str
    # A reason to doubt that the framework will start with this size.
    warning: str | None = None

    @classmethod
    def read(cls, setting: Setting, default: int | None = None) -> "Size":
        count = setting.count(default)
        if count == 0:
            raise setting.mistake("expected a whole number from 1 up, not 0")
        return cls(count, f"{setting.path} ({count}{'' if setting.given else ' by default'})")

    def __mul__(self, other: "Size") -> "Size":
        return other if self.count == 1 < other.count else self if other.count == 1 else self.times(other)

    def times(self, other: "Size") -> "Size":
        """Unlike `*`, this also names a factor of 1."""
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
    warnings: tuple[str, ...] = ()

    @property
    def gpus(self) -> int:
        return self.replicas * self.workers


@dataclass(frozen=True)
class Needs:
    components: tuple[ComponentNeed, ...]
    # What is not carried over, or could not be known.
    notes: tuple[str, ...] = ()
    # Set if the framework takes each run of so many GPUs of `rollout`, across replicas, to be on one host.
    rollout_per_host: Size | None = None
    # The settings with which a fork or a recipe asks for further GPUs, which no component holds.
    unplaced: tuple[str, ...] = ()

    @property
    def strategy(self) -> str:
        return "Colocate" if any(each.colocated for each in self.components) else "Disaggregate"


def worker_group(
    name: str,
    role: Role,
    nodes: Size,
    per_node: Size,
    groups: Sequence[Size],
    rack: Size | None = None,
    host: Size | None = None,
) -> ComponentNeed:
    """One replica, such as the trainers. Each run of `rack` ranks needs one rack, and of `host` one host."""
    total = _within_limit(nodes.times(per_node))
    segments = _nested(total, (host or per_node).called("a node"), groups, rack)
    warnings = tuple(dict.fromkeys(group.warning for group in groups if group.warning))
    return ComponentNeed(name, role, 1, total.count, total.origin, segments, warnings=warnings)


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


def sglang_per_host(rollout: ComponentNeed, per_node: Size) -> Size | None:
    """slime and NeMo-RL give all SGLang engines of a node one address, so those must share a host."""
    if rollout.replicas == 1 or rollout.workers >= per_node.count or per_node.count % rollout.workers:
        return None
    return Size(min(per_node.count, rollout.gpus), per_node.origin)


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
    levels: dict[int, tuple[str, bool]] = {}
    origins: dict[int, list[str]] = {}
    size = 1
    for level, required, bound in (("host", True, host), ("rack", True, rack), ("rack", False, None)):
        if required and bound is None:
            continue
        inside = [group for group in left if bound is None or bound.count % group.count == 0]
        left = [group for group in left if group not in inside]
        for group in [*inside, *([bound] if bound else [])]:
            size = math.lcm(size, group.count)
            levels.setdefault(size, (level, required))
            widened = "" if size == group.count else f", widened to {size} so that it nests"
            origins.setdefault(size, []).append(group.origin + widened)
    return tuple(SegmentNeed(size, *levels[size], _joined(origins[size])) for size in levels if size > 1)


def _joined(origins: Iterable[str]) -> str:
    """Groups that come from the same settings are named together, as in `a tensor group, an engine: ...`."""
    names: dict[str, list[str]] = {}
    for origin in dict.fromkeys(origins):
        name, _, settings = origin.partition(": ")
        names.setdefault(settings, []).append(name)
    return "; ".join(f"{', '.join(each)}: {settings}" for settings, each in names.items())


def as_spec(needs: Needs, *, require_rack: bool = False) -> Converted:
    comments: dict[tuple[str | int, ...], str] = {}
    components = []
    for index, need in enumerate(needs.components):
        component: dict[str, Any] = {"name": need.name}
        # By its name alone, `reward` would be a trainer, which Colocate lays on the same GPUs as `train`.
        component |= {"role": need.role} if need.role == "Other" else {}
        component |= {"replicas": need.replicas} if need.role == "Rollout" else {}
        component |= {"workers": need.workers, "resources": {"gpu": 1, "cpu": 1}}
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
    spec: dict[str, Any] = {"strategy": needs.strategy, "components": components}
    if needs.rollout_per_host:
        pool = "main" if needs.strategy == "Colocate" else "rollout"
        spec["pools"] = [{"name": pool, "gpusPerHost": needs.rollout_per_host.count}]
        comments["pools", 0] = f"the engines of a node share a host: {needs.rollout_per_host.origin}"
    notes = [*needs.notes, *(warning for each in needs.components for warning in each.warnings)]
    notes += [f"{each} is not carried over: add a component for the GPUs it takes" for each in needs.unplaced]
    notes += [] if require_rack else _note_on_racks(needs.components)
    return Converted(spec, tuple(notes), comments, needs.unplaced)


def _note_on_racks(components: Sequence[ComponentNeed]) -> list[str]:
    sizes = [segment.size for each in components for segment in each.segments if not segment.required]
    if not sizes:
        return []
    return [
        f"the size of a rack is not known, so groups of up to {max(sizes)} GPUs only prefer one; "
        "--require-rack makes them require it"
    ]
