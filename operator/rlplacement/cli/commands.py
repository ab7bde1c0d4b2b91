"""The commands and their flags. Each imports its work when it runs, so that help and completion are quick."""

import gc
import importlib.util
import io
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import click
from click.shell_completion import ShellComplete, get_completion_class

from rlplacement.cli.kubectl import Kubectl
from rlplacement.cli.messages import BadInput
from rlplacement.version import __version__

_Command = TypeVar("_Command", bound=Callable[..., Any])

# Python exits with 1 after a crash, but here 1 means that a job does not fit.
EXIT_BUG = 3
EXIT_INTERRUPTED = 130
EXIT_BROKEN_PIPE = 141


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit):
            raise
        except KeyboardInterrupt:
            ctx.exit(EXIT_INTERRUPTED)
        except BrokenPipeError:
            # Without this, Python reports the broken pipe again when it flushes stdout at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(EXIT_BROKEN_PIPE)
        except Exception as error:
            if os.environ.get("RLPLACEMENT_DEBUG"):
                raise
            click.echo(f"Error: rlplacement failed: {error!r}. RLPLACEMENT_DEBUG=1 shows where.", err=True)
            ctx.exit(EXIT_BUG)


def _store_kubectl_flag(ctx: click.Context, parameter: click.Parameter, value: str | None) -> None:
    if value is not None:
        ctx.obj = replace(ctx.obj, **{str(parameter.name): value})


