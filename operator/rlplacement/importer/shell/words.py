"""Turns the text of a command into its words: quotes, variables, substitutions and splitting."""

import glob
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

from rlplacement.api.errors import InvalidSpec
from rlplacement.importer import unknown
from rlplacement.importer.shell import conditions, syntax
from rlplacement.importer.shell.state import ARGUMENTS, Value, elements

MAX_TEXT = 2**18
# Each prefix or suffix is tried in turn, so patterns are applied only to short texts.
_MAX_PATTERN_SUBJECT = 1000

_NAME = re.compile(r"[A-Za-z_]\w*|[0-9@*#?$!-]", re.ASCII)
_PARAMETER = re.compile(
    r"([#!]?)([A-Za-z_]\w*|[0-9]{1,4}|[@*#?$!-])(?:\[([^]]*)\])?(.*)", re.ASCII | re.DOTALL
)
_OPERATOR = re.compile(r"(:?[-=+?]|##?|%%?|//?|,,|\^\^|:|)(.*)", re.DOTALL)
_PLAIN = re.compile(r"""[^\s\\'"$`]+""")
_BRACKETS = re.compile(r"""\\.|\$\{|[}()"']""", re.DOTALL)


class _Piece(NamedTuple):
    text: str
    # A `loose` text is split at white space. A `break` ends a word, as between an array's elements.
    kind: Literal["quoted", "plain", "loose", "break"]


# The operand of `${NAME:-"a b"}` stays in pieces, since its own quotes hold.
_Expanded = Value | list[_Piece]


