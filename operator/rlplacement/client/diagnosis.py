"""Tells what made a step fail: a dead actor, a GPU or a collective that broke, or the program itself."""

import re
from collections.abc import Collection, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayActorError, RayError

from rlplacement.client import probes, ray_state, waiting

_POLL_SECONDS = 0.1
# Ray reports within this time that an actor on a live node has died.
_REPORT_SECONDS = 1
# By its defaults, Ray takes up to a minute to give up on a node that answers nothing.
_SILENCE_SECONDS = 90


class Fault(Enum):
    # The process can no longer use its GPU.
    DEVICE = auto()
    # The process group is broken, often because another rank has died.
    COLLECTIVE = auto()
    # The process can go on, unless it has left its peers in a collective.
    GPU_MEMORY = auto()


# torch raises most of these as a plain RuntimeError, so only the text tells them apart.
_MESSAGES = {
    Fault.GPU_MEMORY: r"(CUDA|HIP) out of memory",
    Fault.DEVICE: r"(CUDA( driver)?|cuDNN|HIP) error|Triton Error \[(CUDA|HIP)\]|CUDA_ERROR_|cudaError[A-Z]",
    Fault.COLLECTIVE: r"Dist(Backend|Network|Store)Error|NCCL (error|communicator)|gloo/transport/",
}


def fault_in(error: str) -> Fault | None:
    """Reads an error with its traceback. The indented lines are source code, and do not count."""
    return next(
        (fault for fault, text in _MESSAGES.items() if re.search(rf"(?m)^(?!\s).*({text})", error)), None
    )


def raised_by(error: str, actor_ids: Collection[str]) -> str | None:
    """The id of the innermost of these actors in a traceback, which may pass through several."""
    return next((each for each in re.findall(r"actor_id=(\w+)", error)[::-1] if each in actor_ids), None)


class RollCall(NamedTuple):
    # The first actor that was found dead, with its error.
    death: tuple[Any, RayActorError] | None
    # The actors that live and have not answered, since they work or hang.
    busy: Collection[Any] = ()


def call_roll(actors: Sequence[Any]) -> RollCall:
    """Calls every actor. When a rank dies, the first error often comes from a survivor's collective.

    An actor that hangs is as silent as one on a dead node. So if any is silent, its node is asked instead.
    """
    calls = {actor.__ray_ready__.remote(): actor for actor in actors}
    on_nodes: dict[str, Any] | None = None
    for waited in waiting.attempts(_SILENCE_SECONDS, _POLL_SECONDS):
        nodes_answer = on_nodes is not None and all(map(_has_succeeded, on_nodes.values()))
        for call in ray.wait(list(calls), num_returns=len(calls), timeout=0)[0]:
            actor = calls.pop(call)
            try:
                ray.get(call)
            except RayActorError as error:
                return RollCall((actor, error))
        if not calls:
            break
        if waited >= _REPORT_SECONDS and (on_nodes is None or nodes_answer):
            node_of = {actor.id: actor.node_id for actor in ray_state.live_actors()}
            nodes = {node_of.get(actor._actor_id.hex()) for actor in calls.values()}
            # If Ray no longer lists an actor, its call is about to fail.
            if nodes_answer and None not in nodes:
                break
            on_nodes = on_nodes or probes.start_free_ports(dict.fromkeys(filter(None, nodes), 1))
    return RollCall(None, list(calls.values()))


def _has_succeeded(reference: Any) -> bool:
    try:
        ray.get(reference, timeout=0)
    except RayError:
        return False
    return True
