"""Works out what a drawing of a plan shows. The terminal and the SVG both draw from this."""

import re
import string
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from rlplacement.api.names import HOST_LEVEL
from rlplacement.api.plan import Plan, PlannedComponent
from rlplacement.api.ranges import format_ranges
from rlplacement.api.record import Spare
from rlplacement.api.replicas import replicas_of
from rlplacement.api.spelling import counted, extent, natural_order
from rlplacement.api.summary import closest_domain, domains_spanned
from rlplacement.cli.messages import printable
from rlplacement.topology.inventory import Host, Inventory

if TYPE_CHECKING:
    # Loading the planner would take a third of the time of `status` and `history`.
    from rlplacement.planner.replicas.spares import SpareHost

# Okabe and Ito's colours, which stay apart under colour blindness, and then some more.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#8E6BBF", "#999933")
# If the plan leaves more domains than this unused, they are counted and not drawn.
_MAX_UNUSED_ROWS = 8
_UNLABELLED = "(no label)"


class Gpu(NamedTuple):
    # Positions in the plan's components; none if the GPU is free, several if they time-share it.
    components: tuple[int, ...] = ()
    # The replica of the first of those components.
    replica: int = 0
    broken: bool = False
    spare: bool = False


@dataclass(slots=True)
class Box:
    """One host in the drawing."""

    name: str
    gpus: list[Gpu]
    # By component, the (replica, rank) of its workers here.
    workers: dict[int, list[tuple[int, int]]] = field(default_factory=dict)
    broken: bool = False
    spare: bool = False

    @property
    def is_taken(self) -> bool:
        return self.spare or bool(self.workers)


class Row(NamedTuple):
    """A domain of the narrowest level."""

    # The wider domains, such as "zone a, block 3".
    heading: str
    label: str
    boxes: list[Box]


@dataclass(frozen=True)
class Picture:
    title: str
    components: tuple[PlannedComponent, ...]
    # For each component, and each set of them that shares a GPU, one character.
    symbols: dict[tuple[int, ...], str]
    # What a row is, such as "rack".
    row_level: str
    rows: list[Row]
    # The rows that are left out, in words.
    unused: str
    # The first line is the header, then one for each component, then those of the job.
    table: list[list[str]]
    remarks: list[str]

    @property
    def boxes(self) -> list[Box]:
        return [box for row in self.rows for box in row.boxes]

    def contents(self, box: Box) -> str:
        if box.spare:
            return "spare"
        return ", ".join(
            f"{self.components[index].name} {ranks_in_words(workers, self.components[index])}"
            for index, workers in box.workers.items()
        )

    def without_gpus(self, row: Row) -> str:
        """Describes the row's workers that use no GPU, since no cell shows them."""
        counts: Counter[int] = Counter()
        for box in row.boxes:
            for index, workers in box.workers.items():
                if not self.components[index].resources.gpu:
                    counts[index] += len(workers)
        return ", ".join(f"{count} {self.components[index].name}" for index, count in sorted(counts.items()))


def colour_of(component: int) -> str:
    return COLOURS[component % len(COLOURS)]


