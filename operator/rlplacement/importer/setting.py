"""A value in a framework's config, which knows its path and so can name it in an error."""

import math
import operator
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from rlplacement.api.errors import InvalidSpec
from rlplacement.api.fields import MAX_WORKERS
from rlplacement.api.parsing import described
from rlplacement.api.spelling import nearest, suggestion
from rlplacement.importer import unknown

# An interpolation with no other inside it.
_INNERMOST = re.compile(r"\$\{([^${}]*)\}")
_REFERENCE = re.compile(r"(\.*)([\w.\[\]-]+)")
# The resolvers that NeMo-RL registers.
_ARITHMETIC: dict[str, Callable[[float, float], float]] = {
    "add": operator.add,
    "mul": operator.mul,
    "div": operator.truediv,
    "max": max,
}
_MAX_REFERENCES = 32
_MAX_TEXT = 65_536


@dataclass(frozen=True)
class Converted:
    # Without `clusterRef`.
    spec: dict[str, Any]
    # What could not be carried over, or was assumed. Each starts with its path in the config.
    notes: tuple[str, ...]
    # Where a part of the spec came from, by its path in the spec.
    comments: Mapping[tuple[str | int, ...], str] = field(default_factory=dict)
    # The settings that ask for GPUs which the spec does not have.
    unplaced: tuple[str, ...] = ()


@dataclass(frozen=True)
class Setting:
    """OmegaConf's interpolations are followed. Numbers may be text, as YAML spells them."""

    root: Any
    keys: tuple[str | int, ...] = ()
    depth: int = 0
    # The section that supplies the fields which this one leaves out.
    under: "Setting | None" = None

    def __getitem__(self, key: str | int) -> "Setting":
        child = replace(self, keys=(*self.keys, key), under=None)
        return self.under[key] if self.under and not child.given else child

    def over(self, under: "Setting") -> "Setting":
        return replace(self, under=self.under.over(under) if self.under else under)

    @property
    def path(self) -> str:
        return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in self.keys).lstrip(".")

    @property
    def value(self) -> Any:
        if not self.keys:
            return self.root
        parent, key = Setting(self.root, self.keys[:-1], self.depth).value, self.keys[-1]
        if isinstance(parent, list):
            value = parent[int(key)] if str(key).isdecimal() and int(key) < len(parent) else None
        else:
            value = parent.get(key) if isinstance(parent, dict) else None
            if isinstance(parent, str) and unknown.cause(parent):
                return parent
        return self._resolved(value) if isinstance(value, str) and "${" in value else value

    @property
    def given(self) -> bool:
        return self.value is not None

    def mistake(self, problem: str) -> InvalidSpec:
        return InvalidSpec(self.path, problem)

    def text(self, default: str | None = None) -> str:
        value = default if self.value is None else self.value
        if value is None or value == "???":
            raise self.mistake("is required")
        if isinstance(value, dict | list):
            raise self.mistake(f"expected a single value, not {described(value)}")
        if cause := unknown.cause(str(value)):
            raise self.mistake(f"can't be known, as it depends on {cause}")
        return str(value).strip()

    def number(self, default: float | None = None) -> float:
        text = self.text(None if default is None else str(default))
        try:
            if math.isfinite(number := float(text)) and number >= 0:
                return number
        except ValueError:
            pass
        raise self.mistake(f"expected a number from 0 up, not {text[:40]!r}")

    def count(self, default: int | None = None) -> int:
        number = self.number(default)
        if not number.is_integer() or number > MAX_WORKERS:
            raise self.mistake(f"expected a whole number up to {MAX_WORKERS}, not {number:g}")
        return int(number)

    def choice(self, *choices: str) -> str:
        """Returns the value, which must be one of the choices. The first choice is the default."""
        if (text := self.text(choices[0]).lower()) not in choices:
            raise self.mistake(f"{text[:40]!r} is not a valid value; {suggestion(text, choices)}")
        return text

    def is_off(self) -> bool:
        return self.choice("true", "false", "yes", "no", "on", "off") in ("false", "no", "off")

    def is_on(self, default: bool = False) -> bool:
        return not self.is_off() if self.given else default

    def is_set(self) -> bool:
        """Like `given`, but raises if only running the script would tell."""
        return self.given and (isinstance(self.value, dict | list) or bool(self.text()))

    def fields(self) -> list[str]:
        if not isinstance(self.value, dict | None):
            raise self.mistake(f"expected a mapping, not {described(self.value)}")
        return list(self.value or ())

    def entries(self) -> list["Setting"]:
        """A list's entries. One mapping by itself counts as a list of one."""
        if isinstance(self.value, list):
            return [self[index] for index in range(len(self.value))]
        return [self] if self.fields() else []

    def notes_on_ignored(self, read: Collection[str]) -> list[str]:
        """Returns a note for each field that is not in `read`, and so is not carried over."""
        notes = []
        for key in self.fields():
            if key not in read:
                close = nearest(key, [name for name in read if name not in self.value])
                hint = f"; did you mean {close!r}?" if close else ": it has no counterpart in a placement"
                notes.append(f"{self[key].path} is not carried over{hint}")
        return notes

    def _resolved(self, text: str) -> Any:
        if self.depth >= _MAX_REFERENCES:
            raise self.mistake("its references go round in a circle")
        # Each reference in a text counts towards the depth limit, so that nesting can't expand exponentially.
        count = text.count("${")
        inner = Setting(self.root, self.keys, self.depth + (0 if count == 1 else 2 * count))
        resolved = text
        for _ in range(count):
            if whole := _INNERMOST.fullmatch(resolved):
                return inner._interpolated(whole[1], text)
            resolved = _INNERMOST.sub(
                lambda match: str(inner._interpolated(match[1], text))[:_MAX_TEXT], resolved, count=1
            )
        if "${" in resolved:
            raise self._only_at_run_time(text)
        return resolved

    def _interpolated(self, expression: str, text: str) -> Any:
        resolver, colon, rest = expression.strip().partition(":")
        first, comma, second = (part.strip() for part in rest.partition(","))
        if not colon and (target := self._target(resolver)):
            if (value := target.value) is None and not target._exists():
                raise self.mistake(f"${{{expression}}} refers to nothing in the files given")
            return value
        if resolver == "oc.select" and (target := self._target(first)):
            default = second.strip("'\"") if comma and second != "null" else None
            return target.value if target._exists() else default
        try:
            number = _ARITHMETIC[resolver](float(first), float(second))
        except (KeyError, ValueError, ZeroDivisionError):
            raise self._only_at_run_time(text) from None
        return int(number) if number.is_integer() else number

    def _target(self, reference: str) -> "Setting | None":
        if not (match := _REFERENCE.fullmatch(reference)):
            return None
        start = self.keys[: -len(match[1])] if match[1] else ()
        return Setting(self.root, (*start, *re.findall(r"[\w-]+", match[2])), self.depth + 1)

    def _exists(self) -> bool:
        parent = Setting(self.root, self.keys[:-1], self.depth).value
        return bool(self.keys) and isinstance(parent, dict) and self.keys[-1] in parent

    def _only_at_run_time(self, text: str) -> InvalidSpec:
        return self.mistake(f"{text[:60]!r} is worked out only when the job runs; write the value instead")
