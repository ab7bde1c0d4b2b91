"""Builds plain data from the YAML parser's events.

PyYAML's own loader keeps the last of two equal keys, recurses, expands any alias, and holds a tree of
the whole file that is many times the size of the data.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import yaml

from rlplacement.api.yaml_dialect import NULLS, plain_value

MAX_DEPTH = 100
# These limit how far aliases may expand. One unit is one value, or 64 characters of text.
_BASE_EXPANSION = 200_000
_MAX_EXPANSION = 20_000_000
_EXPANSION_RATIO = 100
_TYPED_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("int", "float", "bool", "null")}
_COMMON_MISTAKES = {
    r"^ *\t": "indent with spaces, not tabs",
    r"^[^#]*\u00a0": "it has a no-break space; type a plain one",
    r"^ *```": "remove the Markdown fence",
    r"^ *//": "a comment starts with #, not //",
}
_MERGE = object()
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

Trim = Callable[[dict[str, Any]], dict[str, Any]]


class Malformed(ValueError):
    """Text that can't be read. The message starts with the place."""


class _Anchored(NamedTuple):
    value: object
    size: int
    height: int


@dataclass(slots=True)
class _OpenCollection:
    """A mapping or list whose end has not been seen."""

    items: Any
    anchor: str | None
    size_before: int
    height: int = 0
    # In a mapping, the key whose value comes next.
    key: object = None
    merged: set[str] | None = None


