"""Merges variables and runtime environments."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

# Lists of directories, of which the first match wins.
PATH_LIKE = frozenset(
    {
        "CMAKE_PREFIX_PATH",
        "CPATH",
        "LD_LIBRARY_PATH",
        "LIBRARY_PATH",
        "PATH",
        "PKG_CONFIG_PATH",
        "PYTHONPATH",
    }
)


def join_paths(new: str, old: str) -> str:
    """New entries first, with no repeats. An empty entry would mean the working directory, so none stays."""
    return ":".join(dict.fromkeys(entry for entry in f"{new}:{old}".split(":") if entry))


def merge_runtime_envs(under: Mapping[str, Any], over: Mapping[str, Any] | None) -> dict[str, Any]:
    """Key by key, and `env_vars` name by name."""
    over = over or {}
    merged = {**under, **over}
    if variables := {**under.get("env_vars", {}), **(over.get("env_vars") or {})}:
        merged["env_vars"] = variables
    return merged


def wrapped_interpreter(command: Sequence[str], interpreter: str, placeholders: Mapping[str, object]) -> str:
    """The command with the interpreter after it. Ray hands this to a shell, so each word is quoted."""
    words = list(command)
    for name, value in placeholders.items():
        words = [word.replace(f"{{{name}}}", str(value)) for word in words]
    return f"{shlex.join(words)} {interpreter}"
