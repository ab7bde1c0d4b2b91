"""Puts a config together from the files that its Hydra `defaults` name, as far as placement needs."""

import posixpath
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rlplacement.api.errors import InvalidSpec
from rlplacement.api.parsing import described

_MAX_FILES = 200
_MAX_DEPTH = 16


class ConfigFile(NamedTuple):
    data: Any
    # From a `# @package` line.
    package: str | None = None


@dataclass
class Composer:
    # Loads a file by a name such as `cluster/large`, from the first file's folder. None means no such file.
    load: Callable[[str], ConfigFile | None]
    missing: list[str] = field(default_factory=list)
    _loaded: int = 0

    def compose(self, data: Any, folder: str = "", package: tuple[str, ...] = (), depth: int = 0) -> Any:
        if not isinstance(data, dict) or "defaults" not in data:
            return _under(package, data)
        own = _under(package, {key: value for key, value in data.items() if key != "defaults"})
        defaults = data["defaults"] or []
        if not isinstance(defaults, list):
            raise InvalidSpec("defaults", f"expected a list, not {described(defaults)}")
        result: Any = {}
        for entry in defaults if "_self_" in defaults else [*defaults, "_self_"]:
            if entry == "_self_":
                result = merged(result, own)
            for name, place in _files(entry):
                result = merged(result, self._include(name, place, folder, package, depth))
        return result

    def _include(
        self, name: str, place: str | None, folder: str, package: tuple[str, ...], depth: int
    ) -> Any:
        path = posixpath.normpath(name.lstrip("/") if name.startswith("/") else posixpath.join(folder, name))
        target = _package(package, posixpath.dirname(name).replace("/", ".") if place is None else place)
        if path.startswith("hydra/") or (place is not None and not _affects_placement(target)):
            return {}
        self._loaded += 1
        if depth > _MAX_DEPTH or self._loaded > _MAX_FILES:
            raise InvalidSpec("defaults", f"{path} includes itself, or too many files are included")
        file = self.load(path)
        if file is None:
            self.missing += [path] if _affects_placement(target) else []
            return {}
        if place is None and file.package not in (None, "_group_"):
            target = _package((), str(file.package))
        return self.compose(file.data, posixpath.dirname(path), target, depth + 1)


def merged(under: Any, over: Any) -> Any:
    if not isinstance(under, dict) or not isinstance(over, dict):
        return over
    return under | {key: merged(under.get(key), value) for key, value in over.items()}


def _files(entry: object) -> Iterator[tuple[str, str | None]]:
    """The names that an entry of `defaults` stands for, each with the package written after its @."""
    if isinstance(entry, str) and entry != "_self_":
        name, at, place = entry.partition("@")
        yield name, place if at else None
    for key, options in entry.items() if isinstance(entry, dict) else ():
        group, at, place = key.removeprefix("override ").removeprefix("optional ").partition("@")
        for option in options if isinstance(options, list) else [options]:
            if option is not None:
                yield f"{group}/{option}", place if at else None


def _package(parent: tuple[str, ...], text: str) -> tuple[str, ...]:
    parts = [part for part in text.split(".") if part and part != "_here_"]
    return tuple(parts[1:]) if parts[:1] == ["_global_"] else (*parent, *parts)


def _affects_placement(package: tuple[str, ...]) -> bool:
    return package in ((), ("env",), ("buffer",), ("policy",)) or package[0] == "cluster"


def _under(package: tuple[str, ...], data: Any) -> Any:
    data = {} if data is None else data
    for key in reversed(package):
        data = {key: data}
    return data
