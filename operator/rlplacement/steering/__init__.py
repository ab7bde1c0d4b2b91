"""Chooses the node, the slot and the node rank of each gated pod. It does no I/O and reads no clock.

`controller.steering` takes a `snapshot` of one RayCluster through these steps:

1. `slot_lifecycle` looks after the pods that have slots: which must be deleted, and when a slot is free.
   `sizing` adds and removes pods. `takeover` and `relocation` have running pods replaced: for a slot that has
   lost its pod, and to leave a node at risk. `idle_pods` tells these three which pods they may delete.
2. `batches` offers each of the other gated pods a slot (`slot_assignment`), and sorts them into those that
   must wait and batches that can get nodes now. A batch starts whole or not at all.
3. `node_choice` finds nodes for one batch after the other, and collects the result in a `decision`:
   - `with_plan` plans the placement on the batch's pods, through `pod_planning`;
   - `without_plan` needs no new plan, and only keeps the `constraints` of the stored ones.
4. The new table of `slots` is stored, and only then is the `gate_patch` sent to any pod.

A pod is *sent* to a node once its slot names that node. Then its gate is *lifted*, and it is *bound*.
"""
