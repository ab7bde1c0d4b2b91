"""Sorts the words of `rlplacement import`, and has the importer read the files that they name."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import takewhile
from pathlib import Path
from typing import Any

import click

from rlplacement import planner
from rlplacement.api.errors import InvalidSpec
from rlplacement.api.parsing import parse_spec
from rlplacement.api.spec import PlacementSpec
from rlplacement.cli.files.documents import source_name
from rlplacement.cli.files.launch_files import LaunchFiles
from rlplacement.cli.importing.user_job import UserJob, find_user_job
from rlplacement.cli.messages import BadInput, note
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

_SCRIPT_SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch", ".sub")
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
# A config has a key at the start of its first line that is no comment.
_CONFIG_START = re.compile(r"""[-{%]|\[(?!\[? [-$!"])|["']?[\w.@/-]+["']?\s*:(\s|$)""")
_VARIABLE = re.compile(r"[A-Z][A-Z0-9_]*=.*", re.DOTALL)


@dataclass(frozen=True)
class Request:
    files: LaunchFiles
    paths: Sequence[str]
    overrides: Sequence[str]
    framework: str | None
    gpus_per_host: int | None
    require_rack: bool
    launch: int | None
    # A script's `$1` and so on, and the variables that it finds set: by the command line, and by the shell.
    arguments: tuple[str, ...] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    inherited: Mapping[str, str] = field(default_factory=dict)
    job: UserJob | None = None

    @property
    def source(self) -> str:
        return ", ".join(map(source_name, self.paths))

    @property
    def script(self) -> Script | None:
        first = self.paths[0]
        if self.job:
            return self.job.script(self.variables, self.files)
        if not _is_script(first, self.files):
            return None
        environment = {**self.inherited, **self.variables, "PWD": str(Path.cwd())}
        return Script(
            str(Path.cwd() / first), self.files.text(first), self.arguments, environment, self.files.script
        )

    def read(self, *, note_idle: bool = True) -> Converted:
        """Prints the notes, and raises BadInput."""
        try:
            converted = _converted(self, note)
        except InvalidSpec as error:
            raise BadInput(unknown.without_marks(f"{self.source}: {error}", "...")) from None
        for text in (*converted.notes, *(_notes_on_idle_overrides(self, converted) if note_idle else ())):
            note(unknown.without_marks(text, "..."))
        return converted

    def leads_to(self, converted: Converted) -> bool:
        try:
            own = _converted(self, lambda text: None)
        except InvalidSpec:
            return False
        return (own.spec, own.comments) == (converted.spec, converted.comments)

    def valid_spec(self, converted: Converted, cluster: str, kind: str) -> PlacementSpec:
        try:
            spec = parse_spec({"clusterRef": {"name": cluster, "kind": kind}, **converted.spec})
            planner.validate(spec, ["rack"])
        except InvalidSpec as error:
            position = re.match(r"spec\.components\[(\d+)\]", error.path)
            about = f" for {converted.spec['components'][int(position[1])]['name']}" if position else ""
            raise BadInput(f"{self.source}: this makes no valid placement{about}: {error}") from None
        return spec


def read_request(words: Sequence[str], rest: Sequence[str], *options: Any) -> Request:
    """`options` are the fields of a Request from `framework` to `launch`."""

    def is_setting(word: str) -> bool:
        return is_override(word) and not word.endswith(_SCRIPT_SUFFIXES) and not os.path.exists(word)  # noqa: PTH110

    paths = [word for word in words if not is_setting(word)]
    plain = list(takewhile(lambda word: not is_setting(word) and not word.startswith("--"), rest))
    settings = [*filter(is_setting, words), *rest[len(plain) :]]
    if not paths + plain:
        raise click.UsageError("Missing argument 'FILE'.")
    first, *arguments = *paths, *plain
    files = LaunchFiles(first)
    if not arguments and not files.text(first).strip():
        raise BadInput(f"{source_name(first)}: is empty; expected a script, a RayJob or a config")
    job = None if _is_script(first, files) else find_user_job(first, files)
    if not job and not _is_script(first, files):
        return Request(files, paths + plain, settings, *options)
    if job and arguments:
        raise BadInput(
            f"{arguments[0]}: a RayJob is imported by itself, with its ConfigMaps in the same file"
        )
    if len(paths) > 1:
        raise BadInput(f"{paths[1]}: a script is imported by itself; write its arguments after --")
    variables = dict(word.split("=", 1) for word in settings if _VARIABLE.fullmatch(word))
    request = Request(files, [first], [word for word in settings if not _VARIABLE.fullmatch(word)], *options)
    return replace(request, arguments=tuple(arguments), variables=variables, inherited=os.environ, job=job)


def _is_script(path: str, files: LaunchFiles) -> bool:
    if path.endswith((*_SCRIPT_SUFFIXES, *_CONFIG_SUFFIXES)):
        return path.endswith(_SCRIPT_SUFFIXES)
    lines = (line.strip() for line in files.text(path).splitlines())
    first = next((line for line in lines if line and (line[0] != "#" or line.startswith("#!"))), "---")
    return not _CONFIG_START.match(first)


def _converted(request: Request, tell: Callable[[str], None]) -> Converted:
    files, overrides = request.files, request.overrides
    if script := request.script:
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


def _composed(request: Request, files: LaunchFiles, tell: Callable[[str], None]) -> dict[str, Any]:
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


def _notes_on_idle_overrides(request: Request, converted: Converted) -> list[str]:
    """A misspelt key would otherwise pass in silence. Trying each override costs one more reading."""
    overrides = request.overrides
    starts = [at for at, word in enumerate(overrides) if is_override(word) or word.startswith("--")]
    fewer = {
        overrides[start]: replace(request, overrides=[*overrides[:start], *overrides[end:]])
        for start, end in zip(starts, [*starts[1:], len(overrides)], strict=False)
    }
    for name in request.variables:
        fewer[name] = replace(request, variables={n: v for n, v in request.variables.items() if n != name})
    idle = [word.partition("=")[0] for word, other in fewer.items() if other.leads_to(converted)]
    return [f"these do not change the placement: {', '.join(idle)}"] if idle else []
