"""The driver's side: a placement as it is published in Ray, turned into options for actors.

`connection` has the entry points. `waiting` reads the published value through `ray_state`, and
`snapshot` decodes it. `placement`, `component`, `worker`, `nodes` and `risks` are what drivers see. Only
`probes` starts Ray tasks. `supervisor` keeps an actor for each worker, with an `actor_set` for each
component, a `gang` for the actors that start and end together, and `warm_processes` for their next start.
It asks `diagnosis` why a step failed. `process_group`, `warm_processes` and `child_processes` each have a
function that `setup_hooks` runs in an actor's process before the user's code.
`tracker` is the core that it shares with `rlplacement run`, to which a job talks through `launcher_link`.
`plain_ray` plans and reserves where there is no operator.
"""
