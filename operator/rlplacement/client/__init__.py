"""The driver's side: a placement as it is published in Ray, turned into options for actors.

`connection` is the way in. `waiting` reads the published value through `ray_state`, `snapshot` decodes it,
and `placement`, `component`, `worker` and `nodes` are what drivers see. `probes` alone starts Ray tasks.
`plain_ray` and `plain_hosts` plan and reserve where there is no operator.
"""
