"""Reads NeMo-RL's configs. Their `defaults` are not Hydra's: each is the path of a config to inherit from."""

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from rlplacement.api.errors import InvalidSpec
from rlplacement.api.parsing import described
from rlplacement.importer import nemo_rl, unknown
from rlplacement.importer.hydra import merged
from rlplacement.importer.launch.inputs import Files, Launch, note_on_unknown_word, option
from rlplacement.importer.needs import Needs
from rlplacement.importer.overrides import is_override, overridden

_MAX_FILES = 100


def needs_of_configs(paths: Sequence[str], overrides: Sequence[str], files: Files) -> Needs:
    config: dict[str, Any] = {}
    for path in paths:
        config = _inherit(config, _load(path, files, count()))
    return nemo_rl.needs(overridden(config, overrides))


def needs_of_launch(launch: Launch, overrides: Sequence[str], files: Files) -> Needs:
    path = option(launch.arguments, "--config")
    if not (found := path and files.find(launch.absolute(path))):
        shown = unknown.without_marks(path or "NeMo-RL's default config", "...")
        raise InvalidSpec("--config", f"{shown} is not found; import the config itself, with the overrides")
    needs = needs_of_configs([found], [*filter(is_override, launch.arguments), *overrides], files)
    unread = [word for word in launch.arguments if word and not unknown.without_marks(word)]
    return replace(needs, notes=(*map(note_on_unknown_word, unread), *needs.notes))


def _load(path: str, files: Files, loaded: Iterator[int]) -> dict[str, Any]:
    if next(loaded) > _MAX_FILES:
        raise InvalidSpec("defaults", f"{path} includes itself, or too many files are included")
    data = files.config(path).data
    if not isinstance(data, dict):
        raise InvalidSpec(path, f"expected a config in YAML, not {described(data)}")
    parents = data.get("defaults") or []
    config: dict[str, Any] = {}
    for parent in parents if isinstance(parents, list) else [parents]:
        found = files.find(posixpath.join(posixpath.dirname(path), str(parent)), elsewhere=False)
        if found is None:
            raise InvalidSpec("defaults", f"{parent} is not found; import the config from where it is kept")
        config = _inherit(config, _load(found, files, loaded))
    return _inherit(config, {key: value for key, value in data.items() if key != "defaults"})


def _inherit(parent: dict[str, Any], child: dict[str, Any]) -> dict[str, Any]:
    """A section at the top that says `_override_: true` replaces its parent's, and is not merged with it."""
    config = dict(parent)
    for key, value in child.items():
        if isinstance(value, dict) and str(value.get("_override_")).lower() == "true":
            config[key] = {name: each for name, each in value.items() if name != "_override_"}
        else:
            config[key] = merged(config.get(key), value)
    return config
