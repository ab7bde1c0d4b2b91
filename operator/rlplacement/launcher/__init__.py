"""`rlplacement run`: starts a command on a placement, and starts it again after moves, losses and hangs.

`loop` decides. It learns of the job from `listener`, whose messages `record` turns into limits and a report
with no I/O. It learns of the hosts from `cluster`, which adds `raylet_probes` to the `PlacementTracker` that
`Supervisor` has too. `command` is one start of the command, with all that belongs to it: `processes` finds
those on each node, and `gcs` finds its actors.
"""