def _cluster_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Adds kubectl's flags, before or after the command's name, and passes the command a Kubectl."""
    for flags, text in (
        (["--kubeconfig"], "The kubeconfig file to use."),
        (["--context"], "The kubeconfig context to use."),
        (["-n", "--namespace"], "The namespace; by default the context's."),
    ):
        command = click.option(*flags, help=text, expose_value=False, callback=_store_kubectl_flag)(command)
    return click.pass_obj(command)


def _output(*formats: str) -> Callable[[_Command], _Command]:
    choice = click.Choice(formats)
    return click.option(
        "-o", "--output", type=choice, default=formats[0], show_default=True, help="The format."
    )


def _job_files(text: str) -> Callable[[_Command], _Command]:
    files = click.option(
        "-f",
        "--filename",
        "files",
        type=click.Path(allow_dash=True, readable=False),
        metavar="FILE",
        multiple=True,
        required=True,
        help=f"{text}; - is standard input.",
    )
    return lambda command: click.argument("name", required=False)(files(command))


def _topology_flags(command: _Command) -> _Command:
    command = click.option(
        "--gpu-resource",
        "gpu_resources",
        metavar="NAME",
        multiple=True,
        help="A node resource to count as GPUs, beside those of NVIDIA, AMD and Intel.",
    )(command)
    command = click.option(
        "--level",
        "levels",
        metavar="NAME=KEY",
        multiple=True,
        help="A level and its node label, wide to narrow. Replaces the default levels. "
        "Repeat a name to add keys.",
    )(command)
    return click.option(
        "--nodes",
        type=click.Path(allow_dash=True, readable=False),
        metavar="FILE|SHAPE",
        help="The output of `kubectl get nodes -o json`, or racks x hosts x GPUs such as 4x18x4. "
        "Without it, the live cluster.",
    )(command)


def _placement_names(ctx: click.Context, _: click.Parameter, start: str) -> list[str]:
    try:
        found = ctx.obj.run("get", "rlplacements", "-o", "jsonpath={.items[*].metadata.name}", seconds=5)
    except BadInput:
        return []
    return [name for name in found.split() if name.startswith(start)]


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110, "obj": Kubectl()},
)
@click.version_option(__version__, message="rlplacement %(version)s")
@_cluster_flags
def rlplacement(_: Kubectl) -> None:
    """Plan and inspect the placement of RL jobs on KubeRay, from the rack to the rank."""


@rlplacement.command()
@_job_files("A file or folder with the RLPlacement, its RayCluster or RayJob, or both")
@_topology_flags
@click.option(
    "--whole-nodes", is_flag=True, help="Take each node as one host, whatever pods the files describe."
)
@_output("text", "wide", "json", "yaml", "svg", "manual")
@_cluster_flags
def plan(kubectl: Kubectl, /, **options: Any) -> None:
    """Show where a job would go, and change nothing.

    NAME chooses among several placements. Exits with 0 for a plan, 1 if the job does not fit, and 2 for
    bad input.

    \b
      rlplacement plan -f placement.yaml --nodes 4x18x4
      rlplacement plan -f placement.yaml --nodes nodes.json -o json
    """
    from rlplacement.cli.plan import run

    sys.exit(run(kubectl, **options))


@rlplacement.command()
@_job_files("A file or folder with the RLPlacement and its RayCluster or RayJob")
@click.option(
    "--for",
    "target",
    type=click.Choice(["kueue", "kai"], case_sensitive=False),
    required=True,
    help="The scheduler that will choose the nodes.",
)
@click.option("--queue", metavar="NAME", help="The queue to put the job in.")
@click.option("--topology", metavar="NAME", help="The name of KAI's Topology object.")
@_topology_flags
@_output("yaml", "json")
@_cluster_flags
def export(kubectl: Kubectl, /, **options: Any) -> None:
    """Rewrite a job's worker groups for Kueue or KAI.

    The scheduler's topology-aware placement then delivers pods that the placement fits. All objects of the
    files are written out. Exits with 1 if the placement requires something that the scheduler can't
    express, or does not fit on the nodes even when they are empty.

    \b
      rlplacement export -f job.yaml --for kueue --queue research | kubectl apply -f -
    """
    from rlplacement.cli.export import run

    sys.exit(run(kubectl, **options))


@rlplacement.command()
@click.argument("name", shell_complete=_placement_names)
@_output("text", "wide", "json", "yaml", "svg")
@_cluster_flags
def status(kubectl: Kubectl, name: str, output: str) -> None:
    """Draw a live placement, with what is broken or awaited."""
    from rlplacement.cli.status import run

    run(kubectl, name, output)


@rlplacement.command()
@click.argument("name", shell_complete=_placement_names)
@_output("text", "json", "yaml", "svg")
@_cluster_flags
def history(kubectl: Kubectl, name: str, output: str) -> None:
    """Show what a job has lost, when, to what, and on which nodes.

    \b
      rlplacement history grpo
      rlplacement history grpo -o svg > timeline.svg
    """
    from rlplacement.cli.history import run

    run(kubectl, name, output)


@rlplacement.command()
@_topology_flags
@_output("text", "wide", "json", "yaml")
@_cluster_flags
def topology(kubectl: Kubectl, /, **options: Any) -> None:
    """Show the levels, their labels and the nodes that lack one."""
    from rlplacement.cli.topology import run

    run(kubectl, **options)


@rlplacement.command()
@click.option("-A", "--all-namespaces", is_flag=True, help="Check the Ray clusters of every namespace.")
@_output("text", "json", "yaml")
@_cluster_flags
def doctor(kubectl: Kubectl, all_namespaces: bool, output: str) -> None:
    """Check the installation and say how to mend it.

    Exits with 1 if a check fails. It changes nothing.
    """
    from rlplacement.cli.doctor import run

    sys.exit(run(kubectl, all_namespaces, output))


class _KeepsRest(click.Command):
    """click drops a `--`, but here it tells the script's own arguments from further files."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        at = args.index("--") if "--" in args else len(args)
        left = super().parse_args(ctx, args[:at])
        ctx.params["rest"] = tuple(args[at + 1 :])
        return left


def _positive_seconds(_: click.Context, __: click.Parameter, value: float | None) -> float | None:
    # click's own ranges let "nan" through.
    if value is not None and not value > 0:
        raise click.BadParameter("must be a number of seconds above 0")
    return value


_stall_seconds = click.option(
    "--stall-seconds",
    type=float,
    metavar="N",
    callback=_positive_seconds,
    help="Restart a job that finishes no step for this long; by default from the job's own history.",
)


