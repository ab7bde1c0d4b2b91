"""Follows the commands that shape a script's variables, and records every other one without running it."""

import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from rlplacement.api.errors import InvalidSpec
from rlplacement.importer import unknown
from rlplacement.importer.shell import conditions
from rlplacement.importer.shell.state import ARGUMENTS, State, Value, elements
from rlplacement.importer.shell.statements import Statements, Status, Unset
from rlplacement.importer.shell.syntax import Node, parse

# Returns the path at which a file was found, and its text.
Read = Callable[[str], tuple[str, str] | None]

_WRAPPERS = ("exec", "time", "nohup", "env", "sudo", "builtin")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
# Scripts for both kinds of accelerator tell them apart with these. A placement is for GPUs.
_ASCEND_PROBE = re.compile(r"import torch_npu|\bnpu-smi\b")


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]
    place: str
    folder: str
    # The files that the script had written by then.
    files: Mapping[str, str]


@dataclass
class Trace:
    commands: list[Command] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # Whether a file was sourced that could not be read, so that a variable which is not set may have been.
    misses_a_file: bool = False


@dataclass(frozen=True)
class Script:
    path: str
    text: str
    arguments: tuple[str, ...]
    environment: Mapping[str, str]
    read: Read

    def trace(self, unset: Unset = "switch") -> Trace:
        own: dict[str, Value] = {ARGUMENTS: self.arguments, "0": self.path, "BASH_SOURCE": self.path}
        state = State({**self.environment, **own}, frozenset(self.environment))
        commands = _Commands(state, self.read, unset)
        try:
            commands.shell.run(parse(self.text))
        except RecursionError:
            raise InvalidSpec("the script", "is nested too deeply, or calls itself") from None
        return commands.trace