def picture_of(
    name: str,
    plan: Plan,
    inventory: Inventory | None = None,
    broken: Collection[str] = (),
    spares: "Sequence[Spare | SpareHost]" = (),
) -> Picture:
    """Without an inventory, only the plan's own hosts and GPUs are shown, and its spares."""
    all_hosts = inventory.hosts if inventory else ()
    places = {host.name: host.domains for host in all_hosts}
    places |= {host.name: host.domains for host in plan.hosts}
    boxes = _boxes(plan, all_hosts, broken)
    for each in spares:
        places[each.host.name] = each.host.domains
        box = boxes.setdefault(each.host.name, Box(printable(each.host.name), []))
        box.spare, box.gpus = True, [Gpu(spare=True)] * (int(each.resources.get("GPU", 0)) or len(box.gpus))
    known = [depth for depth in range(len(plan.levels)) if any(each[depth] for each in places.values())]
    row_level = plan.levels[known[-1]] if known else ""

    members: dict[tuple[str | None, ...], list[Box]] = defaultdict(list)
    for host in sorted(boxes, key=natural_order):
        members[places[host]].append(boxes[host])
    order = sorted(members, key=lambda domains: [(not each, natural_order(each)) for each in domains])
    rows = [_row(plan.levels, known, domains, members[domains]) for domains in order]
    idle = [row for row in rows if not any(box.is_taken for box in row.boxes)]
    unused = ""
    if len(idle) > _MAX_UNUSED_ROWS:
        rows = [row for row in rows if any(box.is_taken for box in row.boxes)]
        hosts = [box for row in idle for box in row.boxes]
        gpus = counted(sum(len(box.gpus) for box in hosts), "GPU")
        unused = f"{counted(len(idle), f'unused {row_level}')}: {counted(len(hosts), 'host')}, {gpus}"

    shared = sorted({gpu.components for box in boxes.values() for gpu in box.gpus if len(gpu.components) > 1})
    levels = [*(plan.levels[depth] for depth in known), HOST_LEVEL]
    return Picture(
        title=_title(name, plan, levels),
        components=plan.components,
        symbols=_symbols(plan.components, shared),
        row_level=row_level,
        rows=rows,
        unused=unused,
        table=_table(plan, levels),
        remarks=_remarks(plan, levels, inventory),
    )


def ranks_in_words(workers: Sequence[tuple[int, int]], component: PlannedComponent) -> str:
    """Such as `0-3` for ranks of the only replica, `#2 4-7` for ranks of one, `#0-#3` for whole ones."""
    last = component.workers[-1]
    by_replica: dict[int, list[int]] = defaultdict(list)
    for replica, rank in workers:
        by_replica[replica].append(rank)
    if not last.replica:
        return format_ranges(by_replica[0])
    whole = [replica for replica, ranks in by_replica.items() if len(ranks) == last.rank + 1]
    parts = [
        f"#{replica} {format_ranges(ranks)}"
        for replica, ranks in by_replica.items()
        if len(ranks) <= last.rank
    ]
    numbered = re.sub(r"\d+", r"#\g<0>", format_ranges(whole))
    return " ".join(filter(None, [numbered, *parts]))


def _boxes(plan: Plan, hosts: Sequence[Host], broken: Collection[str]) -> dict[str, Box]:
    boxes = {host.name: Box(printable(host.name), [Gpu()] * host.gpus) for host in hosts}
    for host in hosts:
        # A pod that has its node to itself goes by the node's name.
        if host.name == f"{host.node}/0" and f"{host.node}/1" not in boxes:
            boxes[host.name].name = printable(host.node)
    used = [boxes.setdefault(host.name, Box(printable(host.name), [])) for host in plan.hosts]
    for index, component in enumerate(plan.components):
        for worker in component.workers:
            if worker.host is None:
                continue
            box = used[worker.host]
            box.workers.setdefault(index, []).append((worker.replica, worker.rank))
            lost = worker.group is not None and plan.groups[worker.group].key in broken
            box.broken |= lost
            for number in worker.gpus:
                box.gpus += [Gpu()] * (number + 1 - len(box.gpus))
                before = box.gpus[number]
                if index not in before.components:
                    replica = before.replica if before.components else worker.replica
                    box.gpus[number] = Gpu((*before.components, index), replica, lost)
    return boxes


def _row(levels: Sequence[str], known: Sequence[int], domains: Sequence[str | None], boxes: list[Box]) -> Row:
    parts = []
    parent = ""
    for depth in known:
        domain = domains[depth]
        # An id starts with that of the wider domain, which is shown beside it.
        own = domain.removeprefix(f"{parent}_").lstrip("_") if domain else _UNLABELLED
        parts.append(f"{levels[depth]} {printable(own)}")
        parent = domain or parent
    return Row(", ".join(parts[:-1]), parts[-1] if parts else "", boxes)


