"""Chooses the node, the slot and the node rank of each gated pod. Pure: no I/O, no clock.

For one RayCluster, `upkeep.tend` minds the pods that have slots, `triage.triage` sorts those that have
none into tasks and holds, and `deciding.decide` carries the tasks out on the room that the nodes have.
"""
