"""Start one actor for each worker of the placement, and ask each where it runs."""

import json

import ray

import rlplacement


@ray.remote
class Worker:
    def where(self):
        labels = ray.get_runtime_context().get_node_labels()
        return {"rack": labels.get("rack-id"), "host": labels.get("host-id")}


ray.init()
placement = rlplacement.connect("quickstart", timeout=600)

actors = {
    (name, worker.replica, worker.rank): Worker.options(**worker.options()).remote()
    for name in ("train", "rollout", "env", "buffer")
    for worker in placement[name]
}
for (name, replica, rank), actor in actors.items():
    print(json.dumps({"component": name, "replica": replica, "rank": rank, **ray.get(actor.where.remote())}))
