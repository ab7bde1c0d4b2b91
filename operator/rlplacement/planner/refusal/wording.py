"""Formats the numbers and lists in a refusal."""

from collections.abc import Iterable, Mapping

from rlplacement.api.spelling import counted
from rlplacement.planner.inputs.pools import STEPS
from rlplacement.planner.inputs.resources import Resource

_MOST_SHOWN = 10


def listed(words: Iterable[str], most: int = 64) -> str:
    *others, final = list(words) or ["none"]
    if len(others) >= most:
        others, final = others[:most], f"{len(others) + 1 - most} more"
    return f"{', '.join(others)} and {final}" if others else final


def number(resource: Resource, amount: int) -> str:
    if resource.kind == "memory":
        power = min(4, max(0, int(amount).bit_length() - 1) // 10)
        return f"{round(amount / 1024**power, 2):g}{('', 'Ki', 'Mi', 'Gi', 'Ti')[power]}"
    if resource.kind in ("cpu", "custom"):
        return f"{amount / STEPS:.4f}".rstrip("0").rstrip(".")
    return str(amount)


def quantity(resource: Resource, amount: int, adjective: str = "") -> str:
    """Formats an amount with its noun, such as "64 free GPUs" or "8Gi of memory"."""
    text, before = number(resource, amount), f"{adjective} " if adjective else ""
    if resource.kind in ("memory", "custom"):
        return f"{text} of {before}{resource.name or 'memory'}"
    noun = {"gpu": "GPU", "cpu": "CPU"}.get(resource.kind, "worker place")
    limit = " under maxWorkersPerHost" if resource.kind == "workers" else ""
    return f"{text} {before}{noun}{'' if text == '1' else 's'}{limit}"


def the_best(resource: Resource, amounts: Iterable[int], wanted: int = 0, enough: int | None = None) -> str:
    """Lists the largest amounts, one more than are `wanted`. If many are `enough`, it lists the next ones."""
    ranked = sorted(map(int, amounts), reverse=True)
    if not ranked:
        return "there is none"
    lead, count = "the best", min(max(3, wanted + 1), _MOST_SHOWN)
    if enough is not None and (plenty := sum(each >= enough for each in ranked)) >= _MOST_SHOWN:
        if plenty == len(ranked):
            return f"there are only {plenty}, and the best has {number(resource, ranked[0])}"
        lead, count, ranked = f"{plenty} have enough, and the next best", 3, ranked[plenty:]
    shown = [number(resource, each) for each in ranked[:count]]
    return f"{lead} {'has' if len(shown) == 1 else 'have'} {listed(shown)}"


def held_by_others(gpus: Mapping[str, int]) -> str:
    return held_by({f"RLPlacement {name}": count for name, count in gpus.items()})


def held_by(gpus: Mapping[str, int]) -> str:
    """Names those who hold GPUs, the largest first. It is empty if nobody does."""
    holders = sorted((-count, name) for name, count in gpus.items() if count)
    return listed([f"{name} holds {counted(-n, 'GPU')}" for n, name in holders], most=3) if holders else ""
