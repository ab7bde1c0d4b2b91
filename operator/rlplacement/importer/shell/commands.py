"""Follows the commands that shape a script's variables, and records every other one without running it."""

import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from rlplacement.api.errors import InvalidSpec
from rlplacement.importer import unknown
from rlplacement.importer.shell import conditions, slurm
from rlplacement.importer.shell.state import ARGUMENTS, State, Value, elements
from rlplacement.importer.shell.statements import Statements, Status, Unset
from rlplacement.importer.shell.syntax import Node, parse

# Returns the path at which a file was found, and its text.
Read = Callable[[str], tuple[str, str] | None]

_WRAPPERS = ("exec", "time", "nohup", "env", "sudo", "builtin")
# A launch among the arguments of one of these is not started.
ONLY_MENTION = ("printf", "grep", "pgrep", "pkill", "cp", "mv", "ls", "cat", "sed", "test", "git", "curl")
_SHELLS = ("bash", "sh", "zsh", "sbatch")
_STARTERS = ("srun", "ssh", "docker", "kubectl", "ray", "timeout")
_SCRIPT_NAME = re.compile(r"\S+\.(sh|bash|slurm|sbatch|sub)")
# Text that is handed to a program such as `ssh`, `tmux` or `sbatch`, for it to run.
_COMMAND_TEXT = re.compile(r"\b(python[\d.]*|torchrun|uv run|bash)\s+(-|\S+\.(py|sh)\b|python)")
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
    # Whether it only starts a script, whose own commands are recorded before it.
    is_followed: bool
    # Whether a word such as `exec` or `sudo` stood before it, which passes over a function of its name.
    is_wrapped: bool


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
        environment = {**slurm.variables(self.text), **self.environment}
        commands = _Commands(State({**environment, **own}, frozenset(environment)), self.read, unset)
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
        self._given = dict(state.variables)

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
        is_wrapped = bool(words) and words[0] in _WRAPPERS and words[0] != "time"
        while words and (words[0] in _WRAPPERS or _ASSIGNMENT.fullmatch(words[0])):
            if pair := _ASSIGNMENT.fullmatch(words.pop(0)):
                shell.assign(pair[1], pair[2])
                names.append(pair[1])
        shell.state.exported |= set(names)
        strings = [part.parts[-1].text for part in node.parts if part.type == "herestring_redirect"]
        with shell.reading(shell.words(node).joined(strings[-1]) + "\n" if strings else shell.input):
            status = self._dispatch(node, words, is_wrapped) if words else True
        # Assignments in front of a command hold only for that command.
        for name in names:
            shell.assign(name, before.get(name))
        shell.state.exported -= set(names) - exported
        return status

    def _redirected(self, node: Node) -> Status:
        shell = self.shell
        redirects = [each for part in node.parts for each in (part, *part.parts) if "redirect" in each.type]
        more_words, target, document = "", None, shell.input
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
        if body:
            with shell.reading(document):
                status = self._run(body[0], more_words) if body[0].type == "command" else shell.run(body[0])
        # The grammar puts the rest of a pipeline inside the here-document that feeds it.
        for rest in (part for each in redirects for part in each.parts if part.type == "pipeline"):
            with shell.reading(shell.state.output.removeprefix(output)):
                shell.state.output = output
                status = shell.run(rest)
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

    def _dispatch(self, node: Node, words: list[str], is_wrapped: bool) -> Status:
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
        files = dict(self.shell.state.files)
        is_followed = name not in ONLY_MENTION and self._runs_script(node, words)
        self.trace.commands.append(
            Command(tuple(words), node.place, self._folder, files, is_followed, is_wrapped)
        )
        return None

    def _output_of(self, name: str, arguments: Sequence[str]) -> str | None:
        """What a command prints, for those few that only rearrange their arguments."""
        paths = [each for each in arguments if not each.startswith("-")]
        if name == "echo":
            return " ".join(arguments[1:] if arguments[:1] in (["-e"], ["-n"]) else arguments)
        if name == "printf" and len(arguments) == 2 and arguments[0] in ("%s\\n", "%s\n"):
            return arguments[1]
        if name in ("cat", "tee") and (text := self._copied(name, paths)) is not None:
            return text.removesuffix("\n")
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

    def _copied(self, name: str, paths: Sequence[str]) -> str | None:
        shell = self.shell
        if name == "cat" and paths:
            return shell.state.files.get(self._absolute(paths[0])) if len(paths) == 1 else None
        if shell.input is not None:
            shell.state.files |= dict.fromkeys(map(self._absolute, paths), shell.input)
        return shell.input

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
        elif name == "read" and arguments[-3:-1] in (["-d", ""], ["-rd", ""]) and shell.input is not None:
            shell.assign(arguments[-1], shell.input.strip())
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
        """Follows the shell code that a command is given: as a file, as text, or on its standard input."""
        at = next((at for at, word in enumerate(words) if posixpath.basename(word) in _SHELLS), None)
        rest = words if at is None else words[at + 1 :]
        is_sbatch = at is not None and words[at].endswith("sbatch")
        if at is None or is_sbatch:
            operands = (n for n, word in enumerate(rest) if _SCRIPT_NAME.fullmatch(word) and "=" not in word)
            start = next((n for n in operands if n == 0 or is_sbatch or words[0] in _STARTERS), len(rest))
        else:
            operands = (n for n, word in enumerate(rest) if not word.startswith("-"))
            start = next((n for n in operands if not (n and re.fullmatch(r"-\w*o", rest[n - 1]))), len(rest))
        options, (operand, *arguments) = rest[:start], rest[start:] or [""]

        found: tuple[str, Node] | None = None
        if at is not None and not is_sbatch and any(re.fullmatch(r"-\w*c", each) for each in options):
            found, arguments = ("bash", parse(operand, within=node)), arguments[1:]
        elif (at is not None or words[0] == "ssh") and self.shell.input and (not operand or "-s" in options):
            found, arguments = ("bash", parse(self.shell.input, within=node)), rest[start:]
        elif operand:
            found = self._load(operand)
        told = slurm.variables(found[1].source.content.decode() if found else "", options * is_sbatch)

        # sbatch hands its environment to the script, which may do no more than run one of the variables.
        handed = [each for name, each in self._exported().items() if each != self._given.get(name)]
        texts = [re.sub(r"^--[\w-]+=", "", each) for each in (*options, *map(str, handed * is_sbatch))]
        if commands := list(filter(_COMMAND_TEXT.search, texts)):
            for text in commands:
                # It may be prose after all, such as a prompt.
                with suppress(InvalidSpec):
                    self._follow(("bash", parse(text, within=node)), (), told)
        return not (commands and is_sbatch) and self._follow(found, arguments, told)

    def _exported(self) -> dict[str, Value]:
        state = self.shell.state
        return {name: value for name, value in state.variables.items() if name in state.exported}

    def _follow(
        self, script: tuple[str, Node] | None, arguments: Sequence[str], variables: Mapping[str, str]
    ) -> bool:
        if script is None or script[1].parsed.has_error:
            return False
        shell = self.shell
        with shell.subshell(), shell.reading(None):
            own: dict[str, Value] = {ARGUMENTS: tuple(arguments), "0": script[0], "BASH_SOURCE": script[0]}
            shell.state.variables = {**self._exported(), **variables, **own}
            shell.state.exported |= set(variables)
            shell.run(script[1])
        return True
