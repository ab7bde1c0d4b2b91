"""Reads slime's command line."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rlplacement.api.errors import InvalidSpec
from rlplacement.importer import slime, unknown
from rlplacement.importer.launch.inputs import POOL_SIZE, Files, Launch, note_on_unknown_word
from rlplacement.importer.needs import Needs

# The flags that the rule reads and that take no value, so that a word after one is no value of it.
_SWITCHES = ("colocate", "debug_train_only", "debug_rollout_only", "rollout_external", "use_tp_pp_dp_mapping")
# A default for these is a guess if arguments that might set them can't be read.
_ESSENTIAL = ("actor_num_nodes", "actor_num_gpus_per_node")
_KNOWN_POOL = re.compile(r"((actor|critic)_)?num_(nodes|gpus_per_node)|rollout_num_gpus|sglang_.*")


def needs_of_launch(launch: Launch, overrides: Sequence[str], files: Files) -> Needs:
    if overrides and not overrides[0].startswith("--"):
        raise InvalidSpec(overrides[0][:60], "slime takes flags; write them after --, as in -- --colocate")
    arguments, unread = _parsed([*launch.arguments, *overrides])
    if hiding := [word for word in unread if launch.hides_settings(word)]:
        arguments = dict.fromkeys(_ESSENTIAL, hiding[0]) | arguments

    def load(path: str) -> Any:
        path = launch.absolute(path)
        if (written := launch.command.files.get(path)) is not None:
            # YAML does not take the NUL of a mark, and any size that holds one is refused as no number.
            return files.config("a here-document", unknown.without_marks(written, "unknown")).data
        found = files.find(path)
        return found and files.config(found).data

    needs = slime.needs(arguments, load, trust_node_size=True)
    pools = [name for name, value in arguments.items() if POOL_SIZE.search(name) and value != "0"]
    unplaced = tuple(f"--{name.replace('_', '-')}" for name in pools if not _KNOWN_POOL.fullmatch(name))
    return replace(needs, notes=(*map(note_on_unknown_word, unread), *needs.notes), unplaced=unplaced)


def _parsed(words: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Each flag's value, by the name that `argparse` gives it, and the unknown words that are no value."""
    arguments: dict[str, str] = {}
    unread = []
    waiting, doubt = None, ""
    for word in words:
        cause = unknown.cause(word)
        if word.startswith("--"):
            flag, equals, value = word[2:].partition("=")
            name = unknown.without_marks(flag).replace("-", "_")
            # A flag that only one branch of the script adds makes its value unknown.
            doubt = unknown.mark(cause) if cause and unknown.cause(flag) else ""
            arguments[name] = (value if equals else "true") + doubt
            waiting = None if equals or name in _SWITCHES else name
        elif waiting:
            arguments[waiting], waiting = word + doubt, None
            unread += [word] * ("[@]" in (cause or ""))
        elif cause and not unknown.without_marks(word) and "`seq " not in cause:
            unread.append(word)
    return arguments, unread
