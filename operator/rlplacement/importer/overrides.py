"""Hydra's command-line overrides: `a.b=1`, `+a.b=1`, `++a.b=1` and `~a.b`."""

import re
from collections.abc import Sequence
from typing import Any

from rlplacement.api.errors import InvalidSpec
from rlplacement.api.yaml_reader import Malformed, YamlReader
from rlplacement.importer.hydra import merged

_OVERRIDE = re.compile(r"\+{0,2}([A-Za-z_][\w./@-]*)=(.*)|~([A-Za-z_][\w./@-]*)(?:=.*)?", re.DOTALL)
_MAX_KEYS = 32


def is_override(word: str) -> bool:
    return bool(_OVERRIDE.fullmatch(word))


def overridden(config: Any, overrides: Sequence[str]) -> Any:
    for word in overrides:
        match = _OVERRIDE.fullmatch(word)
        if match is None or word.partition("=")[0].count(".") > _MAX_KEYS:
            raise InvalidSpec(word[:60], "expected an override such as trainer.nnodes=4")
        config = _with(config, (match[1] or match[3]).split("."), _value(match[2]) if match[1] else None)
    return config


def _with(section: Any, keys: Sequence[str], value: Any) -> Any:
    if not keys:
        return merged(section, value)
    key, *rest = keys
    if isinstance(section, list) and key.isdecimal():
        return [_with(each, rest, value) if at == int(key) else each for at, each in enumerate(section)]
    section = section if isinstance(section, dict) else {}
    return section | {key: _with(section.get(key), rest, value)}


def _value(text: str) -> Any:
    text = text.strip()
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1]
    if text.startswith(("{", "[")):
        # Hydra's mappings are YAML's, but for the space after each colon.
        spaced = re.sub(r"([{,]\s*\w+):(?=\S)", r"\1: ", text)
        try:
            return YamlReader(True, lambda mapping: mapping, lambda warning: None).read(spaced.encode())[0]
        except (Malformed, UnicodeError):
            return text
    return None if text.lower() == "null" else text
