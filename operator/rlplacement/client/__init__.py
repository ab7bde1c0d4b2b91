"""The driver's side: a placement as it is published in Ray, turned into options for actors.

`connection` has the entry points. `waiting` reads the published value through `ray_state`, and
`snapshot` decodes it. `placement`, `component`, `worker` and `nodes` are what drivers see. Only `probes`
starts Ray tasks. `plain_ray` plans and reserves where there is no operator.
"""
