"""A command that starts a framework, and the files that it may refer to."""

import posixpath
import re
from dataclasses import dataclass
from typing import Protocol

from rlplacement.importer import unknown
from rlplacement.importer.hydra import ConfigFile
from rlplacement.importer.shell.commands import Command

# Forks and recipes ask for GPUs of their own with such settings.
POOL_SIZE = re.compile(r"(nnodes|num_nodes|gpus|gpus_per_node)$")


class Files(Protocol):
    def find(self, path: str, *, elsewhere: bool = True) -> str | None:
        """Where the file is. A script's paths are the cluster's, so here it may be `elsewhere`."""

    def text(self, path: str) -> str: ...

    def config(self, path: str, text: str | None = None) -> ConfigFile:
        """Parses the text, or else the file."""


@dataclass(frozen=True)
class Launch:
    framework: str
    command: Command
    # The position of the Python module or file among the command's words.
    position: int
    # Whether a variable that is not set may come from a file that could not be read.
    misses_a_file: bool

    @property
    def entry(self) -> str:
        return self.command.words[self.position]

    @property
    def arguments(self) -> tuple[str, ...]:
        return self.command.words[self.position + 1 :]

    def absolute(self, path: str) -> str:
        return posixpath.normpath(posixpath.join(self.command.folder, path))

    def hides_settings(self, word: str) -> bool:
        """Whether an unknown word is more than a variable that is left empty."""
        return self.misses_a_file or not all(each.endswith("is not set") for each in unknown.causes(word))


def option(words: tuple[str, ...], *names: str) -> str | None:
    """The last value of an option, which may be written as `--name value` or as `--name=value`."""
    values = []
    for word, following in zip(words, (*words[1:], ""), strict=False):
        name, equals, value = word.partition("=")
        if unknown.without_marks(name) in names:
            values.append(value if equals else following)
    return values[-1] if values else None


def note_on_unknown_word(word: str) -> str:
    return f"some arguments depend on {unknown.cause(word)}; any sizes among them are left out"
