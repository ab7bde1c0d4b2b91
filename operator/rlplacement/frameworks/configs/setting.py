"""A value in a framework's config, which knows its path and so can name it in an error."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from rlplacement.api.errors import InvalidSpec
from rlplacement.api.fields import MAX_WORKERS
from rlplacement.api.parsing import described
from rlplacement.api.spelling import nearest, suggestion

_REFERENCE = re.compile(r"\$\{(\.*)([\w.\[\]-]+)\}")
_MAX_REFERENCES = 32
_MAX_TEXT = 65_536


@dataclass(frozen=True)
class Converted:
    # Without `clusterRef`.
    spec: dict[str, Any]
    # What could not be carried over, or was assumed. Each starts with its path in the config.
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Setting:
    """OmegaConf's `${a.b}` references are followed. Numbers may be text, as YAML spells them."""

    root: Any
    keys: tuple[str | int, ...] = ()
    depth: int = 0

    def __getitem__(self, key: str | int) -> "Setting":
        return Setting(self.root, (*self.keys, key), self.depth)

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
        for field in self.fields():
            if field not in read:
                close = nearest(field, [name for name in read if name not in self.value])
                hint = f"; did you mean {close!r}?" if close else ": it has no counterpart in a placement"
                notes.append(f"{self[field].path} is not carried over{hint}")
        return notes

    def _resolved(self, text: str) -> Any:
        if self.depth >= _MAX_REFERENCES:
            raise self.mistake("its references go round in a circle")
        if whole := _REFERENCE.fullmatch(text):
            return self._target(whole)
        # Each reference in a text counts towards the depth limit, so that nesting can't expand exponentially.
        inner = Setting(self.root, self.keys, self.depth + 2 * text.count("${"))
        resolved = _REFERENCE.sub(lambda match: str(inner._target(match))[:_MAX_TEXT], text)
        if "${" in resolved:
            raise self.mistake(f"{text[:60]!r} is worked out only when the job runs; write the value instead")
        return resolved

    def _target(self, reference: re.Match[str]) -> Any:
        dots, path = reference.groups()
        start = self.keys[: -len(dots)] if dots else ()
        value = Setting(self.root, (*start, *re.findall(r"[\w-]+", path)), self.depth + 1).value
        if value is None:
            raise self.mistake(f"{reference[0]} refers to nothing in the files given")
        return value
