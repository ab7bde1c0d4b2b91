"""Seeded jobs that are known to fit, on clusters with little or nothing to spare.

Each is built backwards: first a valid plan, rack by rack, and then just the hosts that it needs.
"""

import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from tests.clusters import component, host, inventory, job

FEATURES = ("sizes", "nested", "mixed hosts", "spread", "near", "maxHostsPer", "all")
FILLS = (0.9, 0.97, 1.0)
# The GPUs of a host and the hosts of a full rack.
RACKS = ((4, 18), (4, 18), (8, 8), (8, 16))
WORKER_CPUS, ENV_CPUS, ENVS_PER_CPU_HOST = 2, 6, 16


class TightCase(NamedTuple):
    spec: object
    cluster: object
    # The plan that it was built from: each component's hosts, in rank order.
    assignment: dict


@dataclass(eq=False)
class _Component:
    name: str
    # The GPUs that must share a rack, and those that must share a host.
    in_rack: int
    on_host: int
    # How many such parts of a rack make a replica, which must then be in one block.
    in_block: int = 1
    spread: str | None = None
    envs_per_worker: int = 0
    # For each part that has a rack, the hosts of its workers and those of its envs.
    parts: list = field(default_factory=list)

    def specs(self):
        segments = [{"size": self.on_host, "required": "host"}] if self.on_host > 1 else []
        shape = {"workers": self.in_rack * self.in_block, "replicas": len(self.parts) // self.in_block}
        if self.in_block > 1:
            segments.append({"size": self.in_rack, "required": "rack"})
        shape["topology"] = {"required": "block" if self.in_block > 1 else "rack"}
        shape |= {"spread": {"required": self.spread}} if self.spread else {}
        yield component(self.name, gpu=1, cpu=WORKER_CPUS, segments=segments, **shape)
        if self.envs_per_worker:
            envs = len(self.parts) * self.in_rack * self.envs_per_worker
            yield component(
                "env", cpu=ENV_CPUS, replicas=envs, near={"component": self.name, "required": "rack"}
            )


def tight_case(seed, feature, hosts, fill, *, even=True):
    """About `hosts` hosts, of whose GPUs the job takes about `fill`. Even racks are full if they can be."""
    draw = random.Random(f"{seed} {feature} {hosts} {fill} {even}")
    # A component that found no room is left out.
    while len((case := _Builder(draw, feature, fill, even).build(hosts)).spec.components) < 3:
        pass
    return case


def tight_cases(seeds, sizes):
    """Yields each case with its name. Features and fills take turns, and the rest is drawn."""
    for seed in seeds:
        draw = random.Random(seed)
        feature, fill = FEATURES[seed % len(FEATURES)], FILLS[seed % len(FILLS)]
        hosts, even = draw.choice(sizes), draw.random() < 0.5
        yield (seed, feature, hosts, fill), tight_case(seed, feature, hosts, fill, even=even)


class _Builder:
    def __init__(self, draw, feature, fill, even):
        self._draw, self._fill, self._even = draw, fill, even
        self._has = {feature} if feature != "all" else set(FEATURES)
        self._gpus, self._rack_hosts = draw.choice(RACKS)
        self._block_racks = draw.choice((4, 8, 16))
        self._components = self._draw_components()
        self._hosts, self._spare_gpus = [], 0.0

    def _draw_components(self):
        draw, gpus, has = self._draw, self._gpus, self._has
        steps = [gpus, gpus // 2, 1] if "mixed hosts" in has else [draw.choice((gpus, gpus, gpus // 2))]
        largest = gpus * self._rack_hosts * 3 // 5
        sizes, wanted = {}, draw.randint(3, 7 if "near" in has else 8)
        while len(sizes) < wanted:
            step = draw.choice(steps)
            sizes[step * draw.randint(2, max(largest // step, wanted + 1))] = draw.choice((step, step, 1))
        found = [_Component(f"c{at}", *each) for at, each in enumerate(sizes.items())]
        for each in found[: draw.randint(1, 2)] if "nested" in has else ():
            each.in_block = draw.randint(2, 4)
        for each in found[-draw.randint(1, 2) :] if "spread" in has else ():
            each.spread = "block" if each.in_block > 1 else draw.choice(("rack", "rack", "block"))
        if "near" in has:
            min(found, key=lambda each: each.in_rack).envs_per_worker = draw.randint(1, 2)
        return found

    def build(self, hosts):
        for block in count():
            racks = min(self._block_racks, -(-(hosts - len(self._hosts)) // self._rack_hosts))
            if racks <= 0:
                break
            self._add_block(f"b{block}", racks)
        used = [each for each in self._components if each.parts]
        limit = {"topology": {"maxHostsPer": {"rack": self._rack_hosts}}} if self._is_limited() else {}
        spec = job(*(one for each in used for one in each.specs()), **limit)
        assignment = defaultdict(list)
        for each in used:
            for workers, envs in each.parts:
                assignment[each.name] += [self._hosts[at] for at in workers]
                assignment["env"] += [self._hosts[at] for at in envs]
        return TightCase(
            spec, inventory(*self._hosts), {name: own for name, own in assignment.items() if own}
        )

    def _is_limited(self):
        # Hosts with only CPUs would count against the limit too.
        return self._has == {"maxHostsPer"}

    def _add_block(self, block, racks):
        draw, full = self._draw, self._rack_hosts
        sizes = [
            self._gpus * (full if self._even else draw.randint(full * 2 // 3, full)) for _ in range(racks)
        ]
        contents = [[] for _ in sizes]
        for each in self._components:
            for _ in range(draw.randint(0, racks // 2 + 1) if each.in_block > 1 else 0):
                self._add_replica(each, contents, sizes)
        for rack, (parts, size) in enumerate(zip(contents, sizes, strict=True)):
            self._spare_gpus += size * (1 - self._fill)
            room = size - int(self._spare_gpus) // self._gpus * self._gpus
            parts += max((self._filling(parts, contents, room) for _ in range(30)), key=_gpus_of)
            spare = min(int(self._spare_gpus), size - _gpus_of(parts)) // self._gpus
            self._spare_gpus -= spare * self._gpus
            self._add_rack(parts, spare, {"block": block, "rack": f"r{rack}"})

    def _add_replica(self, each, contents, sizes):
        if each.spread and any(each in parts for parts in contents):
            return
        trial = [list(parts) for parts in contents]
        for _ in range(each.in_block):
            roomy = [
                parts for parts, size in zip(trial, sizes, strict=True) if _gpus_of([*parts, each]) <= size
            ]
            if not roomy:
                return
            self._draw.choice(roomy).append(each)
        contents[:] = trial

    def _filling(self, parts, contents, room):
        """Random parts for the rest of a rack, until none fits."""
        added = []
        taken = {"rack": set(parts), "block": {each for own in contents for each in own}, None: ()}
        while options := [
            each
            for each in self._components
            if each.in_block == 1
            and _gpus_of([*parts, *added, each]) <= room
            and each not in taken[each.spread]
            and not (each.spread and each in added)
        ]:
            added.append(self._draw.choice(options))
        return added

    def _add_rack(self, parts, spare, place):
        draw, first = self._draw, len(self._hosts)
        placed = [(each, [], []) for each in parts]
        runs = [
            (each.on_host, workers)
            for each, workers, _ in placed
            for _ in range(each.in_rack // each.on_host)
        ]
        runs.sort(key=lambda run: -run[0])
        used, room = Counter(), []
        for size, workers in runs:
            at = next((at for at, left in enumerate(room) if left >= size), len(room))
            if at == len(room):
                room.append(draw.randint(size, self._gpus) if self._is_odd_host() else self._gpus)
            room[at] -= size
            used[at] += size
            workers += [first + at] * size
        gpus = [used[at] for at in range(len(room))] + [self._gpus] * spare
        gpus += [self._gpus] * draw.randint(1, 3) * (self._is_limited() and len(gpus) == self._rack_hosts)
        # With `near`, a GPU host has too few CPUs for an env unless it gives up workers.
        cpus = self._gpus * WORKER_CPUS + 1 if "near" in self._has else 64
        self._hosts += [host(f"n{first + at}", n, cpu=cpus, **place) for at, n in enumerate(gpus)]
        envs = [own for each, _, own in placed for _ in range(each.in_rack * each.envs_per_worker)]
        for at, own in enumerate(envs):
            if at % ENVS_PER_CPU_HOST == 0:
                self._hosts.append(host(f"n{len(self._hosts)}", 0, cpu=ENV_CPUS * ENVS_PER_CPU_HOST, **place))
            own.append(len(self._hosts) - 1)
        for each, workers, own in placed:
            each.parts.append((workers, own))

    def _is_odd_host(self):
        return "mixed hosts" in self._has and self._draw.random() < 0.3


def _gpus_of(parts):
    return sum(each.in_rack for each in parts)
