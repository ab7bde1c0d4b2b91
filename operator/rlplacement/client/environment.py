"""Merges variables and runtime environments."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

# These variables hold lists of directories, which are searched in order.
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
    """Puts new entries first. Drops repeats, and empty entries, which would mean the working directory."""
    return ":".join(dict.fromkeys(entry for entry in f"{new}:{old}".split(":") if entry))


def merge_runtime_envs(under: Mapping[str, Any], over: Mapping[str, Any] | None) -> dict[str, Any]:
    """Keys of `over` replace those of `under`, except `env_vars`, which is merged variable by variable."""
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
