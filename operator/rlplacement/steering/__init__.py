"""Chooses the node, the slot and the node rank of each gated pod. Pure: no I/O, no clock.

`controller.steering` gathers a `Scene`, all that is known about one RayCluster, and takes it through:

1. `upkeep` minds the pods that have slots: which must go, and when a slot is free again.
2. `triage` gives each of the others a slot (`seating`), and sorts them into holds, which stay gated,
   and tasks, whose pods go together or not at all.
3. `deciding` carries the tasks out, one after the other, on a `draft` of the decision:
   - `filling` a task that needs no new plan, by a `search` for nodes that keep the `rules`;
   - `launching` a task that does, by `planning` on the running `hosts` and the free `room`.
4. The new table of `slots` is stored, and only then does `release` lift a gate.

A pod is *sent* once its slot names a node, *released* once its gate is lifted, and *bound* by the scheduler.
"""
