"""Merges our variable into a `--labels` that the user has written for `ray start`.

Only a flag that has `key=value` pairs already is added to. It proves that this Ray reads such pairs: an older
one takes only JSON there, or has no such flag, and would stop at ours.

Ray keeps only the last `--labels`, and within it the last value of a key, so ours come first and the
user's follow. In a script the shell expands the variable, which keeps its value from ever being read
as code; elsewhere Kubernetes does.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from rlplacement.api import names
from rlplacement.topology.ray_start import GENERATED_VARIABLE
from rlplacement.webhook.flags import FLAG, LABELS_VARIABLE, UserLabels, user_labels
from rlplacement.webhook.shell import KEYWORDS, CannotRewrite, Word, simple_commands

# Commands are parsed on the event loop, where this many characters take up to about 30 ms.
MAX_COMMAND_LENGTH = 8192
# Each `ray start` may get a copy of the group's labels, so many of them would multiply the script's size.
_MAX_RAY_STARTS = 16

# A script may unset the variable, and Ray stops at the stray comma that this would leave.
_SHELL_REFERENCE = f'"${{{LABELS_VARIABLE}:-{names.TOPOLOGY_UNKNOWN}=true}}"'
_KUBERNETES_REFERENCE = f"$({LABELS_VARIABLE})"
_SHELLS = frozenset({"ash", "bash", "dash", "sh", "zsh"})
# Each runs the words after it as a command, unchanged.
_WRAPPER = re.compile(r"--|command|dumb-init|env|exec|nohup|setsid|tini")
# None of these options changes how sudo reads the command after it.
_SUDO_OPTION = re.compile(
    r"-[EHn]+|--preserve-env(=[\w,]+)?|--(user|group)=[-\w]+|(?P<takes_value>-[EHn]*[ug]|--user|--group)"
)
_ASSIGNMENT = re.compile(r"[A-Za-z_][A-Za-z0-9_]*=")
_GENERATED = re.compile(rf"\$(?:{GENERATED_VARIABLE}|\{{{GENERATED_VARIABLE}\}}|\({GENERATED_VARIABLE}\))")
_SAFE_TO_EVAL = re.compile(r'"?[-\w$][-\w=,./:"${}]*')
_MENTION = re.compile(rf"\bray\W+start\b|{GENERATED_VARIABLE}")


class _RayStart(NamedTuple):
    """One place where Ray is started."""

    labels: UserLabels
    runs_generated: bool


def with_labels(argv: list[str], generated: str | None) -> list[str]:
    """`argv` is the container's command and args, and `generated` is the value of KubeRay's variable.

    Raises `CannotRewrite` unless the command can be read with certainty, and has a flag to add to.
    """
    if len(" ".join(argv)) + len(generated or "") > MAX_COMMAND_LENGTH:
        raise CannotRewrite("it is too long to parse")
    words = [_argument(index, text) for index, text in enumerate(argv)]
    program = _without_wrappers(words)
    if _is_ray_start(program):
        return _merged_argv(argv, program)
    index = _script_index(program)
    if any(_basename(word) == "sudo" for word in words[: program[0].start]):
        raise CannotRewrite("its shell runs under sudo, which may drop our variable")
    if generated and generated in argv[index]:
        # For `labelRefs`, KubeRay's own webhook refuses a pod whose script does not contain its variable.
        raise CannotRewrite("KubeRay has written it")
    return [*argv[:index], _merged_script(argv[index], generated), *argv[index + 1 :]]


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
    if not labels.parts:
        raise CannotRewrite(f"it has no {FLAG} with pairs")
    dropped = {word.start for flag in labels.flags for word in flag}
    kept = [text for index, text in enumerate(argv) if index not in dropped]
    kept.insert(max(dropped) + 1 - len(dropped), _flag(_KUBERNETES_REFERENCE, labels.parts))
    return kept


# The pods of a worker group all have the same script.
@lru_cache(maxsize=64)
def _merged_script(script: str, generated: str | None) -> str:
    found = [start for words in simple_commands(script) if (start := _find_ray_start(words))]
    starts = [start for start in found if start.labels.parts or start.labels.merged]
    if not 0 < len(starts) <= _MAX_RAY_STARTS:
        raise CannotRewrite(f"it has no `ray start` with pairs in {FLAG}, or too many")
    inherited = _labels_in_generated(generated) if any(start.runs_generated for start in starts) else ()
    pieces, at = [], 0
    for labels, runs_generated in starts:
        if not labels.merged:
            for word in (word for flag in labels.flags for word in flag):
                pieces.append(script[at : word.start])
                at = word.end
            pieces.append(_flag(_SHELL_REFERENCE, (inherited if runs_generated else ()) + labels.parts))
    return "".join([*pieces, script[at:]])


def _labels_in_generated(generated: str | None) -> tuple[str, ...]:
    """The group's labels, which Ray would drop in favour of a `--labels` that follows KubeRay's command."""
    commands = simple_commands(generated or "")
    if len(commands) != 1 or not _is_ray_start(commands[0]):
        raise CannotRewrite(f"{GENERATED_VARIABLE} is not one `ray start`")
    labels = user_labels(commands[0][2:])
    if not labels.literal:
        raise CannotRewrite(f"the labels in {GENERATED_VARIABLE} have an expansion")
    return labels.parts


def _find_ray_start(command: Sequence[Word]) -> _RayStart | None:
    words = _without_wrappers(command)
    if _is_ray_start(words):
        return _RayStart(user_labels(words[2:]), runs_generated=False)
    if (index := _generated_index(words)) is not None:
        return _RayStart(user_labels(words[index + 1 :]), runs_generated=True)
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
