"""What a Ray head knows: nodes, placement groups, actors and the key-value store. It dies with the head.

Resources are plain sums, so fractions of GPUs are not packed per device as they are in Ray.
"""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import count

# How long the head takes to notice that a node has died without a word.
NOTICE_SECONDS = (12, 15)
_ROUNDING = 1e-6


@dataclass
class RayNode:
    id: str
    address: str
    # The names of its pod and of its Kubernetes node.
    pod: str
    machine: str
    labels: dict
    total: dict
    head: bool
    # `alive` is what the head believes, and `running` is the truth.
    alive: bool = True
    running: bool = True


@dataclass
class Group:
    id: str
    name: str
    bundles: list
    selectors: list
    # The id of each bundle's node, or "" while it has none.
    nodes: list
    state: str = "PENDING"


@dataclass
class Actor:
    id: str
    name: str
    resources: dict
    # An actor in a bundle restarts whenever the bundle has a node again. Others die with their node.
    group: Group | None = None
    bundle: int = 0
    state: str = "PENDING_CREATION"
    node: str = ""
    pid: int = 0


@dataclass(eq=False)
class Ray:
    clock: object = field(repr=False)
    random: object = field(repr=False)
    # The RayCluster's name, and the head's address.
    name: str
    address: str
    version: str = "2.61.0"
    # What the dashboard asks for, if anything, and the most rows that it lists.
    token: str | None = None
    row_limit: int = 10_000

    def __post_init__(self):
        self.session, self.running = f"session_{self.new_id(8)}", True
        # By id. As in Ray, dead nodes, removed groups and dead actors stay listed.
        self.nodes, self.groups, self.actors = {}, {}, {}
        # Tests put things with a `state` and a `node` here.
        self.tasks = {}
        # By namespace and key.
        self.kv = {}
        # By submission id. While `hold_jobs` is true, they stay pending.
        self.jobs, self.hold_jobs = {}, False
        # Each is called with a change and what has changed. The changes are "node added", "group created",
        # "group placed", "group removed" and "key written".
        self.watchers = []
        self._pids, self._with_label = count(1000), defaultdict(list)
        self._schedule_soon = self.clock.debounced(0.03, self._schedule)

    def new_id(self, digits):
        return f"{self.random.getrandbits(4 * digits):0{digits}x}"

    def add_node(self, pod, labels, resources, *, head):
        node_id, address = self.new_id(56), pod["status"]["podIP"]
        total = {**resources, "object_store_memory": 2.0**30, f"node:{address}": 1.0}
        total |= {"node:__internal_head__": 1.0} if head else {}
        labels = labels | {"ray.io/node-id": node_id}
        node = RayNode(
            node_id, address, pod["metadata"]["name"], pod["spec"]["nodeName"], labels, total, head
        )
        self.nodes[node_id] = node
        for label in labels.items():
            self._with_label[label].append(node)
        self._changed("node added", node)
        return node

    def stop_node(self, node, *, gracefully):
        node.running = False
        if node.head:
            self.running = False
            for job in self.jobs.values():
                job.kill()
        elif gracefully:
            self._mark_dead(node)
        else:
            self.clock.call_later(self.random.uniform(*NOTICE_SECONDS), self._mark_dead, node)

    def live_nodes(self):
        return [node for node in self.nodes.values() if node.alive]

    def live_groups(self):
        return [group for group in self.groups.values() if group.state != "REMOVED"]

    def create_group(self, bundles, *, name="", selectors=None):
        """`selectors` has the labels that each bundle's node must have."""
        if name and any(group.name == name for group in self.live_groups()):
            raise ValueError(f"Failed to create placement group because name '{name}' already exists.")
        group = Group(self.new_id(36), name, bundles, selectors or [{}] * len(bundles), [""] * len(bundles))
        self.groups[group.id] = group
        self._changed("group created", group)
        return group

    def remove_group(self, group):
        if group.state != "REMOVED":
            group.state, group.nodes = "REMOVED", [""] * len(group.bundles)
            self._interrupt_actors(lambda actor: actor.group is group)
            self._changed("group removed", group)

    def start_actor(self, name, resources, *, group=None, bundle=0, node=None):
        """Starts it in a group's bundle or on a node, in place of any actor of this name."""
        self.kill_actor(name)
        actor = Actor(self.new_id(32), name, resources, group, bundle)
        if node:
            actor.state, actor.node, actor.pid = "ALIVE", node.id, next(self._pids)
        self.actors[actor.id] = actor
        self._schedule_soon()
        return actor

    def kill_actor(self, name):
        for actor in self.actors.values():
            if actor.name == name:
                actor.state = "DEAD"
        self._schedule_soon()

    def put(self, namespace, key, value):
        self.kv[namespace, key] = value
        self._changed("key written", key)

    def published(self, name):
        """What a driver reads about the placement of this name, or None."""
        return json.loads(self.kv.get(("rlplacement", f"placement/{name}"), "null"))

    def available(self):
        """By node id."""
        free = {node.id: Counter(node.total) for node in self.live_nodes()}
        for group in self.live_groups():
            for node, bundle in zip(group.nodes, group.bundles, strict=True):
                if node:
                    free[node].subtract(bundle)
        for actor in self.actors.values():
            if actor.state == "ALIVE" and actor.group is None:
                free[actor.node].subtract(actor.resources)
        return free

    def _changed(self, change, thing):
        for watcher in self.watchers:
            try:
                watcher(change, thing)
            except Exception as error:
                # Raised here, it would only fail the job that made the change.
                self.clock.fail(error)
        if change not in ("key written", "group placed"):
            self._schedule_soon()

    def _mark_dead(self, node):
        node.alive = False
        for group in self.live_groups():
            if node.id in group.nodes:
                group.state = "RESCHEDULING"
                group.nodes = ["" if each == node.id else each for each in group.nodes]
        self._interrupt_actors(lambda actor: actor.node == node.id)
        self._schedule_soon()

    def _interrupt_actors(self, affected):
        for actor in self.actors.values():
            if actor.state == "ALIVE" and affected(actor):
                actor.state, actor.node, actor.pid = "RESTARTING" if actor.group else "DEAD", "", 0

    def _schedule(self):
        waiting = [
            g for state in ("RESCHEDULING", "PENDING") for g in self.groups.values() if g.state == state
        ]
        free = self.available() if waiting else {}
        for group in waiting:
            self._place(group, free)
        for actor in self.actors.values():
            if (
                actor.state in ("PENDING_CREATION", "RESTARTING")
                and actor.group
                and actor.group.state == "CREATED"
            ):
                actor.state, actor.node, actor.pid = (
                    "ALIVE",
                    actor.group.nodes[actor.bundle],
                    next(self._pids),
                )

    def _place(self, group, free):
        """The bundles that have no node get one all together, or not at all. They take it from `free`."""
        nodes, taken = list(group.nodes), defaultdict(Counter)
        for index, (bundle, selector) in enumerate(zip(group.bundles, group.selectors, strict=True)):
            if nodes[index]:
                continue
            fitting = [
                node.id
                for node in (self._with_label[min(selector.items())] if selector else self.nodes.values())
                if node.alive and node.running and selector.items() <= node.labels.items()
                if all(
                    free[node.id][n] - taken[node.id][n] + _ROUNDING >= amount for n, amount in bundle.items()
                )
            ]
            if not fitting:
                return
            nodes[index] = self.random.choice(fitting)
            taken[nodes[index]].update(bundle)
        for node, amounts in taken.items():
            free[node].subtract(amounts)
        group.state, group.nodes = "CREATED", nodes
        self._changed("group placed", group)
