"""RLinf's `cluster` section as a Manual spec.

RLinf numbers GPUs across all its nodes, as a pool with `gpusPerHost` does. So all components go into one
pool, and those that share GPUs in RLinf share them here.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from rlplacement.api.fields import MAX_WORKERS
from rlplacement.api.ranges import format_ranges
from rlplacement.api.spelling import suggestion
from rlplacement.importer.setting import Converted, Setting

CLUSTER_FIELDS = ("num_nodes", "component_placement", "node_groups")

_POOL = "main"
_RANKS = re.compile(r"(\d{1,9})(?:\s*-\s*(\d{1,9}))?", re.ASCII)


@dataclass(frozen=True)
class _NodeGroup:
    nodes: Sequence[int]
    # None if its resources are GPUs; else what they are, such as a kind of robot.
    device_kind: str | None = None
    # How many of that kind it has.
    devices: int = 0


@dataclass(frozen=True)
class _Run:
    """Processes that each take the same share of GPUs."""

    processes: int
    # Counted through the whole cluster; empty if the processes use none.
    gpus: Sequence[int]


def convert(config: Setting, gpus_per_host: int | None = None) -> Converted:
    cluster = config["cluster"]
    notes = cluster.notes_on_ignored(CLUSTER_FIELDS)
    # Without the size, only components that take no GPU get through.
    per_host = gpus_per_host or 0
    nodes = range(cluster["num_nodes"].count())
    if not 0 < len(nodes) <= (most := MAX_WORKERS // (per_host or 1)):
        raise cluster["num_nodes"].mistake(f"must be from 1 to {most}")
    groups = _node_groups(cluster["node_groups"], nodes, notes)

    placements = cluster["component_placement"]
    if not placements.fields():
        raise placements.mistake("is required")
    runs: dict[str, list[_Run]] = {}
    for key in placements.fields():
        found = _runs(placements[key], groups, per_host, notes)
        for name in filter(None, map(str.strip, key.split(","))):
            if name in runs:
                raise placements[key].mistake(f"{name} is placed twice")
            runs[name] = found
        if len(found) > 1:
            notes.append(
                f"{placements[key].path}: its processes differ in size, so it becomes {len(found)} "
                "components, which `rlinf.configure` joins again"
            )

    # Nodes whose GPUs nobody takes, such as those of robots, are no part of the pool.
    used = sorted({gpu // per_host for each in runs.values() for run in each for gpu in run.gpus})
    shift = {node: (position - node) * per_host for position, node in enumerate(used)}
    components = [
        _component(
            f"{name}-{number}" if number > 1 else name,
            replace(run, gpus=[gpu + shift[gpu // per_host] for gpu in run.gpus]),
        )
        for name, each in runs.items()
        for number, run in enumerate(each, 1)
    ]
    pool = {"name": _POOL, **({"hosts": len(used), "gpusPerHost": per_host} if used else {})}
    return Converted({"strategy": "Manual", "pools": [pool], "components": components}, tuple(notes))


def _component(name: str, run: _Run) -> dict[str, Any]:
    component = {"name": name, "workers": run.processes, "pool": _POOL}
    if not run.gpus:
        return component
    return component | {
        "resources": {"gpu": len(run.gpus) / run.processes},
        "gpuRange": format_ranges(run.gpus),
    }


def _node_groups(section: Setting, nodes: range, notes: list[str]) -> dict[str, _NodeGroup]:
    # These two node groups are built into RLinf.
    groups = {"cluster": _NodeGroup(nodes), "node": _NodeGroup(nodes, "node", len(nodes))}
    for entry in section.entries():
        notes += entry.notes_on_ignored(("label", "node_ranks", "ignore_hardware"))
        label, ranks = entry["label"].text(), entry["node_ranks"]
        members = sorted(
            {rank for part in _words(ranks) for rank in _ranks(part, len(nodes), ranks, "nodes")}
        )
        if entry["hardware"].given:
            devices = len(entry["hardware"]["configs"].entries()) or len(members)
            groups[label] = _NodeGroup(members, entry["hardware"]["type"].text("hardware"), devices)
        elif entry["ignore_hardware"].given and not entry["ignore_hardware"].is_off():
            groups[label] = _NodeGroup(members, "node", len(members))
        else:
            groups[label] = _NodeGroup(members)
        if len(members) < len(nodes):
            notes.append(
                f"{entry.path}: any hosts may serve as {label!r}; give its components a nodeSelector"
            )
    return groups


def _words(setting: Setting) -> list[str]:
    """Returns the items of a list, or of comma-separated text."""
    entries = setting.entries() if isinstance(setting.value, list) else [setting]
    return [word.strip() for entry in entries for word in entry.text().split(",") if word.strip()]


def _ranks(text: str, total: int, setting: Setting, noun: str) -> range:
    if text.strip().lower() == "all" and noun != "processes":
        return range(total)
    match = _RANKS.fullmatch(text.strip())
    if match is None or int(match[2] or match[1]) < int(match[1]):
        raise setting.mistake(f"{text[:40]!r} is not a number or a range such as 0-7")
    ranks = range(int(match[1]), int(match[2] or match[1]) + 1)
    if ranks.stop > total:
        hint = " (see --gpus-per-host)" if noun == "GPUs" else ""
        raise setting.mistake(f"{text} goes past the {total} {noun} that there are{hint}")
    return ranks


def _runs(setting: Setting, groups: dict[str, _NodeGroup], per_host: int, notes: list[str]) -> list[_Run]:
    labels = ["cluster"]
    if isinstance(setting.value, dict):
        notes += setting.notes_on_ignored(("node_group", "placement"))
        labels = _words(setting["node_group"]) if setting["node_group"].given else labels
        for label in labels:
            if label not in groups:
                raise setting["node_group"].mistake(
                    f"no node group is {label!r}; {suggestion(label, groups)}"
                )
        setting = setting["placement"]
    # The resources in RLinf's order: a GPU's number, or None for anything else.
    resources: list[int | None] = []
    for group in map(groups.__getitem__, dict.fromkeys(labels)):
        if group.device_kind:
            resources += [None] * group.devices
            notes.append(
                f"{setting.path}: its workers get one CPU each, and are not tied to a {group.device_kind}"
            )
        elif not per_host:
            raise setting.mistake(
                "can't be known, as RLinf counts a node's GPUs itself; add --gpus-per-host N"
            )
        else:
            resources += [node * per_host + gpu for node in group.nodes for gpu in range(per_host)]

    runs: list[_Run] = []
    for part in _words(setting):
        runs.append(_run(part, resources, sum(run.processes for run in runs), setting))
    if not runs:
        raise setting.mistake("is required")
    alike = [list(each) for _, each in groupby(runs, key=lambda run: len(run.gpus) / run.processes)]
    return [
        _Run(sum(run.processes for run in each), [gpu for run in each for gpu in run.gpus]) for each in alike
    ]


def _run(part: str, resources: Sequence[int | None], first_process: int, setting: Setting) -> _Run:
    taken, colon, processes = part.partition(":")
    ranks = _ranks(taken, len(resources), setting, "devices" if None in resources else "GPUs")
    numbers = (
        _ranks(processes, MAX_WORKERS, setting, "processes")
        if colon
        else range(first_process, first_process + len(ranks))
    )
    if not ranks or numbers.stop > MAX_WORKERS:
        raise setting.mistake(f"{part!r} must come to between 1 and {MAX_WORKERS} processes")
    if numbers.start != first_process:
        raise setting.mistake(f"the processes of {part!r} must start at {first_process}")
    if len(numbers) % len(ranks) and len(ranks) % len(numbers):
        raise setting.mistake(
            f"{len(numbers)} processes can't share the {len(ranks)} resources of {part!r} evenly"
        )
    return _Run(len(numbers), [gpu for gpu in resources[ranks.start : ranks.stop] if gpu is not None])
