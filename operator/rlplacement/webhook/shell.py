"""Finds the simple commands of a shell script, and where each of their words lies.

Nothing is evaluated. Syntax that could hide where a word begins or ends raises `CannotRewrite`, because a
wrong guess would break a pod. `shlex` won't do: it keeps no positions and knows no substitutions.
"""

import re
from typing import NamedTuple

KEYWORDS = frozenset({"!", "{", "do", "elif", "else", "if", "then", "time", "until", "while"})

_MAX_NESTING = 16
_GAP = re.compile(r"(?:[ \t]+|\\\n|#[^\n]*)*")
_REDIRECTION = re.compile(r"(?:[0-9]*(?:<<<|<<|>>|[<>]&|<>|>\||[<>])|&>>?)")
_PLAIN = re.compile(r"[^ \t\n;&|()<>'\"\\$`*?\[{~]+")
_QUOTED_PLAIN = re.compile(r'[^"\\$`]+')
_OPEN_SUBSCRIPT = re.compile(r"\w+\[[^\]]*")
_SIMPLE_EXPANSION = re.compile(
    r"""
      \$\{ (?: [^{}()'"`\\$\n] | \$\w | \$\{\w+\} )* \}
    | \$\(\( [^()'"`\\]* \)\)
    | \$ (?! [{(\[\\'] )
    | ` [^`\\]* `
    """,
    re.VERBOSE,
)


class CannotRewrite(Exception):
    """What a command does can't be told from its text. The message says why."""


class Word(NamedTuple):
    start: int
    end: int
    source: str
    # What the command receives, up to the first expansion.
    known: str
    # There is no expansion, so `known` is all of it.
    literal: bool

    def equals(self, text: str) -> bool:
        return self.literal and self.known == text


def simple_commands(script: str) -> list[list[Word]]:
    """The words of each command, without redirections. Commands inside `$(...)` are not listed."""
    if "$$" in script:
        raise CannotRewrite("it has a $$, which Kubernetes may halve")
    return _Scanner(script).commands(depth=0)


class _Scanner:
    def __init__(self, text: str) -> None:
        self.text = text
        self.at = 0

    def commands(self, depth: int) -> list[list[Word]]:
        """Reads to the end of the text or, inside a substitution, to its closing bracket."""
        if depth > _MAX_NESTING:
            raise CannotRewrite("its substitutions nest too deeply")
        found: list[list[Word]] = [[]]
        subshells = 0
        while char := self._skip_gap():
            if redirection := self._take(_REDIRECTION):
                if redirection.lstrip("0123456789") == "<<":
                    raise CannotRewrite("it has a here-document")
                self._skip_gap()
                self._word(depth)  # The redirection's target is no argument of the command.
            elif char in "\n;&|()":
                if char == "(" and (
                    self._looking_at("((") or any(w.source not in KEYWORDS for w in found[-1])
                ):
                    raise CannotRewrite("it has a function, an array or arithmetic")
                self.at += 1
                subshells += (char == "(") - (char == ")")
                if depth and subshells < 0:
                    return found
                found.append([])
            else:
                found[-1].append(self._word(depth))
        if depth:
            raise CannotRewrite("a substitution is not closed")
        return [words for words in found if words]

    def _word(self, depth: int) -> Word:
        start = self.at
        # None stands for an expansion.
        pieces: list[str | None] = []
        while self.at < len(self.text) and self.text[self.at] not in " \t\n;&|()<>":
            pieces += self._unquoted_piece(depth)
        source = self.text[start : self.at]
        if not source or _OPEN_SUBSCRIPT.fullmatch(source) or (depth and source == "case"):
            raise CannotRewrite("it has a process substitution, a subscript or a nested case")
        leading = pieces[: pieces.index(None)] if None in pieces else pieces
        return Word(start, self.at, source, "".join(filter(None, leading)), None not in pieces)

    def _unquoted_piece(self, depth: int) -> list[str | None]:
        if plain := self._take(_PLAIN):
            return [plain]
        char = self.text[self.at]
        if char in "$`":
            self._skip_expansion(depth)
            return [None]
        self.at += 1
        if char == "\\":
            return [self._escaped()]
        if char == "'":
            return self._single_quoted()
        if char == '"':
            return self._double_quoted(depth)
        # A glob, a brace expansion or a tilde.
        return [None]

    def _single_quoted(self) -> list[str | None]:
        end = self.text.find("'", self.at)
        if end < 0:
            raise CannotRewrite("a quote is not closed")
        content, self.at = self.text[self.at : end], end + 1
        # Kubernetes expands $(NAME) whatever the quotes.
        before, reference, _ = content.partition("$(")
        return [before, None] if reference else [content]

    def _double_quoted(self, depth: int) -> list[str | None]:
        pieces: list[str | None] = []
        while not self._looking_at('"'):
            if self.at == len(self.text):
                raise CannotRewrite("a quote is not closed")
            if plain := self._take(_QUOTED_PLAIN):
                pieces.append(plain)
            elif self._looking_at("\\"):
                self.at += 1
                escaped = self._escaped()
                pieces.append(escaped if escaped in '$`"\\' else "\\" + escaped)
            else:
                self._skip_expansion(depth)
                pieces.append(None)
        self.at += 1
        return pieces

    def _escaped(self) -> str:
        # Kubernetes sees no escape in `\$(NAME)`.
        if self.at == len(self.text) or self._looking_at("$("):
            raise CannotRewrite("a backslash comes last, or before a Kubernetes variable")
        self.at += 1
        return self.text[self.at - 1].replace("\n", "")

    def _skip_expansion(self, depth: int) -> None:
        if self._take(_SIMPLE_EXPANSION):
            return
        if not self._looking_at("$(") or self._looking_at("$(("):
            raise CannotRewrite("it has an expansion that is not plain")
        self.at += 2
        self.commands(depth + 1)

    def _skip_gap(self) -> str:
        self._take(_GAP)
        return self.text[self.at : self.at + 1]

    def _looking_at(self, text: str) -> bool:
        return self.text.startswith(text, self.at)

    def _take(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self.text, self.at)
        if match is None:
            return ""
        self.at = match.end()
        return match[0]
