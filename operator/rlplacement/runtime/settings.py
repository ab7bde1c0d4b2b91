"""The installation's settings, which the chart passes as environment variables."""

import json
import os
import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, get_type_hints

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, TypeAdapter

from rlplacement.topology.levels import DEFAULT_LEVELS, Level, check_levels
from rlplacement.topology.nodes import DEFAULT_GPU_RESOURCES
from rlplacement.topology.notices import Risk
from rlplacement.topology.risk import DEFAULT_PATTERNS, SignalPatterns
from rlplacement.version import __version__


@dataclass(frozen=True)
class Settings:
    pod_name: str = "rlplacement"
    pod_namespace: str = "default"
    levels: tuple[Level, ...] = DEFAULT_LEVELS
    gpu_resources: tuple[str, ...] = DEFAULT_GPU_RESOURCES
    # If this is empty, all namespaces are served.
    namespaces: tuple[str, ...] = ()
    excluded_namespaces: tuple[str, ...] = ()
    steering: bool = True
    sizing: bool = True
    log_level: str = "INFO"
    # Whether a RayJob or RayCluster gets the placement that its annotation asks for.
    annotated_placements: bool = True
    # How long the number of workers must stand still before we plan without the missing ones.
    settle_timeout_seconds: PositiveFloat = 120
    # How long groups may stay pending before they are rolled back.
    reserve_timeout_seconds: PositiveFloat = 120
    # How long a deleted placement waits for an unreachable cluster.
    release_timeout_seconds: PositiveFloat = 120
    poll_interval_seconds: PositiveFloat = 5
    # How much memory the processes that plan and that read large replies may use together.
    planning_memory_mib: PositiveInt = 1024
    risk_signals: SignalPatterns = DEFAULT_PATTERNS
    # How long GPUs must be missing from a node before that is no longer taken for a blip.
    missing_gpu_seconds: NonNegativeFloat = 60
    # No placement's `noticeSeconds` counts for more than this, so that no tenant can hold a node for long.
    max_notice_seconds: NonNegativeInt = 900
    # With `-n NAMESPACE`, this lets the controller read Ray's tokens there. It is empty if no role does.
    grant_tokens_command: str = ""
    chart_version: str = __version__

    @property
    def level_names(self) -> tuple[str, ...]:
        return tuple(level.name for level in self.levels)

    @property
    def scopes(self) -> tuple[str | None, ...]:
        """The namespaces to list one by one, as our rights end there; None stands for all at once."""
        return self.namespaces or (None,)

    def notice_length(self, notice_seconds: int) -> int:
        return min(notice_seconds, self.max_notice_seconds)

    def notice_deadline(self, risk: Risk, notice_seconds: int) -> float:
        """When a notice is up: evictions are no longer held, and groups move even if their actors run."""
        return min(risk.since + self.notice_length(notice_seconds), risk.ends_at)

    def serves(self, namespace: str) -> bool:
        return namespace not in self.excluded_namespaces and (
            not self.namespaces or namespace in self.namespaces
        )

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> "Settings":
        """Raises ValueError, naming the variable, for a value that makes no sense."""
        values: dict[str, Any] = {"pod_name": socket.gethostname()}
        for name, annotation in get_type_hints(cls, include_extras=True).items():
            variable = name.upper() if name.startswith("pod_") else f"RLPLACEMENT_{name.upper()}"
            if text := environment.get(variable):
                parse = _PARSERS.get(name) or TypeAdapter(annotation).validate_strings
                try:
                    values[name] = parse(text)
                except (ValueError, KeyError, TypeError) as error:
                    raise ValueError(f"{variable}={text!r} is not valid: {error}") from None
        return cls(**values)


_STRINGS = TypeAdapter(tuple[str, ...])


def _levels(text: str) -> tuple[Level, ...]:
    levels = tuple(
        Level(each["name"], _STRINGS.validate_python(each["nodeLabels"])) for each in json.loads(text)
    )
    check_levels(levels)
    return levels or DEFAULT_LEVELS


def _log_level(text: str) -> str:
    if text.upper() not in ("DEBUG", "INFO", "WARNING", "ERROR"):
        raise ValueError("expected debug, info, warning or error")
    return text.upper()


# A setting that is not listed here is read as the type of its field.
_PARSERS: dict[str, Callable[[str], object]] = {
    "levels": _levels,
    "gpu_resources": lambda text: _STRINGS.validate_json(text) or DEFAULT_GPU_RESOURCES,
    "namespaces": _STRINGS.validate_json,
    "excluded_namespaces": _STRINGS.validate_json,
    "log_level": _log_level,
    "risk_signals": TypeAdapter(SignalPatterns).validate_json,
}