class _Commands:
    def __init__(self, state: State, read: Read, unset: Unset) -> None:
        self.shell = Statements(state, self._run, unset)
        self.trace = Trace()
        self._read = read

    @property
    def _folder(self) -> str:
        return "".join(elements(self.shell.state.variables.get("PWD")))

    def _absolute(self, path: str) -> str:
        return posixpath.normpath(posixpath.join(self._folder, path))

    def _run(self, node: Node, more_words: str = "") -> Status:
        if node.type == "redirected_statement":
            return self._redirected(node)
        if node.type != "command":
            return self._declare(node)
        if any(part.type == "ERROR" for part in node.parts) or not node.fields("name"):
            raise node.unreadable()
        first, last = node.fields("name")[0], [*node.fields("name"), *node.fields("argument")][-1]
        shell = self.shell
        words = shell.words(node, condition=first.text == "test").split(first.text_until(last) + more_words)
        before, exported = dict(shell.state.variables), shell.state.exported
        names = []
        for assignment in (part for part in node.parts if part.type == "variable_assignment"):
            shell.run_assignment(assignment)
            names.append(assignment.text.partition("=")[0])
        while words and (words[0] in _WRAPPERS or _ASSIGNMENT.fullmatch(words[0])):
            if pair := _ASSIGNMENT.fullmatch(words.pop(0)):
                shell.assign(pair[1], pair[2])
                names.append(pair[1])
        shell.state.exported |= set(names)
        status = self._dispatch(node, words) if words else True
        # Assignments in front of a command hold only for that command.
        for name in names:
            shell.assign(name, before.get(name))
        shell.state.exported -= set(names) - exported
        return status

    def _redirected(self, node: Node) -> Status:
        shell = self.shell
        redirects = [each for part in node.parts for each in (part, *part.parts) if "redirect" in each.type]
        more_words, target, document = "", None, None
        for redirect in redirects:
            destinations = redirect.fields("destination")
            # The grammar takes the arguments that follow a redirection for further destinations.
            if extra := [*destinations[1:], *redirect.fields("argument")]:
                more_words += " " + extra[0].text_until(extra[-1])
            if destinations and re.match(r"[1&]?>", redirect.text):
                target = self._absolute(shell.words(node).joined(destinations[0].text))
            if redirect.type == "heredoc_redirect":
                document = self._here_document(redirect)
        body, output = node.fields("body"), shell.state.output
        status: Status = True
        if body and body[0].text == "cat" and document is not None:
            shell.state.output += document
        elif body:
            status = self._run(body[0], more_words) if body[0].type == "command" else shell.run(body[0])
        if target is not None:
            earlier = shell.state.files.get(target, "") if any(">>" in r.text[:3] for r in redirects) else ""
            if not target.startswith("/dev/"):
                shell.state.files[target] = earlier + shell.state.output.removeprefix(output)
            shell.state.output = output
        return status

    def _here_document(self, redirect: Node) -> str:
        parts = {part.type: part for part in redirect.parts}
        if "heredoc_end" not in parts:
            raise redirect.unreadable()
        # The body's own node starts after the first line's indentation.
        text = redirect.text.partition("\n")[2].rpartition("\n")[0] + "\n"
        text = re.sub(r"(?m)^\t+", "", text) if redirect.text.startswith("<<-") else text
        is_literal = parts["heredoc_start"].text.strip()[0] in "'\"\\"
        return text if is_literal else self.shell.words(redirect).joined(text, quoted=True)

    def _declare(self, node: Node) -> Status:
        shell, keyword = self.shell, node.children[0].text
        options = "".join(part.text for part in node.parts if part.text.startswith("-"))
        for part in (each for each in node.parts if not each.text.startswith("-")):
            is_assignment = part.type == "variable_assignment"
            for word in [part.text] if is_assignment else shell.words(node).split(part.text):
                name = re.split(r"\+?=|\[", word)[0]
                if keyword in ("local", "declare", "typeset") and shell.shadowed and "g" not in options:
                    shell.shadowed[-1].setdefault(name, shell.state.variables.get(name))
                if is_assignment:
                    shell.run_assignment(part)
                elif "=" in word or keyword in ("unset", "local"):
                    shell.assign(name, word.partition("=")[2] if "=" in word else None)
                if keyword == "export" or "x" in options:
                    shell.state.exported |= {name}
        return True

    def _dispatch(self, node: Node, words: list[str]) -> Status:
        name, *arguments = words
        if name in self.shell.functions:
            return self._call(self.shell.functions[name], arguments)
        if (output := self._output_of(name, arguments)) is not None:
            self.shell.state.output += output + "\n"
            return True
        if name in ("true", ":", "false", "test"):
            return conditions.test(arguments, patterns=False) if name == "test" else name != "false"
        if name in ("source", ".") and arguments:
            return self._source(node, arguments[0], arguments[1:])
        if name == "eval":
            return self.shell.run(parse(" ".join(arguments), within=node))
        if self._changes_state(node, name, arguments):
            return None if name in ("return", "read", "getopts") else True
        if _ASCEND_PROBE.search(" ".join(words)):
            self.trace.notes.append(f"{node.place} looks for Ascend NPUs; the script is read as on GPUs")
            return False
        self.shell.state.output += unknown.mark(f"the output of `{node.text[:60]}` on {node.place}")
        if not self._runs_script(node, words):
            files = dict(self.shell.state.files)
            self.trace.commands.append(Command(tuple(words), node.place, self._folder, files))
        return None

    def _output_of(self, name: str, arguments: Sequence[str]) -> str | None:
        """What a command prints, for those few that only rearrange their arguments."""
        paths = [each for each in arguments if not each.startswith("-")]
        if name == "echo":
            return " ".join(arguments[1:] if arguments[:1] in (["-e"], ["-n"]) else arguments)
        if name == "pwd":
            return self._folder
        if name in ("realpath", "readlink") and paths:
            return self._absolute(paths[0])
        if name == "dirname" and paths:
            folder, last = posixpath.split(paths[0])
            return paths[0] if unknown.cause(last) else folder or "."
        if name == "basename" and paths:
            return posixpath.basename(paths[0].rstrip("/")).removesuffix("".join(paths[1:]))
        return None

    def _changes_state(self, node: Node, name: str, arguments: list[str]) -> bool:
        shell = self.shell
        count = "".join(arguments[:1])
        if name in ("cd", "pushd") and arguments:
            shell.assign("PWD", self._absolute(arguments[-1]))
        elif name == "shift":
            given = elements(shell.state.variables[ARGUMENTS])
            shell.assign(ARGUMENTS, given[int(count) if count.isdecimal() else 1 :])
        elif name == "set":
            if count == "--":
                shell.assign(ARGUMENTS, tuple(arguments[1:]))
            elif re.fullmatch(r"[-+]\w*a\w*", count):
                shell.export_all = count[0] == "-"
        elif name in shell.jumps:
            shell.jump(name)
        elif name == "exit":
            self._exit(node, failed=count not in ("", "0"))
        elif name in ("read", "mapfile", "readarray", "getopts", "let") or (name, count) == ("printf", "-v"):
            for word in arguments[:2] if name == "printf" else arguments:
                if variable := re.match(r"[A-Za-z_]\w*", word):
                    shell.assign(variable[0], unknown.mark(f"`{name}` on {node.place}"))
        else:
            return False
        return True

    def _exit(self, node: Node, *, failed: bool) -> None:
        """A script that stops for want of a variable is read on, with that variable unknown."""
        shell = self.shell
        if not failed or shell.doubts:
            shell.state.running = False
            return
        if not shell.found_empty:
            self.trace.notes.append(f"the script would stop on {node.place}; the rest is read all the same")
        for name in shell.found_empty:
            shell.assign(name, unknown.mark(f"${name}, which is not set"))

    def _call(self, body: Node, arguments: Sequence[str]) -> Status:
        shell = self.shell
        shell.shadowed.append({ARGUMENTS: shell.state.variables[ARGUMENTS]})
        shell.assign(ARGUMENTS, tuple(arguments))
        with shell.target_of("return") as returned:
            status = shell.run(body)
        for name, value in shell.shadowed.pop().items():
            shell.assign(name, value)
        return None if returned else status

    def _load(self, path: str) -> tuple[str, Node] | None:
        path = self._absolute(path)
        written = self.shell.state.files.get(path)
        found = self._read(path) if written is None else (path, written)
        return found and (found[0], parse(found[1], posixpath.basename(found[0])))

    def _source(self, node: Node, path: str, arguments: Sequence[str]) -> Status:
        shell, found = self.shell, self._load(path)
        if found is None or found[1].parsed.has_error:
            shown = unknown.without_marks(path, "...")
            self.trace.notes.append(f"{node.place}: {shown} can't be read, so what it sets is not known")
            self.trace.misses_a_file = True
            return None
        inner: dict[str, Value] = {"BASH_SOURCE": found[0]} | (
            {ARGUMENTS: tuple(arguments)} if arguments else {}
        )
        outer = {name: shell.state.variables.get(name) for name in inner}
        shell.state.variables |= inner
        with shell.target_of("return"):
            shell.run(found[1])
        for name, value in outer.items():
            shell.assign(name, value)
        return True

    def _runs_script(self, node: Node, words: list[str]) -> bool:
        """Follows `bash FILE` and `bash -c TEXT`, also behind a launcher such as `srun`."""
        at = next((at for at, word in enumerate(words) if posixpath.basename(word) in ("bash", "sh")), None)
        if at is None and not words[0].endswith(".sh"):
            return False
        rest = words if at is None else words[at + 1 :]
        start = next((at for at, word in enumerate(rest) if not word.startswith("-")), None)
        if start is None:
            return False
        is_text = any(re.fullmatch(r"-\w*c", option) for option in rest[:start])
        found = ("bash", parse(rest[start], within=node)) if is_text else self._load(rest[start])
        if found is None or found[1].parsed.has_error:
            return False
        shell = self.shell
        with shell.subshell():
            state = shell.state
            inherited = {name: value for name, value in state.variables.items() if name in state.exported}
            arguments = tuple(rest[start + 1 + is_text :])
            state.variables = inherited | {ARGUMENTS: arguments, "0": found[0], "BASH_SOURCE": found[0]}
            shell.run(found[1])
        return True
