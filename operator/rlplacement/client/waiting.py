"""Waits until a published placement is Ready and Ray has its groups on the planned hosts."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from rlplacement.api.names import ONLY_PLACEMENT
from rlplacement.api.published import Published
from rlplacement.api.spelling import some
from rlplacement.client import ray_state
from rlplacement.client.errors import NotReady, PlacementError, Refused
from rlplacement.client.snapshot import Snapshot

logger = logging.getLogger("rlplacement")

# A RayJob's driver nearly always starts first, which is not worth a warning.
_QUIET_SECONDS = 5
_LONGEST_BACKOFF_SECONDS = 60

_Found = TypeVar("_Found")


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


def find_ready(name: str | None, min_generation: int = 0) -> Snapshot | NotReady:
    """The placement if a job should start on it now, or else why not. With no name, it is the only one."""
    if not (name := name or only_name()):
        message = "this Ray cluster has no placement yet; see `kubectl get rlp`"
        return NotReady(ONLY_PLACEMENT, "NotPublished", message)
    found = check(name, ray_state.published(name), min_generation)
    if isinstance(found, Snapshot) and (due := sorted(k for k, m in found.published.moves.items() if m.due)):
        # Actors that were started now would only hold up the move, and then be ended by it.
        return NotReady(name, "Moving", f"these groups are about to move: {some(due)}")
    return found


def wait_for_ready(name: str | None, timeout: float | None, min_generation: int, fail_fast: bool) -> Snapshot:
    found: Snapshot = wait_for(lambda: find_ready(name, min_generation), timeout, fail_fast=fail_fast)
    if (published := found.published).reason != "Reserved":
        logger.warning(
            "placement %r runs generation %d; generation %d is %s: %s",
            *(published.name, published.generation, published.observed_generation),
            *(published.reason, published.message),
        )
    return found


def wait_for(
    find: Callable[[], _Found | NotReady],
    timeout: float | None,
    longest_pause: float = 1,
    *,
    fail_fast: bool = False,
) -> _Found:
    """Calls `find` until it returns something other than a problem. It logs each new problem once."""
    logged = None
    for waited in attempts(timeout, longest_pause):
        if not isinstance(found := find(), NotReady):
            return found
        problem = found
        if fail_fast and isinstance(problem, Refused):
            break
        if problem.args != logged and (isinstance(problem, Refused) or waited >= _QUIET_SECONDS):
            # This is a warning because Python prints those even if logging is not configured.
            logger.warning("%s; waiting", problem)
            logged = problem.args
    raise problem


def backoff_seconds(earlier_failures: int) -> int:
    """The pause before a restart. There is none after the first failure of a row."""
    return min((1 << earlier_failures) - 1, _LONGEST_BACKOFF_SECONDS)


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