@dataclass
class Words:
    """Expands text that stands at one place of a script."""

    at: syntax.Node
    lookup: Callable[[str], Value | None]
    assign: Callable[[str, Value], None]
    # Returns what the commands in a node print.
    capture: Callable[[syntax.Node], str]
    # In a condition, a variable that is not set is a switch that is off. Elsewhere it is a missing value.
    unset_is_empty: bool = False

    def split(self, text: str) -> list[str]:
        return _words(self._pieces(text), str)

    def joined(self, text: str, *, quoted: bool = False) -> str:
        """One word, as on the right of an assignment. `quoted` is for the body of a here-document."""
        return "".join(piece.text for piece in self._pieces(text, quoted=quoted))

    def pattern(self, text: str) -> str:
        pieces = self._pieces(text)
        return "".join(glob.escape(each.text) if each.kind == "quoted" else each.text for each in pieces)

    def operands(self, text: str) -> list[str]:
        """The words within `[[ ]]`, which are not split. The right side of a comparison is a pattern."""
        if "$(" not in text:
            text = re.sub(r"(?<=\s)\(|\)(?=\s)", r" \g<0> ", text)
        pieces = [
            each._replace(kind="plain") if each.kind == "loose" else each for each in self._pieces(text)
        ]
        words, patterns = _words(iter(pieces), str), _words(iter(pieces), glob.escape)
        compared = [False, *(word in ("=", "==", "!=") for word in words)]
        return [patterns[at] if compared[at] else word for at, word in enumerate(words)]

    def number(self, expression: str) -> str:
        def value(name: re.Match[str]) -> str:
            text = "".join(elements(self.lookup(name[0]))[:1]) or unknown.mark(self._unset(name[0]))
            return f"({text})"

        text = self.joined(expression.replace('"', ""), quoted=True)
        if not unknown.cause(text):
            text = re.sub(r"\b[A-Za-z_]\w*", value, text)
        return conditions.calculated(text, self.at.place)

    def _pieces(self, text: str, *, quoted: bool = False, in_braces: bool = False) -> Iterator[_Piece]:
        outer, position, length, opened = quoted, 0, 0, 0
        while position < len(text):
            letter, pieces, end = text[position], [], position + 1
            if letter == '"' and (in_braces or not outer):
                # A pair of quotes makes a word even if it is empty, unless it holds only an empty array.
                if quoted != outer and not re.fullmatch(r"\$@|\$\{(@|\w+\[@\]).*\}", text[opened:position]):
                    pieces = [_Piece("", "quoted")]
                quoted, opened = quoted == outer or outer, end
            elif letter in "$`":
                value, end = self._expansion(text, position, quoted)
                pieces = value if isinstance(value, list) else _as_pieces(value, quoted)
            else:
                pieces, end = _literal(text, position, quoted, comments=not in_braces)
            length += sum(len(piece.text) for piece in pieces)
            if length > MAX_TEXT:
                raise InvalidSpec(self.at.place, f"expands to more than {MAX_TEXT:,} characters")
            yield from pieces
            position = end

    def _expansion(self, text: str, start: int, quoted: bool) -> tuple[_Expanded, int]:
        """The value of the expansion that starts here, and where it ends."""
        if text[start] == "`":
            end = text.find("`", start + 1) + 1 or len(text)
            return self.capture(syntax.parse(text[start + 1 : end - 1], within=self.at)), end
        if text.startswith("$((", start):
            end = self._closing(text, start + 2, ")")
            return self.number(text[start + 3 : end - 2]), end
        if text.startswith("$(", start):
            node = syntax.leading_substitution(text[start:], self.at)
            return self.capture(node), start + len(node.text)
        if text.startswith("${", start):
            end = self._closing(text, start + 2, "}")
            return self._parameter(text[start + 2 : end - 1], quoted), end
        if name := _NAME.match(text, start + 1):
            return self._parameter(name[0], quoted), name.end()
        return "$", start + 1

    def _closing(self, text: str, start: int, bracket: str) -> int:
        waiting = [bracket]
        for found in _BRACKETS.finditer(text, start):
            if found[0] == waiting[-1]:
                waiting.pop()
            elif waiting[-1] == "'":
                continue
            elif found[0] in ("${", '"') or (found[0], waiting[-1]) in (("'", "}"), ("(", ")")):
                waiting.append({"${": "}", "(": ")"}.get(found[0], found[0]))
            if not waiting:
                return found.end()
        raise self.at.unreadable()

    def _parameter(self, text: str, quoted: bool) -> _Expanded:
        not_followed = unknown.mark(f"${{{text[:40]}}} on {self.at.place}")
        if not (match := _PARAMETER.fullmatch(text)):
            return not_followed
        prefix, name, index, rest = match.groups()
        if prefix == "!":
            name = "".join(elements(self.lookup(name)))
            if index or not re.fullmatch(r"\w+", name):
                return not_followed
        value = self._value(name, index)
        if prefix == "#":
            cause = unknown.cause("".join(elements(value)))
            return unknown.mark(cause) if cause else str(len(value or ""))
        operation = _OPERATOR.fullmatch(rest)
        assert operation is not None
        operator, operand = operation.groups()
        if operator[-1:] in ("-", "=", "+", "?"):
            return self._defaulted(name, value, operator, operand, quoted)
        if value is None:
            shown = f"{{{name}[@]}}" if index in ("@", "*") else name
            return "" if self.unset_is_empty else unknown.mark(self._unset(shown))
        if not rest:
            return " ".join(value) if quoted and "*" in (name, index) else value
        if cause := unknown.cause("".join(value)):
            return unknown.mark(cause)
        # In a slice of the arguments, number 0 is the script's name.
        edited = self._edited(("", *value) if name == ARGUMENTS else value, operator, operand)
        return not_followed if edited is None else edited

    def _value(self, name: str, index: str | None) -> Value | None:
        if name in ("@", "*", "#") or (name.isdecimal() and name != "0"):
            arguments = elements(self.lookup(ARGUMENTS))
            if name.isdecimal():
                return arguments[int(name) - 1] if int(name) <= len(arguments) else None
            return str(len(arguments)) if name == "#" else arguments
        if name in ("?", "$", "!", "-", "RANDOM"):
            return unknown.mark(f"${name} on {self.at.place}")
        value = self.lookup(name)
        if value is None or index in ("@", "*"):
            return value and elements(value)
        position = self.number(index) if index else "0"
        items = elements(value)
        # An unknown element may stand for any number of them.
        if position != "0" and (cause := unknown.cause("".join((*items, position)))):
            return unknown.mark(cause)
        return items[int(position)] if -len(items) <= int(position) < len(items) else None

    def _defaulted(
        self, name: str, value: Value | None, operator: str, operand: str, quoted: bool
    ) -> _Expanded:
        def other() -> list[_Piece]:
            return list(self._pieces(operand, quoted=quoted, in_braces=True))

        missing = value is None or value == () or (value == "" and operator[0] == ":")
        if operator[-1] == "+":
            if isinstance(value, str) and (cause := unknown.cause(value)):
                return " ".join(word + unknown.mark(cause) for word in _words(iter(other()), str))
            return () if missing else other()
        if value is not None and not missing:
            return value
        if operator[-1] == "-":
            return other()
        text = "".join(piece.text for piece in other())
        self.assign(name, result := unknown.mark(self._unset(name)) if operator[-1] == "?" else text)
        return result

    def _edited(self, value: Value, operator: str, operand: str) -> Value | None:
        if operator == ":":
            bounds = [self.number(each) for each in operand.split(":")]
            if not all(each.isdecimal() for each in bounds):
                return None
            return value[int(bounds[0]) :][: int(bounds[1]) if bounds[1:] else None]
        if not isinstance(value, str) or not operator:
            return None
        if operator in (",,", "^^"):
            return value.lower() if operator == ",," else value.upper()
        old, _, new = operand.partition("/") if operator[0] == "/" else (operand, "", "")
        pattern = self.pattern(old)
        if unknown.cause(pattern) or len(value) > _MAX_PATTERN_SUBJECT:
            return None
        if operator[0] == "/":
            if not pattern or re.search(r"[*?[\\]|^[#%]", old):
                return None
            return value.replace(pattern, self.joined(new), -1 if operator == "//" else 1)
        cuts = range(len(value) + 1)[:: -1 if operator in ("##", "%") else 1]
        if operator[0] == "#":
            return next((value[cut:] for cut in cuts if fnmatchcase(value[:cut], pattern)), value)
        return next((value[:cut] for cut in cuts if fnmatchcase(value[cut:], pattern)), value)

    @staticmethod
    def _unset(name: str) -> str:
        return f"${name}, which is not set"


