"""`rlplacement import`."""

import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import takewhile
from pathlib import Path
from typing import Any

import click
import yaml

from rlplacement import planner
from rlplacement.api.errors import InvalidSpec
from rlplacement.api.parsing import parse_spec
from rlplacement.api.yaml_dialect import dump_yaml
from rlplacement.cli.files.documents import source_name
from rlplacement.cli.files.launch_files import LaunchFiles
from rlplacement.cli.files.placements import is_object_name, manifest
from rlplacement.cli.messages import BadInput, note, printable
from rlplacement.cli.output import write_data
from rlplacement.importer import unknown
from rlplacement.importer.conversion import (
    affects_placement,
    convert,
    framework_of,
    with_section_key,
)
from rlplacement.importer.hydra import Composer, ConfigFile, merged
from rlplacement.importer.launch import nemo_rl, verl
from rlplacement.importer.launch.script import needs_of_script
from rlplacement.importer.needs import as_spec
from rlplacement.importer.overrides import is_override, overridden
from rlplacement.importer.setting import Converted
from rlplacement.importer.shell.commands import Script

_SCRIPT_SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch")
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
# A config has a key at the start of its first line that is no comment.
_CONFIG_START = re.compile(r"""[-{%]|\[(?!\[? [-$!"])|["']?[\w.@/-]+["']?\s*:(\s|$)""")
_VARIABLE = re.compile(r"[A-Z][A-Z0-9_]*=.*", re.DOTALL)


@dataclass(frozen=True)
class _Request:
    paths: Sequence[str]
    overrides: Sequence[str]
    # A script's `$1` and so on, and the variables that it finds set.
    arguments: tuple[str, ...]
    variables: Mapping[str, str]
    framework: str | None
    gpus_per_host: int | None
    require_rack: bool
    launch: int | None


def run(
    words: Sequence[str],
    rest: Sequence[str],
    *,
    name: str | None,
    cluster: str | None,
    namespace: str | None,
    output: str,
    **options: Any,
) -> None:
    """`rest` holds the words after `--`."""
    kind = "RayJob" if cluster and cluster.startswith("rayjob/") else "RayCluster"
    cluster = cluster and cluster.removeprefix(f"{kind.lower()}/")
    for flag, value in (("--name", name), ("--cluster", cluster), ("--namespace", namespace)):
        if value is not None and not is_object_name(value):
            raise BadInput(
                f"{flag}: {value!r} is not a Kubernetes name: use lower-case letters, digits and dashes"
            )
    request, files = _request(words, rest, options)
    name = (
        name or re.sub(r"[^a-z0-9]+", "-", Path(request.paths[0]).stem.lower())[:63].strip("-") or "imported"
    )
    source = ", ".join(map(source_name, request.paths))
    try:
        converted = _converted(request, files, note)
    except InvalidSpec as error:
        raise BadInput(unknown.without_marks(f"{source}: {error}", "...")) from None
    for text in (*converted.notes, *_notes_on_idle_overrides(request, files, converted)):
        note(unknown.without_marks(text, "..."))
    try:
        spec = parse_spec({"clusterRef": {"name": cluster or name, "kind": kind}, **converted.spec})
        planner.validate(spec, ["rack"])
    except InvalidSpec as error:
        position = re.match(r"spec\.components\[(\d+)\]", error.path)
        about = f" for {converted.spec['components'][int(position[1])]['name']}" if position else ""
        raise BadInput(f"{source}: this makes no valid placement{about}: {error}") from None
    data = manifest({"name": name, "namespace": namespace}, spec)
    if converted.comments:
        # What was read is written in full, also where it is the default, and in the order of its comments.
        data["spec"] = {"clusterRef": data["spec"]["clusterRef"], **converted.spec}
    if converted.comments and output == "yaml":
        sys.stdout.write(_commented(dump_yaml(data), converted.comments))
    else:
        write_data(data, output)


def _request(words: Sequence[str], rest: Sequence[str], options: Any) -> tuple[_Request, LaunchFiles]:
    def is_setting(word: str) -> bool:
        return is_override(word) and not word.endswith(_SCRIPT_SUFFIXES) and not os.path.exists(word)  # noqa: PTH110

    paths = [word for word in words if not is_setting(word)]
    plain = list(takewhile(lambda word: not is_setting(word) and not word.startswith("--"), rest))
    settings = [*filter(is_setting, words), *rest[len(plain) :]]
    if not paths + plain:
        raise click.UsageError("Missing argument 'FILE'.")
    first = [*paths, *plain][0]
    files = LaunchFiles(first)
    if not _is_script(first, files):
        return _Request(paths + plain, settings, (), {}, **options), files
    if len(paths) > 1:
        raise BadInput(f"{paths[1]}: a script is imported by itself; write its arguments after --")
    variables = dict(word.split("=", 1) for word in settings if _VARIABLE.fullmatch(word))
    overrides = [word for word in settings if not _VARIABLE.fullmatch(word)]
    return _Request([first], overrides, tuple([*paths, *plain][1:]), variables, **options), files


