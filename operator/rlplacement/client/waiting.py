"""Waits until a published placement is Ready and Ray has its groups on the planned hosts."""

import logging
import math
import time
from collections.abc import Iterator

from rlplacement.api.names import ONLY_PLACEMENT
from rlplacement.api.published import Published
from rlplacement.api.spelling import some
from rlplacement.client import ray_state
from rlplacement.client.errors import NotReady, PlacementError, Refused
from rlplacement.client.snapshot import Snapshot

logger = logging.getLogger("rlplacement")

# A RayJob's driver nearly always starts first, which is not worth a warning.
QUIET_SECONDS = 5


def generation_in_force(published: Published) -> int:
    """An edit that needs no new plan leaves `generation` behind, but it is in force once Reserved."""
    return published.observed_generation if published.reason == "Reserved" else published.generation


def check(name: str, published: Published | None, min_generation: int = 0) -> Snapshot | NotReady:
    """The placement if it can be used now, or else why not."""
    if published is None:
        others = ray_state.published_names()
        hint = f"it has {', '.join(others)}" if others else f"see `kubectl describe rlp {name}`"
        return NotReady(name, "NotPublished", f"this Ray cluster has no such placement yet; {hint}")
    if published.observed_generation < min_generation:
        seen = published.observed_generation
        return NotReady(
            name, "WaitingForGeneration", f"the operator is at generation {seen}, not {min_generation}"
        )
    if not published.ready or generation_in_force(published) < min_generation:
        error = Refused if published.reason in ("DoesNotFit", "InvalidSpec") else NotReady
        return error(name, published.reason, published.message)
    snapshot = Snapshot(published)
    groups = ray_state.group_states(published.groups.values())
    if mismatch := snapshot.mismatch(groups, ray_state.live_nodes()):
        return NotReady(name, "Repairing", mismatch)
    return snapshot


def only_name() -> str | None:
    """The name of the cluster's only placement, or None if it has none yet."""
    names = ray_state.published_names()
    if len(names) > 1:
        raise PlacementError(
            f"this Ray cluster has {len(names)} placements, so pass one's name to connect: {some(names)}"
        )
    return names[0] if names else None


def wait_for_ready(name: str | None, timeout: float | None, min_generation: int, fail_fast: bool) -> Snapshot:
    logged = None
    for waited in attempts(timeout):
        if chosen := name or only_name():
            found = check(chosen, ray_state.published(chosen), min_generation)
        else:
            message = "this Ray cluster has no placement yet; see `kubectl get rlp`"
            found = NotReady(ONLY_PLACEMENT, "NotPublished", message)
        if isinstance(found, Snapshot) and (
            due := sorted(k for k, m in found.published.moves.items() if m.due)
        ):
            # Actors that were started now would only hold up the move, and then be ended by it.
            found = NotReady(found.published.name, "Moving", f"these groups are about to move: {some(due)}")
        if isinstance(found, Snapshot):
            if (published := found.published).reason != "Reserved":
                logger.warning(
                    "placement %r runs generation %d; generation %d is %s: %s",
                    *(chosen, published.generation, published.observed_generation),
                    *(published.reason, published.message),
                )
            return found
        problem = found
        if fail_fast and isinstance(problem, Refused):
            break
        if problem.args != logged and (isinstance(problem, Refused) or waited >= QUIET_SECONDS):
            # This is a warning because Python prints those even if logging is not configured.
            logger.warning("%s; waiting", problem)
            logged = problem.args
    raise problem


def attempts(timeout: float | None, longest_pause: float = 1) -> Iterator[float]:
    """Yields the seconds waited: at once, after ever longer pauses, and last at the deadline."""
    if timeout is not None and not timeout >= 0:
        raise ValueError(f"timeout must be None or at least 0, not {timeout}")
    start = time.monotonic()
    deadline = math.inf if timeout is None else start + timeout
    pause = 0.05
    yield 0
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(pause, left))
        pause = min(pause * 1.5, longest_pause)
        yield time.monotonic() - start
