"""The command that runs a script in a pod as it was read here, and the files that it needs there."""

import os.path
import posixpath
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rlplacement.cli.importing.reading import Request
from rlplacement.cli.messages import BadInput, note
from rlplacement.importer import unknown
from rlplacement.importer.launch.script import launches_in, parses_options
from rlplacement.importer.launch.verl import ENTRY_POINTS
from rlplacement.importer.setting import Converted
from rlplacement.importer.shell import slurm
from rlplacement.importer.shell.commands import Command, Script, Trace

_FOLDER = "/job"
# `kubectl apply` copies each object into an annotation, which holds 256 KiB, with the text escaped.
_MAX_BYTES = 180_000
# The script is read as if it lay under this folder, which marks the paths that it derives from `$0`.
_BESIDE = "/the-scripts-own-place"
_FILE_NAME = re.compile(r"[^:*]+\.(py|sh|ya?ml|jsonl?|parquet|csv|txt|j2|jinja2?|env)")
_SYSTEM_PATH = re.compile(r"/(tmp|(bin|dev|etc|lib|proc|sbin|sys|usr)(/.*)?)?|\.+|~")
# Every image sets these for itself.
_AMBIENT = ("HOME", "HOSTNAME", "LD_LIBRARY_PATH", "PATH", "PWD", "PYTHONPATH", "SHELL", "TMPDIR", "USER")
_STARTS_ELSEWHERE = ("srun", "sbatch", "ssh", "kubectl", "docker", "torchrun")
_MANAGES_RAY = re.compile(
    r"\b(ray (start|stop|job submit)\b|(pkill|killall) (-\S+ )*(ray|python|gcs)[\w:.]*$)"
)


@dataclass(frozen=True)
class PodCommand:
    words: list[str]
    # By their paths in the pod. The script is the first.
    files: dict[str, bytes]
    manages_ray: bool


def pod_command(request: Request, converted: Converted, mounts: Sequence[str]) -> PodCommand:
    script = request.script
    assert script is not None
    content = _script_content(request)
    variables = _variables(request, script, converted)
    arguments = (*request.arguments, *request.overrides)
    own = os.path.normpath(script.path) if request.paths[0] != "-" else str(Path.cwd() / "run.sh")
    opened: list[str] = []

    def read(path: str) -> tuple[str, str] | None:
        opened.append(path)
        found = request.files.script(str(Path.cwd() / os.path.expanduser(path.removeprefix(_BESIDE))))  # noqa: PTH111
        return found and (path, found[1])

    environment = {**variables, "HOME": "~", "PWD": "."}
    trace = Script(_BESIDE + own, script.text, arguments, environment, read).trace()
    manages_ray = _manages_ray(request, trace)
    given = {word for command in trace.commands for word in command.words}
    lost = [word for word in request.overrides if word not in given and not parses_options(script.text)]
    at_home = {name: value for name, value in request.inherited.items() if name in _AMBIENT}
    as_run = replace(request, overrides=(), arguments=arguments, variables=variables, inherited=at_home)
    if lost or not as_run.leads_to(converted):
        what = " ".join(lost or request.overrides) or "this shell's variables"
        raise BadInput(
            f'{request.source}: {what} would not take effect in the job: end the launch with "$@", '
            "or write the value in the script"
        )

    files = {own: content}
    missing = []
    for path in dict.fromkeys([*opened, *_named_files(trace)]):
        local = path.removeprefix(_BESIDE)
        room = _MAX_BYTES - sum(map(len, files.values()))
        if local != path and local not in files and _can_carry(Path(local), room):
            files[local] = Path(local).read_bytes()
        elif local == path or local not in files:
            missing.append(path)
    if len(files) > 1:
        note(f"the job also carries these, which the script finds beside itself: {_listed(list(files)[1:])}")
    _note_missing(missing, mounts)
    _note_unset_variables(trace, request, variables)

    top = os.path.commonpath([posixpath.dirname(path) for path in files])
    in_pod = {posixpath.join(_FOLDER, os.path.relpath(path, top)): each for path, each in files.items()}
    assignments = [f"{name}={value}" for name, value in variables.items()]
    words = [*(["env"] if variables else []), *assignments, "bash", next(iter(in_pod)), *arguments]
    return PodCommand(words, in_pod, manages_ray)


def check_entrypoint(request: Request, mounts: Sequence[str]) -> bool:
    """Does the same checks for the entrypoint of a user's RayJob, and returns whether it manages Ray."""
    assert request.script is not None
    trace = request.script.trace()
    _note_missing([path for path in _named_files(trace) if os.path.exists(path)], mounts)  # noqa: PTH110
    return _manages_ray(request, trace)


