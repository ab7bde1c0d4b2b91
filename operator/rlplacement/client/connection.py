"""The driver's way in."""

from rlplacement.client import ray_state
from rlplacement.client.placement import Placement
from rlplacement.client.waiting import wait_for_ready


def connect(
    name: str, *, timeout: float | None = 600, min_generation: int = 0, fail_fast: bool = False
) -> Placement:
    """Waits until the placement is Ready and its groups are really there.

    Raises `NotReady` with the operator's reason after `timeout` seconds. A refusal is waited out too,
    since nodes may yet come, unless `fail_fast`.
    """
    ray_state.require_ray()
    return Placement(wait_for_ready(name, timeout, min_generation, fail_fast))
