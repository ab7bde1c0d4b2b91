"""Follows a script's statements: lists, assignments, branches, loops and functions."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Literal

from rlplacement.api.errors import InvalidSpec
from rlplacement.importer import unknown
from rlplacement.importer.shell import conditions
from rlplacement.importer.shell.state import State, Value, elements, merged
from rlplacement.importer.shell.syntax import Node
from rlplacement.importer.shell.words import MAX_TEXT, Words

# Whether a statement succeeds. None means that only running it would tell.
Status = bool | None
# Where a variable that is not set counts as empty, and not as unknown: in conditions and in
# `${NAME:-default}`, only in the latter, or nowhere.
Unset = Literal["switch", "default", "unknown"]

MAX_STEPS = 20_000
_MAX_PASSES = 256
# After two passes that may or may not happen, the variables that a loop changes have all become unknown.
_UNKNOWN_PASSES = 2
_ARITHMETIC_ASSIGNMENT = re.compile(r"(\w+)\s*(?:\+\+|--|[-+*/%]?=(?!=))|(?:\+\+|--)(\w+)")


class Statements:
    def __init__(self, state: State, run_command: Callable[[Node], Status], unset: Unset) -> None:
        self.state = state
        self.functions: dict[str, Node] = {}
        # For `return`, `break` and `continue`: the states of the paths that have jumped, innermost last.
        self.jumps: dict[str, list[list[State]]] = {"return": [], "break": [], "continue": []}
        # For each function that is running, the earlier values of its local variables.
        self.shadowed: list[dict[str, Value | None]] = []
        # The variables that the latest condition found empty, which a failing guard asks the user to set.
        self.found_empty: list[str] = []
        # How many of the enclosing conditions are unknown.
        self.doubts = 0
        self.export_all = False
        # What a command would read from a pipe or a here-document.
        self.input: str | None = None
        self._run_command = run_command
        self._unset = unset
        self._steps = 0
        self._cause = "a condition"

    def words(self, node: Node, *, condition: bool = False) -> Words:
        if condition:
            self.found_empty = []
        is_empty = condition and self._unset == "switch"
        return Words(node, partial(self._lookup, condition), self.assign, self.capture, is_empty)

    def _lookup(self, in_condition: bool, name: str) -> Value | None:
        value = self.state.variables.get(name)
        if value is None and self._unset == "unknown":
            return unknown.mark(f"${name}, which is not set")
        if in_condition and value in (None, ""):
            self.found_empty.append(name)
        return value

    def assign(self, name: str, value: Value | None) -> None:
        if value is None:
            self.state.variables.pop(name, None)
            return
        if sum(len(each) + 1 for each in elements(value)) > MAX_TEXT:
            raise InvalidSpec(f"${name}", f"grows to more than {MAX_TEXT:,} characters")
        self.state.variables[name] = value
        if self.export_all:
            self.state.exported |= {name}

    def run(self, node: Node) -> Status:
        self._steps += 1
        if self._steps > MAX_STEPS:
            raise InvalidSpec(node.place, f"the script takes more than {MAX_STEPS:,} steps to follow")
        if node.type == "ERROR" or any(each.parsed.is_missing for each in node.children):
            raise node.unreadable()
        if node.type in ("command", "redirected_statement", "declaration_command", "unset_command"):
            return self._run_command(node)
        if node.type == "variable_assignment":
            return self.run_assignment(node)
        if node.text.startswith("(("):
            return self._arithmetic(node, node.text[2:-2])
        compound: Callable[[Node], Status] | None = getattr(self, f"_on_{node.type}", None)
        return compound(node) if compound else self.run_all(node.parts)

    def run_all(self, nodes: Sequence[Node]) -> Status:
        status: Status = True
        for node in nodes:
            if self.state.running:
                status = self.run(node)
        return status

    def run_assignment(self, node: Node) -> Status:
        name, _, text = node.text.partition("=")
        name, appends = name.removesuffix("+"), name.endswith("+")
        value: Value
        if "[" in name or re.match(r"\(\s*\[[^]]*\]=", text):
            name, appends = name.partition("[")[0], False
            value = unknown.mark(f"the assignment by index on {node.place}")
        else:
            words = self.words(node)
            value = tuple(words.split(" " + text[1:-1])) if text.startswith("(") else words.joined(text)
        old = self.state.variables.get(name) if appends else None
        if isinstance(value, tuple):
            value = (*elements(old), *value)
        elif old:
            value = old + value if isinstance(old, str) else (old[0] + value, *old[1:])
        self.assign(name, value)
        return None if "$(" in text else True

    def capture(self, node: Node) -> str:
        with self.subshell():
            self.state.output = ""
            self.run_all(node.parts)
            return self.state.output.rstrip("\n")

    @contextmanager
    def subshell(self) -> Iterator[None]:
        outer, jumps, shadowed, found_empty = self.state, self.jumps, self.shadowed, self.found_empty
        self.state, self.jumps, self.shadowed = outer.copy(), {kind: [] for kind in jumps}, []
        try:
            yield
        finally:
            outer.files = self.state.files
            self.state, self.jumps, self.shadowed, self.found_empty = outer, jumps, shadowed, found_empty

    @contextmanager
    def reading(self, text: str | None) -> Iterator[None]:
        outer, self.input = self.input, text
        try:
            yield
        finally:
            self.input = outer

    @contextmanager
    def target_of(self, jump: str) -> Iterator[list[State]]:
        """The paths that make this jump within the block join the others at its end."""
        self.jumps[jump].append([])
        yield self.jumps[jump][-1]
        self.state = merged([self.state, *self.jumps[jump].pop()], self._cause)

    def jump(self, kind: str) -> None:
        if self.jumps[kind]:
            self.jumps[kind][-1].append(self.state.copy())
            self.state.running = False

    def branch(
        self, status: Status, at: Node, then: Callable[[], Status], other: Callable[[], Status]
    ) -> Status:
        if status is not None:
            return then() if status else other()
        cause = self._doubt(at)
        before = self.state.copy()
        self.doubts += 1
        first = then()
        after, self.state = self.state, before
        second = other()
        self.doubts -= 1
        self.state = merged([after, self.state], cause)
        return first if first == second else None

    def _doubt(self, condition: Node) -> str:
        """Names what a condition depends on: an unknown variable if it reads one, or else the condition."""
        names = re.findall(r"\$\{?(\w+)", condition.text)
        values = [each for name in names for each in elements(self._lookup(False, name))]
        self._cause = unknown.cause("".join(values)) or f"`{condition.text[:60]}` on {condition.place}"
        return self._cause

    def _on_list(self, node: Node) -> Status:
        left, right = node.parts[0], node.parts[-1]
        status = self.run(left)
        if any(child.type == "&&" for child in node.children):
            return self.branch(status, left, lambda: self.run_all([right]), lambda: False)
        return self.branch(status, left, lambda: True, lambda: self.run_all([right]))

    def _on_negated_command(self, node: Node) -> Status:
        return conditions.negated(self.run_all(node.parts))

    def _on_subshell(self, node: Node) -> Status:
        with self.subshell():
            status = self.run_all(node.parts)
            output = self.state.output
        self.state.output = output
        return status

    def _on_pipeline(self, node: Node) -> Status:
        piped = self.input
        for part in node.parts:
            with self.subshell(), self.reading(piped):
                self.state.output = ""
                self.run(part)
                piped = self.state.output
        self.state.output += unknown.mark(f"the output of `{node.text[:60]}` on {node.place}")
        return None

    def _on_function_definition(self, node: Node) -> Status:
        self.functions[node.fields("name")[0].text] = node.fields("body")[0]
        return True

    def _on_test_command(self, node: Node) -> Status:
        words = self.words(node, condition=True)
        if node.text.startswith("[["):
            return conditions.test(words.operands(node.text[2:-2]), patterns=True)
        return conditions.test(words.split(node.text[1:-1]), patterns=False)

    def _arithmetic(self, node: Node, expression: str) -> Status:
        if simple := re.fullmatch(r"\s*(\w+)\s*=(?!=)([^,=]*)", expression):
            self.assign(simple[1], self.words(node).number(simple[2]))
            return None
        result = self.words(node).number(expression)
        for match in _ARITHMETIC_ASSIGNMENT.finditer(expression):
            result = unknown.mark(f"the arithmetic on {node.place}")
            self.assign(match[1] or match[2], result)
        return None if unknown.cause(result) else result != "0"

    def _on_if_statement(self, node: Node, rest: Sequence[Node] = ()) -> Status:
        """Also takes an `elif`, with the clauses that follow it."""
        then = [child.type for child in node.children].index("then")
        condition, body = (
            [each for each in part if each.parsed.is_named]
            for part in (node.children[:then], node.children[then:])
        )
        clauses = [each for each in body if each.type in ("elif_clause", "else_clause")] or rest

        def otherwise() -> Status:
            if clauses and clauses[0].type == "elif_clause":
                return self._on_if_statement(clauses[0], clauses[1:])
            return self.run_all(clauses)

        own = [each for each in body if each not in clauses]
        return self.branch(self.run_all(condition), condition[-1], lambda: self.run_all(own), otherwise)

    def _on_case_statement(self, node: Node) -> Status:
        subject = node.fields("value")[0]
        words = self.words(node, condition=True)
        value = words.joined(subject.text)

        def choose(items: Sequence[Node]) -> Status:
            if not items:
                return True
            patterns = items[0].fields("value")
            found = conditions.any_of([conditions.matches(value, words.pattern(p.text)) for p in patterns])
            body = [each for each in items[0].parts if each not in patterns]
            return self.branch(found, subject, lambda: self.run_all(body), lambda: choose(items[1:]))

        return choose([each for each in node.parts if each.type == "case_item"])

    def _on_for_statement(self, node: Node) -> Status:
        listed = node.fields("value")
        items = iter(self.words(node).split(listed[0].text_until(listed[-1]) if listed else '"$@"'))

        def advance() -> Status:
            if (item := next(items, None)) is None:
                return False
            if re.search(r"[*?]|\{.*\}", item):
                item += unknown.mark(f"the list on {node.place}")
            self.assign(node.fields("variable")[0].text, item)
            return None if unknown.cause(item) else True

        return self._loop(node, advance)

    def _on_while_statement(self, node: Node) -> Status:
        def advance() -> Status:
            status = self.run_all(node.fields("condition"))
            return conditions.negated(status) if node.text.startswith("until") else status

        return self._loop(node, advance)

    def _on_c_style_for_statement(self, node: Node) -> Status:
        self._arithmetic(node, node.text.partition("))")[0])
        return self._loop(node, lambda: None)

    def _loop(self, node: Node, advance: Callable[[], Status]) -> Status:
        unknown_passes, doubts = 0, self.doubts
        with self.target_of("break") as left:
            for number in range(_MAX_PASSES):
                if not self.state.running or (status := advance()) is False:
                    break
                if status is None or left or number >= _MAX_PASSES - _UNKNOWN_PASSES:
                    self._cause = f"the loop on {node.place}"
                    left.append(self.state.copy())
                    unknown_passes, self.doubts = unknown_passes + 1, doubts + 1
                with self.target_of("continue"):
                    self.run_all(node.fields("body"))
                if unknown_passes == _UNKNOWN_PASSES:
                    break
        self.doubts = doubts
        return None
