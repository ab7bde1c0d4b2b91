"""The job that these tests share: a trainer on two hosts of one rack, and rollout engines."""

from rlplacement.api.replicas import replicas_of
from tests.simulation.manifests import component, nodes, placement, ray_cluster

SPARES = {"spareHostsPer": {"rack": 1}}
IN_RACK = {"required": "rack"}
TRAIN = component("train", workers=8, gpu=1, topology=IN_RACK)


def job(replicas=2, least=None, *, hosts=1, **fields):
    """Each engine fills this many `hosts` of one rack."""
    rollout = component("rollout", replicas=replicas, workers=4 * hosts, gpu=1, topology=IN_RACK)
    rollout |= {} if least is None else {"minReplicas": least}
    return placement(TRAIN, rollout, scale={"component": "rollout", "replicas": replicas}, **fields)


def engines(cluster):
    """The numbers of the replicas that drivers are told of."""
    return list(replicas_of(cluster.plan().components[1]))


def summary(sim, kind):
    condition = sim.condition(kind=kind)
    return condition.get("status"), condition.get("reason")


def ready_reasons(sim):
    """A list that gets the reason of the Ready condition at each later change of a placement."""
    seen = []

    def watch(kind, change, body):
        if (kind, change) == ("rlplacements", "MODIFIED"):
            seen.append(sim.condition()["reason"])

    sim.api.watchers.append(watch)
    return seen


def start(simulate, racks, group, spec):
    sim = simulate(nodes(*racks))
    sim.apply(ray_cluster(group), spec).wait_for()
    sim.run_until(lambda: summary(sim, "Degraded") == ("False", "Healthy"))
    sim.cluster().start_actors()
    return sim, sim.cluster(), sim.cluster().groups()


def spares(cluster):
    return sorted(each["hosts"][0] for key, each in cluster.groups().items() if key.startswith("spare."))


def cordon(sim, *names, value=True):
    for name in names:
        sim.patch("nodes", name, {"spec": {"unschedulable": value}})


def moves(cluster):
    return {key: move["due"] for key, move in cluster.ray.published("job")["moves"].items()}


def end_actors(cluster, *keys):
    for actor in list(cluster.ray.actors.values()):
        if actor.group and actor.group.name.split("/")[2] in keys:
            cluster.ray.kill_actor(actor.name)


def hosts_in_use(cluster):
    return {host for group in cluster.groups().values() for host in group["hosts"]}


def leave(sim, cluster, *names, timeout=90):
    """Answers each notice until the job is Ready on other nodes."""

    def has_left():
        end_actors(cluster, *(key for key, due in moves(cluster).items() if due))
        return sim.is_ready() and not hosts_in_use(cluster) & {None, *names} and not moves(cluster)

    sim.run_until(has_left, timeout)