def _is_script(path: str, files: LaunchFiles) -> bool:
    if path.endswith((*_SCRIPT_SUFFIXES, *_CONFIG_SUFFIXES)):
        return path.endswith(_SCRIPT_SUFFIXES)
    lines = (line.strip() for line in files.text(path).splitlines())
    first = next((line for line in lines if line and (line[0] != "#" or line.startswith("#!"))), "---")
    return not _CONFIG_START.match(first)


def _converted(request: _Request, files: LaunchFiles, tell: Callable[[str], None]) -> Converted:
    first, overrides = request.paths[0], request.overrides
    if _is_script(first, files):
        environment = {**os.environ, **request.variables, "PWD": str(Path.cwd())}
        path = str(Path.cwd() / first)
        script = Script(path, files.text(first), request.arguments, environment, files.script)
        needs = needs_of_script(script, overrides, files, request.framework, request.launch)
    else:
        kinds = (framework_of(path, files) for path in request.paths)
        framework = request.framework or next(filter(None, kinds), None)
        if framework == "slime":
            raise InvalidSpec("--from", "slime has no config; give the shell script that launches it")
        if framework not in ("verl", "nemo-rl"):
            return convert(_composed(request, files, tell), framework, request.gpus_per_host)
        needs = (verl if framework == "verl" else nemo_rl).needs_of_configs(request.paths, overrides, files)
    if request.gpus_per_host:
        tell("--gpus-per-host is not used: this framework's own settings give the GPUs on a node")
    return as_spec(needs, require_rack=request.require_rack)


def _composed(request: _Request, files: LaunchFiles, tell: Callable[[str], None]) -> dict[str, Any]:
    """An RLightning or RLinf config."""
    configs = []
    overrides = request.overrides
    for path in request.paths:

        def load(name: str, folder: Path = Path(path).parent) -> ConfigFile | None:
            paths = (files.find(f"{folder / name}{end}", elsewhere=False) for end in (".yaml", ".yml", ""))
            return next((files.config(found) for found in paths if found), None)

        composer = Composer.with_overrides(load, request.overrides, affects_placement)
        configs.append(with_section_key(composer.compose(files.config(path).data)))
        overrides = composer.without_choices(overrides)
        for missing in composer.missing:
            tell(f"defaults: {missing}.yaml is not beside {source_name(path)}; give it as a further FILE")
    config: dict[str, Any] = overridden(reduce(merged, configs), overrides)
    return config


def _notes_on_idle_overrides(request: _Request, files: LaunchFiles, converted: Converted) -> list[str]:
    """A misspelt key would otherwise pass in silence. Trying each override costs one more reading."""
    overrides = request.overrides
    starts = [at for at, word in enumerate(overrides) if is_override(word) or word.startswith("--")]
    fewer = {
        overrides[start]: replace(request, overrides=[*overrides[:start], *overrides[end:]])
        for start, end in zip(starts, [*starts[1:], len(overrides)], strict=False)
    }
    for name in request.variables:
        fewer[name] = replace(request, variables={n: v for n, v in request.variables.items() if n != name})
    idle = []
    for word, other in fewer.items():
        try:
            without = _converted(other, files, lambda text: None)
        except InvalidSpec:
            continue
        if (without.spec, without.comments) == (converted.spec, converted.comments):
            idle.append(word.partition("=")[0])
    return [f"these do not change the placement: {', '.join(idle)}"] if idle else []


def _commented(text: str, comments: Mapping[tuple[str | int, ...], str]) -> str:
    """Appends each comment to the first line of the part of the spec that it is about."""
    lines = text.splitlines()
    root: Any = yaml.compose(text, yaml.SafeLoader)
    for path, comment in comments.items():
        node = root
        for key in ("spec", *path):
            node = (
                node.value[key] if isinstance(key, int) else next(v for k, v in node.value if k.value == key)
            )
        lines[node.start_mark.line] += f"  # {printable(comment)}"
    return "\n".join(lines) + "\n"