@rlplacement.command("import", cls=_KeepsRest)
@click.argument(
    "paths",
    metavar="FILE... [KEY=VALUE]... [-- ARGUMENT...]",
    nargs=-1,
    type=click.Path(allow_dash=True, readable=False),
)
@click.option(
    "-f", "--filename", "files", type=click.Path(allow_dash=True), multiple=True, help="Same as FILE."
)
@click.option(
    "--from",
    "framework",
    type=click.Choice(["verl", "slime", "nemo-rl", "rlightning", "rlinf"], case_sensitive=False),
    help="The framework; by default told from the file.",
)
@click.option("--name", help="The name of the placement or the job; by default from the file's.")
@click.option("--cluster", help="The RayCluster's name, or rayjob/NAME; by default the placement's name.")
@click.option(
    "--gpus-per-host",
    type=click.IntRange(1, 1024),
    help="The GPUs on a node, which an RLinf config does not say.",
)
@click.option("--require-rack", is_flag=True, help="Groups wider than a host require a rack, not prefer one.")
@click.option("--launch", type=click.IntRange(1), help="Which of a script's launches to read, from 1.")
@click.option("--image", help="Write the whole job, which runs in this image of the framework.")
@click.option(
    "--volume", "volumes", metavar="CLAIM:PATH", multiple=True, help="A volume claim to mount in every pod."
)
@click.option(
    "--spares", type=click.IntRange(0, 1000), help="Hosts to keep empty in each of the job's racks."
)
@_stall_seconds
@click.option("--priority-class", metavar="NAME", help="The PriorityClass of the pods.")
@click.option("--queue", metavar="NAME", help="The Kueue queue. The job then has a fixed size.")
@click.option("--pod-template", type=click.Path(readable=False), help="A file with a pod to start from.")
@click.option(
    "--compute-domain/--no-compute-domain",
    default=None,
    help="Whether to write a ComputeDomain; by default, if the nodes share NVLink cliques.",
)
@click.option(
    "--operator-image", help="Where the client is copied from; by default the installation's image."
)
@_topology_flags
@_output("yaml", "json")
@_cluster_flags
def import_config(
    kubectl: Kubectl, /, paths: tuple[str, ...], files: tuple[str, ...], **options: Any
) -> None:
    """Turn a launch script or a config into an RLPlacement, or into a whole job.

    It reads scripts and RayJobs that launch verl, slime or NeMo-RL, and configs of verl, NeMo-RL, RLightning
    and RLinf. A script is never run. What can't be known or carried over is named on standard error. Only
    with --image does it read the cluster.

    \b
      rlplacement import run_grpo.sh --image IMAGE --volume checkpoints:/data | kubectl apply -f -
      rlplacement import run_grpo.sh trainer.nnodes=4
      NNODES=4 rlplacement import run_grpo.sh
      rlplacement import run-qwen3.sh -- --rollout-num-gpus 64
    """
    from rlplacement.cli.importing import run

    run(kubectl, paths + files, **options)


@rlplacement.command("run", context_settings={"allow_interspersed_args": False})
@click.argument("command", metavar="-- COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED)
@_stall_seconds
@click.option(
    "--max-restarts",
    type=click.IntRange(0),
    metavar="N",
    default=3,
    show_default=True,
    help="How often in a row the job may crash or stall with no progress, and be restarted.",
)
@click.option("--placement", metavar="NAME", help="The placement, if the Ray cluster has several.")
def run_command(**options: Any) -> None:
    """Run a job, and restart it after moves, losses and hangs.

    This is a RayJob's entrypoint: it runs inside the Ray cluster. It waits until the placement is Ready, and
    passes on the command's output, signals and exit code.

    \b
      rlplacement run -- bash run_grpo.sh
    """
    if importlib.util.find_spec("ray") is None:
        raise BadInput("`rlplacement run` runs inside a Ray cluster, and Ray is not installed here")
    from rlplacement.launcher.loop import run

    sys.exit(run(**options))


@rlplacement.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the completion script for a shell.

    \b
      source <(rlplacement completion bash)
    """
    completer = get_completion_class(shell)
    assert completer is not None
    click.echo(completer(rlplacement, {}, "rlplacement", "_RLPLACEMENT_COMPLETE").source())


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # Large inputs create millions of long-lived objects, which frequent collections would scan in vain.
    gc.set_threshold(200_000, 50, 100)
    rlplacement(
        prog_name="kubectl rlplacement" if "kubectl-" in sys.argv[0].rpartition("/")[2] else "rlplacement"
    )


def complete_for_kubectl() -> None:
    """kubectl runs this with the words so far. It reads one choice a line, and last a directive."""
    *words, start = sys.argv[1:] or [""]
    items = ShellComplete(rlplacement, {}, "rlplacement", "").get_completions(words, start)
    for item in items:
        if item.type == "plain":
            click.echo(f"{item.value}\t{item.help}" if item.help else item.value)
    # 0 lets the shell offer file names, and 4 forbids it.
    click.echo(":0" if any(item.type == "file" for item in items) else ":4")
