"""Chooses the node, the slot and the node rank of each steered pod. It does no I/O and reads no clock.

`controller/reconciler.py` takes what it has `observed` of one RayCluster through these steps:

1. `slot_lifecycle` looks after the pods that have slots: which are on dead nodes, and when a slot is free.
   `takeover` gives up an idle pod for a slot that KubeRay will not fill.
2. `batches` offers each gated pod a slot (`slot_offers`), and sorts the pods into those that must wait and
   batches that can get nodes now. A batch starts whole or not at all.
3. `searches` lists the searches for nodes that are needed. Each ends in a `decision`, which is stored:
   - `assignment` plans a placement (`pod_planning`, `with_plan`), also on pods that do not exist yet;
   - `without_plan` needs no new plan, and only keeps the `constraints` of the stored ones, and `like_gpus`;
   - `relocation` finds other nodes for pods at risk.
4. What is stored in the table of `slots` is then applied: by `sizing`, by the `gate_patch`, and by evictions.

Pods that find no node make a node autoscaler add some, through `node_requests`.
`demand` says which placements lack pods.
A running pod is replaced only through `pod_moves`, and `idle_pods` says which ones nothing runs on.
A pod is *sent* to a node once its slot names that node. Then its gate is *lifted*, and it is *bound*.
"""
