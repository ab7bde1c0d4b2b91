"""Merges our variable into the one `--labels` of a container's `ray start`.

Ray keeps only the last `--labels`, and within it the last value of a key, so ours come first and the
user's follow. In a script the shell expands the variable, which keeps its value from ever being read
as code; elsewhere Kubernetes does.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from rlplacement.topology.ray_start import GENERATED_VARIABLE
from rlplacement.webhook.flags import FLAG, LABELS_VARIABLE, UserLabels, user_labels
from rlplacement.webhook.shell import KEYWORDS, CannotRewrite, Word, simple_commands

# Commands are parsed on the event loop, where this many characters take up to about 30 ms.
MAX_COMMAND_LENGTH = 8192
# Each `ray start` may get a copy of the group's labels, so many of them would multiply the script's size.
_MAX_RAY_STARTS = 16

_SHELL_REFERENCE = f'"${{{LABELS_VARIABLE}}}"'
_KUBERNETES_REFERENCE = f"$({LABELS_VARIABLE})"
_SHELLS = frozenset({"ash", "bash", "dash", "sh", "zsh"})
# Each runs the words after it as a command, unchanged.
_WRAPPER = re.compile(r"--|command|dumb-init|env|exec|nohup|setsid|tini")
# None of these options changes how sudo reads the command after it.
_SUDO_OPTION = re.compile(
    r"-[EHn]+|--preserve-env(=[\w,]+)?|--(user|group)=[-\w]+|(?P<takes_value>-[EHn]*[ug]|--user|--group)"
)
_STARTS_NO_RAY = re.compile(
    r":|apt(-get)?|cat|cd|chmod|chown|cp|curl|done|echo|exit|export|false|fi|for|git|ln|ls|mkdir|mv|pip3?|printf"
    r"|rm|set|sleep|tar|test|touch|true|ulimit|unset|wget"
)
_ASSIGNMENT = re.compile(r"[A-Za-z_][A-Za-z0-9_]*=")
_GENERATED = re.compile(rf"\$(?:{GENERATED_VARIABLE}|\{{{GENERATED_VARIABLE}\}}|\({GENERATED_VARIABLE}\))")
_SAFE_TO_EVAL = re.compile(r'"?[-\w$][-\w=,./:"${}]*')
_MENTION = re.compile(rf"\bray\W+start\b|{GENERATED_VARIABLE}")

# The start and end of a piece of text, and its replacement.
_Edit = tuple[int, int, str]


class _RayStart(NamedTuple):
    """One place where Ray is started."""

    # The word after which the arguments begin.
    anchor: Word
    labels: UserLabels
    runs_generated: bool


class Rewritten(NamedTuple):
    # The container's command and args, joined.
    argv: list[str]
    # The value of KubeRay's variable, if the container has one.
    generated: str | None
    # Whether a program that could start Ray itself runs before the first `ray start` that was rewritten.
    runs_program_first: bool = False


def with_labels(argv: list[str], generated: str | None) -> Rewritten:
    """Raises `CannotRewrite` unless every `ray start` in the command can be rewritten safely."""
    if len(" ".join(argv)) + len(generated or "") > MAX_COMMAND_LENGTH:
        raise CannotRewrite("it is too long to parse")
    program = _without_wrappers([_argument(index, text) for index, text in enumerate(argv)])
    if _is_ray_start(program):
        return Rewritten(_merged_argv(argv, program), generated)
    index = _script_index(program)
    script, new_generated, runs_program_first = _merged_script(argv[index], generated)
    if generated and generated == new_generated and generated in argv[index]:
        # For `labelRefs`, KubeRay's own webhook refuses a pod whose script does not contain its variable.
        with suppress(CannotRewrite):
            as_in_script = _merged_script(generated, None)[0]
            new_generated = as_in_script if as_in_script in script else generated
    return Rewritten([*argv[:index], script, *argv[index + 1 :]], new_generated, runs_program_first)


def _argument(index: int, text: str) -> Word:
    known, reference, _ = text.partition("$(")
    return Word(index, index + 1, text, known, literal=not reference)


def _without_wrappers(words: Sequence[Word]) -> Sequence[Word]:
    at = 0
    while at < len(words):
        name, source = _basename(words[at]), words[at].source
        if name == "uv" and at + 1 < len(words) and words[at + 1].equals("run"):
            at += 2
        elif name == "sudo":
            at = _after_sudo_options(words, at + 1)
        elif _WRAPPER.fullmatch(name) or source in KEYWORDS or _ASSIGNMENT.match(source):
            at += 1
        else:
            break
    return words[at:]


def _after_sudo_options(words: Sequence[Word], at: int) -> int:
    while at < len(words) and (option := _SUDO_OPTION.fullmatch(words[at].source)):
        at += 2 if option["takes_value"] else 1
    return at


def _basename(word: Word) -> str:
    return word.known.rpartition("/")[2] if word.literal else ""


def _is_ray_start(words: Sequence[Word]) -> bool:
    return len(words) > 1 and _basename(words[0]) == "ray" and words[1].equals("start")


def _script_index(words: Sequence[Word]) -> int:
    if words and _basename(words[0]) in _SHELLS:
        inline = False
        rest = iter(words[1:])
        for word in rest:
            if not re.fullmatch(r"[-+][-A-Za-z]+", word.source):
                if inline:
                    return word.start
                break
            if not word.source.startswith("--"):
                inline |= "c" in word.source
                if word.source[-1] in "oO":
                    next(rest, None)
    raise CannotRewrite("it runs neither `ray start` nor an inline shell script")


def _flag(reference: str, parts: Sequence[str]) -> str:
    return f"{FLAG}=" + ",".join([reference, *parts])


def _merged_argv(argv: list[str], program: Sequence[Word]) -> list[str]:
    labels = user_labels(program[2:])
    if labels.merged:
        return argv
    dropped = {word.start for flag in labels.flags for word in flag}
    place = max(dropped, default=program[1].start)
    merged = []
    for index, text in enumerate(argv):
        if index not in dropped:
            merged.append(text)
        if index == place:
            merged.append(_flag(_KUBERNETES_REFERENCE, labels.parts))
    return merged


# The pods of a worker group all have the same script.
@lru_cache(maxsize=64)
def _merged_script(script: str, generated: str | None) -> tuple[str, str | None, bool]:
    commands = simple_commands(script)
    starts = [start for words in commands if (start := _find_ray_start(words))]
    if not 0 < len(starts) <= _MAX_RAY_STARTS:
        raise CannotRewrite("it has no `ray start`, or too many")
    inherited: tuple[str, ...] = ()
    if runs := [start for start in starts if start.runs_generated]:
        generated, inherited = _merged_generated(generated, all(start.labels.flags for start in runs))
    edits = []
    for anchor, labels, runs_generated in starts:
        if labels.merged or (runs_generated and not labels.flags):
            continue
        flag = _flag(_SHELL_REFERENCE, (inherited if runs_generated else ()) + labels.parts)
        edits += _removals(labels) or [(anchor.end, anchor.end, " ")]
        begin, end, gap = edits[-1]
        edits[-1] = (begin, end, gap + flag)
    earlier = (_without_wrappers(words) for words in commands if words[-1].end < starts[0].anchor.start)
    return _edited(script, edits), generated, any(words and _may_start_ray(words[0]) for words in earlier)


def _may_start_ray(program: Word) -> bool:
    return program.source != "[" and not _STARTS_NO_RAY.fullmatch(_basename(program))


def _merged_generated(generated: str | None, always_replaced: bool) -> tuple[str, tuple[str, ...]]:
    """Returns KubeRay's generated command with our labels merged in, and the labels that it had.

    `always_replaced` means that every use of it adds a `--labels`, so its labels move to that flag.
    """
    commands = simple_commands(generated or "")
    if generated is None or len(commands) != 1 or not _is_ray_start(commands[0]):
        raise CannotRewrite(f"{GENERATED_VARIABLE} is not one `ray start`")
    _, anchor, *arguments = commands[0]
    labels = user_labels(arguments)
    if labels.merged:
        return generated, ()
    if not labels.literal:
        raise CannotRewrite(f"the labels in {GENERATED_VARIABLE} have an expansion")
    flag = "" if always_replaced else " " + _flag(_KUBERNETES_REFERENCE, labels.parts)
    return _edited(generated, [(anchor.end, anchor.end, flag), *_removals(labels)]), labels.parts


def _find_ray_start(command: Sequence[Word]) -> _RayStart | None:
    words = _without_wrappers(command)
    if _is_ray_start(words):
        return _RayStart(words[1], user_labels(words[2:]), runs_generated=False)
    if (index := _generated_index(words)) is not None:
        return _RayStart(words[index], user_labels(words[index + 1 :]), runs_generated=True)
    prints = words and _basename(words[0]) in ("echo", "printf")
    if not prints and _MENTION.search(" ".join(word.source for word in command)):
        raise CannotRewrite("it starts Ray through another program")
    return None


def _generated_index(words: Sequence[Word]) -> int | None:
    """Returns the position of KubeRay's variable if the command runs it, and otherwise None."""
    references = [bool(_GENERATED.fullmatch(word.source.strip('"'))) for word in words[:3]]
    if references[:1] == [True]:
        return 0
    if references[1:2] == [True] and words[0].equals("eval"):
        return 1 if all(_SAFE_TO_EVAL.fullmatch(word.source) for word in words[2:]) else None
    inline_shell = len(words) == 3 and _basename(words[0]) in _SHELLS and words[1].known in ("-c", "-lc")
    return 2 if inline_shell and references[2] else None


def _removals(labels: UserLabels) -> list[_Edit]:
    return [(word.start, word.end, "") for flag in labels.flags for word in flag]


def _edited(text: str, edits: Sequence[_Edit]) -> str:
    pieces, at = [], 0
    for start, end, replacement in edits:
        pieces += [text[at:start], replacement]
        at = end
    return "".join([*pieces, text[at:]])
