"""Puts a config together from the files that its Hydra `defaults` name, as far as placement needs."""

import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rlplacement.api.errors import InvalidSpec
from rlplacement.api.parsing import described

_MAX_FILES = 200
_MAX_DEPTH = 16
_GROUP_REFERENCE = re.compile(r"\$\{([\w/]+)\}")


class ConfigFile(NamedTuple):
    data: Any
    # From a `# @package` line.
    package: str | None = None


@dataclass
class Composer:
    # Loads a file by a name such as `cluster/large`, from the first file's folder. None means no such file.
    load: Callable[[str], ConfigFile | None]
    # Whether a package can hold settings that a placement depends on. Only those are read, or missed.
    matters: Callable[[tuple[str, ...]], bool]
    # The option to take from a group in place of the one in `defaults`, as in `model_engine=megatron`.
    choices: dict[str, str | None] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    # The option that each group ended up with.
    _chosen: dict[str, Any] = field(default_factory=dict)
    _loaded: int = 0

    @classmethod
    def with_overrides(
        cls,
        load: Callable[[str], ConfigFile | None],
        overrides: Sequence[str],
        matters: Callable[[tuple[str, ...]], bool],
    ) -> "Composer":
        pairs = (word.lstrip("+").split("=", 1) for word in overrides if "=" in word)
        return cls(
            load, matters, {key: None if value == "null" else value.strip("'\"") for key, value in pairs}
        )

    def without_choices(self, overrides: Sequence[str]) -> list[str]:
        """The overrides that set values, once `compose` has used those that choose a group's option."""
        return [word for word in overrides if word.lstrip("+").partition("=")[0] not in self._chosen]

    def compose(self, data: Any, folder: str = "", package: tuple[str, ...] = (), depth: int = 0) -> Any:
        if not isinstance(data, dict) or "defaults" not in data:
            return _under(package, data)
        own = _under(package, {key: value for key, value in data.items() if key != "defaults"})
        defaults = data["defaults"] or []
        if not isinstance(defaults, list):
            raise InvalidSpec("defaults", f"expected a list, not {described(defaults)}")
        # An `override` entry chooses for a group that an included file names. The outermost choice wins.
        for entry in defaults:
            for key, option in entry.items() if isinstance(entry, dict) else ():
                if key.startswith("override ") and isinstance(option, str | None):
                    self.choices.setdefault(_group_key(key, folder), option)
        result: Any = {}
        for entry in defaults if "_self_" in defaults else [*defaults, "_self_"]:
            if entry == "_self_":
                result = merged(result, own)
            for name, place in self._files(entry, folder):
                result = merged(result, self._include(name, place, folder, package, depth))
        return result

    def _files(self, entry: object, folder: str) -> Iterator[tuple[str, str | None]]:
        """The names that an entry of `defaults` stands for, each with the package written after its @."""
        if isinstance(entry, str) and entry != "_self_":
            name, at, place = entry.partition("@")
            yield name, place if at else None
        for key, written in entry.items() if isinstance(entry, dict) else ():
            group_key = _group_key(key, folder)
            if key.startswith("override ") and group_key in self._chosen:
                continue
            options = self._chosen[group_key] = self.choices.get(group_key, written)
            group, at, place = key.removeprefix("override ").removeprefix("optional ").partition("@")
            for option in options if isinstance(options, list) else [options]:
                if option is not None:
                    name = _GROUP_REFERENCE.sub(lambda to: str(self._chosen.get(to[1], to[0])), str(option))
                    yield f"{group}/{name}", place if at else None

    def _include(
        self, name: str, place: str | None, folder: str, package: tuple[str, ...], depth: int
    ) -> Any:
        path = posixpath.normpath(name.lstrip("/") if name.startswith("/") else posixpath.join(folder, name))
        target = _package(package, posixpath.dirname(name).replace("/", ".") if place is None else place)
        if path.startswith("hydra/") or (place is not None and not self.matters(target)):
            return {}
        self._loaded += 1
        if depth > _MAX_DEPTH or self._loaded > _MAX_FILES:
            raise InvalidSpec("defaults", f"{path} includes itself, or too many files are included")
        file = self.load(path)
        if file is None:
            self.missing += [path] if self.matters(target) else []
            return {}
        if place is None and file.package not in (None, "_group_"):
            target = _package((), str(file.package))
        return self.compose(file.data, posixpath.dirname(path), target, depth + 1)


def merged(under: Any, over: Any) -> Any:
    if not isinstance(under, dict) or not isinstance(over, dict):
        return over
    return under | {key: merged(under.get(key), value) for key, value in over.items()}


def _group_key(key: str, folder: str) -> str:
    """A group as the command line names it."""
    return posixpath.join(folder, key.removeprefix("override ").removeprefix("optional ")).lstrip("/")


def _package(parent: tuple[str, ...], text: str) -> tuple[str, ...]:
    parts = [part for part in text.split(".") if part and part != "_here_"]
    return tuple(parts[1:]) if parts[:1] == ["_global_"] else (*parent, *parts)


def _under(package: tuple[str, ...], data: Any) -> Any:
    data = {} if data is None else data
    for key in reversed(package):
        data = {key: data}
    return data
