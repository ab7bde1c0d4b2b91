"""Finds the command in a shell script that launches a framework, and reads it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import dropwhile

from rlplacement.api.errors import InvalidSpec
from rlplacement.importer import unknown
from rlplacement.importer.launch import nemo_rl, slime, verl
from rlplacement.importer.launch.inputs import Files, Launch
from rlplacement.importer.needs import Needs
from rlplacement.importer.overrides import is_override
from rlplacement.importer.shell.commands import ONLY_MENTION, Script, Trace

_READERS = {"verl": verl.needs_of_launch, "slime": slime.needs_of_launch, "nemo-rl": nemo_rl.needs_of_launch}
# For each framework, an argument that none of the others takes.
_TELLTALES = {
    "verl": r"\+*actor_rollout_ref\.",
    "slime": r"--(actor-num-(nodes|gpus-per-node)|rollout-num-gpus|rollout-batch-size|sglang-mem-fraction)",
    "nemo-rl": r"\+*(cluster\.gpus_per_node|grpo\.|policy\.(generation\.|megatron_cfg|dtensor_cfg))",
}
_NEMO_RL_ENTRY = re.compile(r"(^|/)run_(vlm_)?(grpo|ppo|sft|dpo|rm|distillation|eval)\w*\.py")
# A script with options of its own loops over its arguments, or compares the first with a flag.
_PARSES_OPTIONS = re.compile(r"\b(while|until|for)\s[^\n#]*\$\{?[#@*1]|\$\{?1\b[^\n]*=\s*[\"']?--\w")
_SIZE = re.compile(r"nodes|gpus|parallel[-_]size|nproc|[tpce]p[-_]size|fsdp_size")


def needs_of_script(
    script: Script, overrides: Sequence[str], files: Files, framework: str | None, number: int | None
) -> Needs:
    """`number` chooses among several launches, from 1."""
    if parses_options(script.text):
        script = replace(script, arguments=(*script.arguments, *overrides))
    trace, without_defaults = script.trace(), script.trace("unknown")
    if not any(launches_in(trace, framework)):
        # The launch may be in a branch for one node, which a variable such as $NODE_RANK selects.
        trace = script.trace("default")
    launches = list(launches_in(trace, framework))
    if not launches:
        wanted = framework or "verl, slime or NeMo-RL"
        words = (word for each in trace.commands if not each.is_followed for word in each.words[:2])
        notes = [*trace.notes, *(f"{word} can't be read" for word in words if word.endswith(".sh"))]
        raise InvalidSpec("the script", "; ".join([f"no command in it launches {wanted}", *notes[:3]]))
    if number is not None:
        if number > len(launches):
            raise InvalidSpec("--launch", f"the script has {len(launches)} launches, and not {number}")
        launches = [launches[number - 1]]

    if parses_options(script.text):
        # What is not in the framework's own form can only be meant for the script.
        is_slime = launches[0].framework == "slime"
        overrides = [word for word in overrides if is_slime or is_override(word)]
        overrides = list(dropwhile(lambda word: is_slime and not word.startswith("--"), overrides))
    first, *others = (_needs(launch, overrides, files, trace) for launch in launches)
    if any(other.components != first.components for other in others):
        places = ", ".join(f"{at} on {each.command.place}" for at, each in enumerate(launches[:10], 1))
        raise InvalidSpec(
            "the script", f"its launches need different placements; choose with --launch: {places}"
        )
    defaults = _note_on_defaults(list(launches_in(without_defaults, framework)), overrides)
    strays = [each.place for each in trace.commands if re.match(r"\+*\w+\.[\w.]+=|--\w", each.words[0])]
    cut = [f"{place} is left out, as in bash: the line above it does not continue" for place in strays[:1]]
    return replace(first, notes=tuple(dict.fromkeys([*trace.notes, *cut, *defaults, *first.notes])))


def parses_options(text: str) -> bool:
    return bool(_PARSES_OPTIONS.search(text))


def _needs(launch: Launch, overrides: Sequence[str], files: Files, trace: Trace) -> Needs:
    try:
        return _READERS[launch.framework](launch, overrides, files)
    except InvalidSpec as error:
        if "can't be known" not in error.problem:
            raise
        given = f"-- {error.path} VALUE" if error.path.startswith("--") else f"{error.path}=VALUE"
        remedy = f"; add {given}"
        if unset := re.search(r"\$(\w+), which is not set", error.problem):
            first = "write the script's arguments after --" if unset[1].isdecimal() else "set that variable"
            remedy = f"; {first}, or add {given}"
        unread = "".join(f"\n{note}" for note in trace.notes if "can't be read" in note)
        raise InvalidSpec(error.path, error.problem + remedy + unread) from None


def launches_in(trace: Trace, wanted: str | None = None) -> Iterator[Launch]:
    seen = set()
    for command in trace.commands:
        words = command.words
        if words in seen or words[0] in ONLY_MENTION or command.is_followed:
            continue
        seen.add(words)
        if (found := _framework_and_entry(words)) and wanted in (None, found[0]):
            yield Launch(found[0], command, found[1], trace.misses_a_file)


def _framework_and_entry(words: tuple[str, ...]) -> tuple[str, int] | None:
    """Whatever starts Python, such as `ray job submit`, `srun` or `uv run`, is passed over."""
    entries = [
        at
        for at, word in enumerate(words)
        if (at and words[at - 1] == "-m") or (word.endswith(".py") and "=" not in word)
    ]
    if own := [at for at in entries if verl.module_of(words[at]) in verl.ENTRY_POINTS]:
        return "verl", own[0]
    # A file that a flag names, such as a reward function, is no entry point.
    entries = [at for at in entries if not re.match(r"--.*(path|func|file)", words[at - 1])]
    for framework, telltale in _TELLTALES.items():
        first = next((at for at, word in enumerate(words) if re.match(telltale, word)), 0)
        if before := [at for at in entries if at < first]:
            return framework, before[-1]
    if entries and _NEMO_RL_ENTRY.search(words[entries[-1]]):
        return "nemo-rl", entries[-1]
    if entries and any(word.startswith("trainer.n_gpus_per_node=") for word in words):
        raise InvalidSpec(words[entries[-1]], "takes no actor_rollout_ref, so it is not verl's trainer")
    return None


def _note_on_defaults(launches: Sequence[Launch], overrides: Sequence[str]) -> list[str]:
    """The launches were read with every `${NAME:-default}` unknown, which shows the ones that give sizes."""
    replaced = {word.partition("=")[0].lstrip("+") for word in overrides}
    names = []
    for launch in launches:
        words = launch.command.words
        for previous, word in zip(("", *words), words, strict=False):
            key = word.partition("=")[0] if "=" in word else previous if previous.startswith("--") else ""
            if _SIZE.search(unknown.without_marks(key)) and key.lstrip("+") not in replaced:
                names += re.findall(
                    r"^\$(\w+), which is not set", "\n".join(unknown.causes(word)), re.MULTILINE
                )
    if not names:
        return []
    return [
        f"the script's defaults are used for variables that are not set: {', '.join(dict.fromkeys(names))}"
    ]