def _as_pieces(value: Value, quoted: bool) -> list[_Piece]:
    pieces = []
    for element in elements(value):
        pieces += [_Piece(" ", "break"), _Piece(element, "quoted" if quoted else "loose")]
    return pieces[1:]


def _literal(text: str, position: int, quoted: bool, *, comments: bool) -> tuple[list[_Piece], int]:
    """The piece that starts here, which is no expansion, and where it ends."""
    letter, following = text[position], text[position + 1 : position + 2]
    if letter == "\\":
        escapes = not quoted or following in '$`"\\'
        pieces = [] if following == "\n" else [_Piece(following if escapes else letter + following, "quoted")]
        return pieces, position + 2
    if letter == "'" and not quoted:
        end = text.find("'", position + 1) + 1 or len(text) + 1
        return [_Piece(text[position + 1 : end - 1], "quoted")], end
    if letter == "#" and comments and not quoted and text[position - 1 : position].isspace():
        return [], text.find("\n", position) + 1 or len(text)
    end = plain.end() if (plain := _PLAIN.match(text, position)) else position + 1
    return [_Piece(text[position:end], "quoted" if quoted else "break" if letter.isspace() else "plain")], end


def _words(pieces: Iterator[_Piece], quote: Callable[[str], str]) -> list[str]:
    words: list[list[str]] = [[]]
    for text, kind in pieces:
        if kind == "break":
            words.append([])
        elif kind == "loose":
            first, *rest = re.split(r"\s+", text)
            words[-1] += [first] * bool(first)
            words += [[each] * bool(each) for each in rest]
        else:
            words[-1].append(quote(text) if kind == "quoted" else text)
    return ["".join(word) for word in words if word]