def _manages_ray(request: Request, trace: Trace) -> bool:
    """Raises BadInput for a command that can't work inside a Ray job, even under `in-ray-job.sh`."""
    launches = [launch.command for launch in launches_in(trace)]
    problems, places = [], []
    for command in trace.commands:
        program, text = command.words[0], " ".join(command.words)
        if program in _STARTS_ELSEWHERE and (command.is_followed or command in launches):
            problems.append(f"{command.place} launches through {program}: keep only what that runs")
        elif _MANAGES_RAY.match(text) and not command.is_wrapped:
            places.append(command.place)
        elif (
            _MANAGES_RAY.search(text) and program not in ("ssh", "grep", "printf") and not command.is_followed
        ):
            problems.append(f"{command.place} manages Ray through another program or a path: take that away")
    if problems:
        listed = "".join(f"\n  {each}" for each in dict.fromkeys(problems))
        raise BadInput(f"{request.source}: this can't run inside a Ray job:{listed}")
    if places:
        note(
            f"the job skips what starts or ends Ray, and runs a submitted command in place: "
            f"{', '.join(dict.fromkeys(places))}"
        )
    return bool(places)


def _script_content(request: Request) -> bytes:
    path, text = request.paths[0], request.files.text(request.paths[0])
    # A pipe can be read only once.
    content = Path(path).read_bytes() if path != "-" and Path(path).is_file() else text.encode()
    if b"\r\n" in content or b"\0" in content:
        raise BadInput(f"{request.source}: bash can't run it: save it as UTF-8, with Unix line ends")
    if len(content) > _MAX_BYTES:
        raise BadInput(f"{request.source}: `kubectl apply` takes no script of over {_MAX_BYTES:,} bytes")
    return content


def _variables(request: Request, script: Script, converted: Converted) -> dict[str, str]:
    """Of this shell's variables, which may be secrets, the job gets only those that shape the placement."""
    mentioned = set(re.findall(r"\w+", " ".join(request.files.texts)))
    variables = {name: value for name, value in slurm.variables(script.text).items() if name in mentioned}
    variables = {name: value for name, value in variables.items() if not unknown.cause(value)}
    kept = {name: value for name, value in request.inherited.items() if name in mentioned or name in _AMBIENT}
    for name in sorted(kept.keys() - {*_AMBIENT}):
        fewer = {other: value for other, value in kept.items() if other != name}
        if replace(request, inherited=fewer).leads_to(converted):
            kept = fewer
    return variables | {name: kept[name] for name in kept if name not in _AMBIENT} | dict(request.variables)


def _note_unset_variables(trace: Trace, request: Request, given: Collection[str]) -> None:
    causes = "\n".join(
        cause for each in launches_in(trace) for cause in unknown.causes(" ".join(each.command.words))
    )
    unset = re.findall(r"^\$([A-Za-z_]\w*), which is not set", causes, re.MULTILINE)
    read = re.findall(r"\$\{?(\w+)", " ".join(request.files.texts))
    names = [name for name in (*unset, *filter(request.inherited.__contains__, read)) if name not in _AMBIENT]
    if names := [name for name in dict.fromkeys(names) if name not in given]:
        note(
            f"the job does not set {', '.join(names)}, which the script reads: "
            "add NAME=VALUE, or give a --pod-template that takes it from a Secret"
        )


def _named_files(trace: Trace) -> Iterator[str]:
    """The words that exist here as a file or a folder, or that are named like a file."""
    for command in trace.commands:
        for text in _values(command):
            path = posixpath.normpath(text if text.startswith("~") else posixpath.join(command.folder, text))
            local = os.path.expanduser(path.removeprefix(_BESIDE))  # noqa: PTH111
            exists = os.path.isfile(local) or ("/" in text and os.path.isdir(local))  # noqa: PTH112, PTH113
            is_own = path in command.files or _SYSTEM_PATH.fullmatch(path) or unknown.cause(path)
            if (exists or _FILE_NAME.fullmatch(text)) and not is_own:
                yield path


def _values(command: Command) -> Iterator[str]:
    if command.words[0] in ("mkdir", "rm", "tee", "touch"):
        return
    for previous, word in zip(("", *command.words), command.words, strict=False):
        module = f"{word.replace('.', '/')}.py"
        if previous == "-m" and word not in ENTRY_POINTS and os.access(module, os.R_OK):
            yield module
        # Hydra looks for the name of a config among the framework's own.
        if "--config-name" not in (previous, word.partition("=")[0]):
            yield from filter(None, re.split(r"""[\[\]'",]+ *""", word.rpartition("=")[2]))


def _can_carry(path: Path, room: int) -> bool:
    # A ConfigMap is no place for secrets, which is what a file such as `.env` tends to hold.
    may_be_secret = re.search(r"^\.|\.env$|secret|credential|token\b|keys?\b", path.name, re.IGNORECASE)
    return os.access(path, os.R_OK) and path.is_file() and path.stat().st_size <= room and not may_be_secret


def _note_missing(paths: Sequence[str], mounts: Sequence[str]) -> None:
    if missing := [path for path in paths if not any(Path(path).is_relative_to(each) for each in mounts)]:
        note(
            f"the pods will not have these unless the image does: {_listed(missing)}. "
            "Put them on a --volume, and name them by their paths there"
        )


def _listed(paths: Sequence[str]) -> str:
    return ", ".join(
        dict.fromkeys(unknown.without_marks(each.removeprefix(_BESIDE), "...") for each in paths)
    )