def _symbols(
    components: Sequence[PlannedComponent], shared: Sequence[tuple[int, ...]]
) -> dict[tuple[int, ...], str]:
    symbols: dict[tuple[int, ...], str] = {}
    for index, component in enumerate(components):
        if component.resources.gpu:
            # The name's initial, else that of a later word, else any letter.
            initials = "".join(re.findall(r"(?<![A-Za-z])[A-Za-z]", component.name))
            letters = (initials + component.name + string.ascii_letters).upper()
            free = (letter for letter in letters if letter.isalpha() and letter not in symbols.values())
            symbols[(index,)] = next(free, "?")
    marks = "@%&$=123456789"
    return symbols | {each: marks[position : position + 1] or "*" for position, each in enumerate(shared)}


def _gpus_of(components: Iterable[PlannedComponent]) -> int:
    return len({(worker.host, gpu) for each in components for worker in each.workers for gpu in worker.gpus})


def _title(name: str, plan: Plan, levels: Sequence[str]) -> str:
    workers = counted(sum(len(each.workers) for each in plan.components), "worker")
    if not plan.groups:
        return f"{name}: {workers}, scheduled by Ray"
    spanned = domains_spanned(plan)
    where = " in ".join(counted(spanned[level], level) for level in reversed(levels[-2:]))
    return f"{name}: {workers} on {counted(_gpus_of(plan.components), 'GPU')}, {where}"


def _table(plan: Plan, levels: Sequence[str]) -> list[list[str]]:
    def usage(components: Sequence[PlannedComponent], spanned: Mapping[str, int]) -> list[str]:
        counts = [_gpus_of(components), *(spanned[level] for level in levels)]
        return [f"{count:,}" if count else "-" for count in counts]

    # The last column counts each replica's domains at the narrowest level above the host.
    level = levels[-2] if len(levels) > 1 else HOST_LEVEL
    table = [["component", "workers", "GPUs", *(f"{each}s" for each in levels), f"{level}s per replica"]]
    for each in plan.components:
        replicas, ranks = len(replicas_of(each)), each.workers[-1].rank + 1 if each.workers else 0
        size = f"{replicas:,} x {ranks:,}" if replicas > 1 and ranks > 1 else f"{len(each.workers):,}"
        used = usage([each], domains_spanned(plan, each.name))
        table.append([each.name, size, *used, _per_replica(plan, each, level)])
    workers = sum(len(each.workers) for each in plan.components)
    table.append(["whole job", f"{workers:,}", *usage(plan.components, domains_spanned(plan)), ""])
    if plan.groups:
        bounds = [f"{plan.fewest_domains.get(each, 1):,}" for each in levels]
        table.append(["lower bound", "", "", *bounds, ""])
    return table


def _per_replica(plan: Plan, component: PlannedComponent, level: str) -> str:
    depth = (*plan.levels, HOST_LEVEL).index(level)
    hosts = {
        (worker.replica, plan.hosts[worker.host]) for worker in component.workers if worker.host is not None
    }
    pairs = {(replica, closest_domain(host.name, host.domains, depth)) for replica, host in hosts}
    return extent(Counter(replica for replica, _ in pairs).values())


def _remarks(plan: Plan, levels: Sequence[str], inventory: Inventory | None) -> list[str]:
    remarks = [f"Preference not met: {printable(text)}" for text in plan.broken_preferences]
    if inventory and inventory.left_out:
        causes = ", ".join(
            f"{count:,} {printable(cause)}" for cause, count in sorted(inventory.left_out.items())
        )
        remarks.append(f"Nodes left out: {causes}.")
    if not plan.groups:
        return remarks
    spanned = domains_spanned(plan)
    above = [
        counted(extra, level)
        for level in levels
        if (extra := spanned[level] - plan.fewest_domains.get(level, 1)) > 0
    ]
    distance = (
        f"{' and '.join(above)} above the lower bound" if above else "at the lower bound on every level"
    )
    verdict = "Proved optimal" if plan.optimal else "Not proved optimal"
    return [*remarks, f"{verdict}; {distance}."]
