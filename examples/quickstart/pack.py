"""For comparison: where Ray's own PACK puts the job of placement.yaml, with one group for each replica.

Run it while the GPUs are free, so before the placement is applied.
"""

import json

import ray
from ray.util import placement_group, placement_group_table, remove_placement_group

# The replicas of each component, and the bundles of one replica.
JOB = {
    "train": (1, [{"GPU": 1, "CPU": 1}] * 8),
    "rollout": (2, [{"GPU": 1, "CPU": 1}] * 4),
    "env": (2, [{"CPU": 1}]),
    "buffer": (2, [{"CPU": 1}]),
}

ray.init()
groups = {
    (name, replica): placement_group(bundles, strategy="PACK")
    for name, (replicas, bundles) in JOB.items()
    for replica in range(replicas)
}
if not all(group.wait(120) for group in groups.values()):
    raise SystemExit("Ray could not place the job: are the GPUs free?")

labels = {node["NodeID"]: node["Labels"] for node in ray.nodes()}
for (name, replica), group in groups.items():
    for rank, node in sorted(placement_group_table(group)["bundles_to_node_id"].items()):
        where = {"rack": labels[node].get("rack-id"), "host": labels[node].get("host-id")}
        print(json.dumps({"component": name, "replica": replica, "rank": rank, **where}))
    remove_placement_group(group)
