"""Stands in for the operator on real Ray, so that a test chooses what drivers are told, and when.

It sends the operator's own orders through the reservation script. A plan is given as the host of each rank:

    operator.publish(train={0: "ab"}, rollout={0: "b", 2: "c"})
"""

import time
import uuid
from dataclasses import replace

from rlplacement.api import names
from rlplacement.api.parsing import parse_spec
from rlplacement.api.plan import Bundle, Group, Plan, PlannedComponent, PlannedHost, PlannedWorker
from rlplacement.api.published import Move, Published
from rlplacement.api.record import Reservation, Spare
from rlplacement.reservation import orders, script
from rlplacement.topology.plain_hosts import levels_named, plain_hosts
from rlplacement.topology.ray_state import Survey
from tests.waiting import wait_until

DEADLINE_SECONDS = 120


def _host(name):
    return PlannedHost(name, name, ("r1",))


class Publisher:
    """Bundles are pinned by `host-id`, so Ray heals a group when a node with that label joins."""

    def __init__(self, name, *components, **fields):
        self.name, self._uid = name, str(uuid.uuid4())
        self._spec = parse_spec({"clusterRef": {"name": "ray"}, "components": components, **fields})
        self._sequence = self._revision = 0
        self._replicas, self._hosts_of_group = {}, {}
        # Drivers are told that these hosts are spares. No group holds them.
        self.spares = ""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        script.run(orders.release_order([self._uid], deadline=DEADLINE_SECONDS))

    def publish(self, heading=(), **replicas):
        """Publishes a new revision if any component is given. `heading` has other fields of `Published`."""
        self._replicas |= replicas
        self._revision += bool(replicas)
        plan = self._plan()
        hosts_of_group = {g.key: [plan.hosts[each.host].name for each in g.bundles] for g in plan.groups}
        create = {key for key, hosts in hosts_of_group.items() if self._hosts_of_group.get(key) != hosts}
        self._hosts_of_group = hosts_of_group
        pins = tuple((names.HOST_ID, host.name) for host in plan.hosts)
        spares = tuple(
            Spare(host=_host(name), pin=(names.HOST_ID, name), resources={}) for name in self.spares
        )
        reservation = Reservation(self._revision, 1, self._spec, plan, pins, spares=spares)
        fields = {"ready": True, "reason": "Reserved", "observed_generation": 1, **dict(heading)}

        def is_applied():
            self._sequence += 1
            value = Published(name=self.name, uid=self._uid, sequence=self._sequence, **fields)
            order = orders.apply_order(
                value, reservation, self._live_hosts(), create=create, deadline=DEADLINE_SECONDS
            )
            return script.run(order)["outcome"] == "done"

        wait_until(is_applied, "Ray to have the groups in place")

    def report_broken(self, *keys, **replicas):
        self.publish({"ready": False, "reason": "Repairing", "broken": keys}, **replicas)

    def give_notice(self, *keys, due, seconds=3600):
        self.publish({"moves": dict.fromkeys(keys, Move(deadline=time.time() + seconds, due=due))})

    def _live_hosts(self):
        survey = script.run(orders.survey_order(self.name, self._uid, deadline=DEADLINE_SECONDS))
        hosts = plain_hosts(Survey.model_validate(survey).nodes, levels_named(["rack"]))
        return [replace(host, pin=(names.HOST_ID, host.name)) for host in hosts]

    def _plan(self):
        hosts, bundles, components = {}, {}, []
        for component in self._spec.components:
            workers = []
            for replica, on_hosts in self._replicas[component.name].items():
                for rank, name in enumerate(on_hosts):
                    host = hosts.setdefault(name, len(hosts))
                    key = f"host-{name}" if self._spec.layout == "PerHost" else f"{component.name}-{replica}"
                    group = bundles.setdefault(key, [])
                    workers.append(
                        PlannedWorker(replica, rank, host, (), list(bundles).index(key), len(group))
                    )
                    group.append(Bundle(host, (), component.resources.cpu, 0))
            role = component.name.title()
            components.append(
                PlannedComponent(component.name, role, None, None, component.resources, None, tuple(workers))
            )
        return Plan(
            levels=("rack",),
            hosts=tuple(map(_host, hosts)),
            groups=tuple(Group(key, tuple(each)) for key, each in bundles.items()),
            components=tuple(components),
            optimal=True,
            fewest_domains={"rack": 1, "host": len(hosts)},
        )
