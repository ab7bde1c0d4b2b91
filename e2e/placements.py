"""RLPlacements on the test cluster, and what Ray itself says about their groups and actors."""

import contextlib
import json
import sys
import textwrap
import urllib.request
from pathlib import Path

from e2e import kube, kuberay
from e2e.cluster.programs import call


def placement(name, cluster, *components, kind="RayCluster", **spec):
    spec = {"clusterRef": {"name": cluster, "kind": kind}, "components": list(components), **spec}
    return {
        "apiVersion": "rlplacement.io/v1alpha1",
        "kind": "RLPlacement",
        "metadata": {"name": name},
        "spec": spec,
    }


def component(name, *, gpu=4, **fields):
    """By default a worker fills a node's GPUs, which keeps the number of actors small."""
    return {"name": name, "resources": {"gpu": gpu, "cpu": 1}, **fields}


def run_cli(command, *objects, flags=()):
    """The JSON that an `rlplacement` command prints for these manifests."""
    words = [Path(sys.executable).with_name("rlplacement"), command, "-f", "-", "-o", "json", *flags]
    return json.loads(call(*words, input=json.dumps({"kind": "List", "items": objects})))


def wait_for(name, namespace, reason="Reserved", *, timeout=240):
    status = str(reason == "Reserved")
    return kube.wait_for_condition("rlp", name, namespace, status=status, reason=reason, timeout=timeout)


def message(found, kind="Ready"):
    return kube.condition(found, kind)["message"]


def events(name, namespace):
    """The reasons and messages of a placement's Events."""
    about = [
        each for each in kube.items("events", namespace) if each["involvedObject"]["kind"] == "RLPlacement"
    ]
    return [(each["reason"], each["message"]) for each in about if each["involvedObject"]["name"] == name]


@contextlib.contextmanager
def reserved(manifest, namespace):
    name = manifest["metadata"]["name"]
    kube.apply(manifest, namespace=namespace)
    yield wait_for(name, namespace)
    kube.delete("rlp", name, namespace)


def fetch(url, token=None):
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"} if token else {})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as reply:
        return reply.read().decode()


class Ray:
    """A RayCluster, as its own dashboard shows it."""

    PREAMBLE = "import json, ray, rlplacement; ray.init(namespace='test', logging_level='ERROR')\n"

    def __init__(self, name, namespace, *, port=8265, head=None):
        """`head` is a head pod that will stay, and saves looking it up for each call."""
        self.name, self.namespace, self._port, self._head = name, namespace, port, head
        # By the head's UID, as a cluster that is made anew has another token.
        self._tokens = {}

    def get(self, path):
        head = self._head or kuberay.head_pod(self.name, self.namespace)
        if (uid := head["metadata"]["uid"]) not in self._tokens:
            self._tokens[uid] = kuberay.token_of(head)
        return json.loads(fetch(f"http://{head['status']['podIP']}:{self._port}{path}", self._tokens[uid]))

    def rows(self, kind):
        return self.get(f"/api/v0/{kind}?detail=1&limit=10000")["data"]["result"]["result"]

    def workers(self):
        """The Kubernetes node of each live Ray worker node, by its id."""
        pods = kuberay.pods(self.name, self.namespace, "worker")
        nodes = {pod["status"].get("podIP"): pod["spec"].get("nodeName") for pod in pods}
        live = [row for row in self.rows("nodes") if row["state"] == "ALIVE" and row["node_ip"] in nodes]
        return {row["node_id"]: nodes[row["node_ip"]] for row in live}

    def all_groups(self):
        return [row for row in self.rows("placement_groups") if row["state"] != "REMOVED"]

    def groups(self, found):
        """A placement's groups by key, each with its `id`, its `state` and the `hosts` of its bundles."""
        prefix, groups = f"rlplacement/{found['metadata']['uid']}/", {}
        rows, hosts = self.all_groups(), self.workers()
        for row in rows:
            if row["name"].startswith(prefix):
                key = row["name"].split("/")[2]
                assert key not in groups, f"group {key} exists twice"
                places = [hosts.get(bundle["node_id"]) for bundle in row["bundles"]]
                groups[key] = {"id": row["placement_group_id"], "state": row["state"], "hosts": places}
        return groups

    def our_jobs(self):
        return [
            job for job in self.get("/api/jobs/") if (job["submission_id"] or "").startswith("rlplacement-")
        ]

    def running_jobs(self):
        """What each of our jobs that has not ended is for: "standby" or "order"."""
        running = (job["submission_id"] for job in self.our_jobs() if not job["end_time"])
        return ["standby" if name.startswith("rlplacement-standby-") else "order" for name in running]

    def drive(self, script):
        return kuberay.run_driver(self.name, self.namespace, self.PREAMBLE + textwrap.dedent(script))

    def start_actors(self, name):
        """One detached, restartable actor for each worker of a placement, in place of any earlier one."""
        self.drive(f"""
            @ray.remote(max_restarts=-1)
            class Worker:
                def ping(self): pass
            actors = []
            for w in rlplacement.connect({name!r}, timeout=240).workers:
                name = f"{name}/{{w.component}}/{{w.replica}}/{{w.rank}}"
                if name in ray.util.list_named_actors():
                    ray.kill(ray.get_actor(name))
                actors.append(Worker.options(**w.options(), name=name, lifetime="detached").remote())
            ray.get([actor.ping.remote() for actor in actors], timeout=240)
        """)

    def actors(self, name):
        """The node and process of a placement's live actors, by component/replica/rank."""
        rows = [
            row
            for row in self.rows("actors")
            if row["state"] == "ALIVE" and row["name"].startswith(f"{name}/")
        ]
        return {row["name"].split("/", 1)[1]: (row["node_id"], row["pid"]) for row in rows}

    def remember(self, name):
        """Keeps a driver's view of the placement in the head pod, for `change_since`."""
        self.drive(f"""
            import pathlib, pickle
            pathlib.Path("/tmp/{name}").write_bytes(pickle.dumps(rlplacement.connect("{name}")))
        """)

    def change_since(self, name):
        """What that driver is told when it waits for a change: each list that is not empty."""
        return self.drive(f"""
            import pathlib, pickle
            change = pickle.loads(pathlib.Path("/tmp/{name}").read_bytes()).wait_for_change(timeout=120)
            lists = {{kind: getattr(change, kind) for kind in ("added", "removed", "rebuilt", "healed")}}
            print(json.dumps({{
                kind: [[w.component, w.rank, w.host] for w in each] for kind, each in lists.items() if each
            }}))
        """)

    def wait_for_workers(self, count):
        kube.wait_until(
            lambda: len(self.workers()) == count, f"{count} Ray workers", timeout=480, retry=OSError
        )

    def delete_pod_on(self, node):
        (pod,) = [
            p for p in kuberay.pods(self.name, self.namespace, "worker") if p["spec"].get("nodeName") == node
        ]
        kube.delete("pod", pod["metadata"]["name"], self.namespace, wait=False)