@dataclass
class YamlReader:
    # Set for files that are never given to `kubectl apply`. Plain scalars then stay text, so that the racks
    # 010 and 8 differ, and `<<` does not replace a key above it, as in the YAML standard.
    as_text: bool
    trim: Trim
    warn: Callable[[str], None]
    max_expansion: int = _MAX_EXPANSION
    _documents: list[Any] = field(default_factory=list)
    _stack: list[_OpenCollection] = field(default_factory=list)
    _anchors: dict[str, _Anchored] = field(default_factory=dict)
    _size: int = 0
    _expansion: int = 0

    def read(self, content: bytes) -> list[Any]:
        handlers: dict[type, Callable[[Any], None]] = {
            yaml.ScalarEvent: self._scalar,
            yaml.MappingStartEvent: self._start,
            yaml.SequenceStartEvent: self._start,
            yaml.MappingEndEvent: self._end,
            yaml.SequenceEndEvent: self._end,
            yaml.AliasEvent: self._alias,
            yaml.DocumentEndEvent: lambda _: self._anchors.clear(),
        }
        event: Any = None
        try:
            for event in iter(_Loader(content).get_event, None):
                if handler := handlers.get(type(event)):
                    handler(event)
        except yaml.MarkedYAMLError as error:
            raise Malformed(_syntax_error(error, content)) from None
        except yaml.reader.ReaderError as error:
            line = content.count(b"\n", 0, error.position) + 1
            raise Malformed(f"line {line}: not valid YAML: {error.reason}") from None
        except ValueError as error:
            raise Malformed(f"{self._place(event)}: {error}") from None
        return self._documents

    def _scalar(self, event: Any) -> None:
        text = event.value
        size = 1 + len(text) // 64
        self._size += size
        value = text
        if (event.tag is None and not event.style) or event.tag in _TYPED_TAGS:
            if text == "<<" and self._expects_key():
                value = _MERGE
            else:
                value = _text(text) if self.as_text else _typed(text)
        if event.anchor:
            self._anchors[event.anchor] = _Anchored(value, size, 0)
        self._add(value, event)

    def _start(self, event: Any) -> None:
        if len(self._stack) >= MAX_DEPTH:
            raise ValueError(f"nested more than {MAX_DEPTH} levels deep")
        self._anchors.pop(event.anchor, None)
        items: object = {} if type(event) is yaml.MappingStartEvent else []
        self._stack.append(_OpenCollection(items, event.anchor, self._size))
        self._size += 1

    def _end(self, event: Any) -> None:
        closed = self._stack.pop()
        value = self.trim(closed.items) if type(closed.items) is dict else closed.items
        if closed.anchor:
            self._anchors[closed.anchor] = _Anchored(
                value, self._size - closed.size_before, closed.height + 1
            )
        self._add(value, event, closed.height + 1)

    def _alias(self, event: Any) -> None:
        anchored = self._anchors.get(event.anchor)
        if anchored is None:
            raise ValueError(f"the alias *{event.anchor} has no complete anchor before it in this document")
        self._size += anchored.size
        self._expansion += anchored.size
        allowed = _BASE_EXPANSION + _EXPANSION_RATIO * (self._size - self._expansion)
        if self._expansion > min(allowed, self.max_expansion):
            raise ValueError("its aliases expand to too much data")
        if len(self._stack) + anchored.height > MAX_DEPTH:
            raise ValueError(f"nested more than {MAX_DEPTH} levels deep")
        self._add(anchored.value, event, anchored.height)

    def _add(self, value: Any, event: Any, height: int = 0) -> None:
        if not self._stack:
            self._documents.append(value)
            return
        top = self._stack[-1]
        if height > top.height:
            top.height = height
        if type(top.items) is list:
            top.items.append(value)
        elif top.key is None:
            top.key = value if type(value) is str else _key(value)
            if top.key in top.items:
                if not top.merged or top.key not in top.merged:
                    raise ValueError("duplicate key: it is already set in this mapping")
                top.merged.remove(top.key)
        else:
            if top.key is _MERGE:
                self._merge(top, value, event)
            else:
                top.items[top.key] = value
            top.key = None

    def _merge(self, target: _OpenCollection, sources: object, event: Any) -> None:
        merged: dict[str, Any] = {}
        for source in sources if isinstance(sources, list) else [sources]:
            if not isinstance(source, dict):
                raise ValueError("<< takes a mapping or a list of mappings")
            merged = source | merged
        written = target.items.keys() - (target.merged or ())
        for key in sorted(written & merged.keys()):
            if self.as_text:
                del merged[key]
            elif target.items[key] != merged[key]:
                self.warn(
                    f"{self._place(event)}: kubectl lets this << replace the {key!r} above it, and so do we; "
                    "move << to the top of the mapping to keep your value"
                )
        target.merged = merged.keys() - written | (target.merged or set())
        target.items.update(merged)

    def _expects_key(self) -> bool:
        return bool(self._stack) and type(self._stack[-1].items) is dict and self._stack[-1].key is None

    def _place(self, event: Any) -> str:
        path = "".join(
            f"[{len(each.items)}]" if type(each.items) is list else f".{each.key}"
            for each in self._stack[:12]
            if type(each.items) is list or type(each.key) is str
        )
        line = f"line {event.start_mark.line + 1}" if event else "line 1"
        return f"{line}: {path.lstrip('.')[:200]}" if path else line


# These are cached, so that the keys and values which every node repeats are stored once.
_typed = lru_cache(maxsize=4096)(plain_value)


@lru_cache(maxsize=4096)
def _text(text: str) -> str | None:
    return None if text in NULLS else text


def _key(value: object) -> object:
    if value is None or isinstance(value, dict | list):
        raise ValueError("a key must be text; an unrendered {{ template }} gives this too")
    return value if value is _MERGE else json.dumps(value)


def _syntax_error(error: yaml.MarkedYAMLError, content: bytes) -> str:
    mark = error.problem_mark or error.context_mark
    last = mark.line if mark else 0
    lines = content.split(b"\n", last + 1)[: last + 1]
    # The parser often fails one line after the cause, or much later if the cause is in the first line.
    for number in (len(lines), max(1, len(lines) - 1), 1):
        for pattern, cause in _COMMON_MISTAKES.items():
            if re.search(pattern, lines[number - 1][:1000].decode(errors="replace")):
                return f"line {number}: not valid YAML: {cause}"
    return f"line {last + 1}: not valid YAML: {error.problem} {error.context or ''}".strip()
