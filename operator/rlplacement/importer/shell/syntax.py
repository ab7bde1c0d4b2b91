"""Parses bash with tree-sitter.

Its grammar is reliable for statements, but rejects valid words such as `${a:-[1]}` and `${a:-$(((b) * 2))}`.
So it parses a copy in which those are blanked out, and `words` reads them from the original text.
"""

import re
from dataclasses import dataclass
from functools import cached_property

import tree_sitter
import tree_sitter_bash

from rlplacement.api.errors import InvalidSpec

_PARSER = tree_sitter.Parser(tree_sitter.Language(tree_sitter_bash.language()))
_INNERMOST_EXPANSION = re.compile(rb"\$\{(?:[^{}\n]|(?<!\$)\{[^{}\n]*\})*\}")
_ARITHMETIC = re.compile(rb"\$\(\((?:[^()\n]|\((?:[^()\n]|\([^()\n]*\))*\))*\)\)")
# The usual way to put a comment among continued lines.
_INLINE_COMMENT = re.compile(r"`\s*#[^`\n]*`")
_MAX_NESTING = 8


@dataclass(frozen=True)
class Source:
    name: str
    content: bytes
    # For text within another source, such as the argument of `eval`, the line on which it stands there.
    line: int | None = None


@dataclass(frozen=True)
class Node:
    source: Source
    parsed: tree_sitter.Node

    @property
    def type(self) -> str:
        return self.parsed.type

    @property
    def text(self) -> str:
        return self.text_until(self)

    @property
    def line(self) -> int:
        return self.source.line or self.parsed.start_point[0] + 1

    @property
    def place(self) -> str:
        return f"line {self.line}" + (f" of {self.source.name}" if self.source.name else "")

    @cached_property
    def children(self) -> list["Node"]:
        """Keywords and operators are included, and comments are not."""
        return [Node(self.source, child) for child in self.parsed.children if child.type != "comment"]

    @property
    def parts(self) -> list["Node"]:
        return [child for child in self.children if child.parsed.is_named]

    def fields(self, name: str) -> list["Node"]:
        found = self.parsed.children_by_field_name(name)
        return [Node(self.source, child) for child in found if child.is_named]

    def text_until(self, last: "Node") -> str:
        return self.source.content[self.parsed.start_byte : last.parsed.end_byte].decode(errors="replace")

    def unreadable(self) -> InvalidSpec:
        return InvalidSpec(self.place, f"can't be read as bash: {self.text.strip()[:60]!r}")


def parse(text: str, name: str = "", *, within: Node | None = None) -> Node:
    text = _INLINE_COMMENT.sub("", text.replace("\r\n", "\n"))
    # bash lets the last line end in a backslash, and the grammar does not.
    content = (text.rstrip().removesuffix("\\") + "\n").encode(errors="replace")
    blanked = _ARITHMETIC.sub(_blank, content.replace(b"\0", b"_").replace(b"\1", b"_"))
    for _ in range(_MAX_NESTING):
        blanked = _INNERMOST_EXPANSION.sub(_blank, blanked)
    source = Source(within.source.name, content, within.line) if within else Source(name, content)
    return Node(source, _PARSER.parse(blanked).root_node)


def leading_substitution(text: str, within: Node) -> Node:
    """The `$(...)` with which the text starts. Only a parser can tell which parenthesis ends it."""
    node = parse(text, within=within)
    while node.type != "command_substitution":
        if not node.parts:
            raise within.unreadable()
        node = node.parts[0]
    return node


def _blank(match: re.Match[bytes]) -> bytes:
    return b"$" + b"x" * (len(match[0]) - 1)
