"""The variables in which Slurm tells a script of the nodes and GPUs that were asked for."""

import re
from collections.abc import Sequence

from rlplacement.importer import unknown
from rlplacement.importer.shell import conditions


def variables(script: str, command_line: Sequence[str] = ()) -> dict[str, str]:
    """As in `sbatch`, its own command line overrides the script's `#SBATCH` lines."""
    lines = re.findall(r"^#SBATCH\s([^#\n]*)", script, re.MULTILINE)
    options = re.sub("[\"']", "", " ".join(["", *lines, *command_line]))

    def last(option: str) -> str | None:
        values = re.findall(rf"\s(?:{option})(\S+)", options)
        # A GPU's model may come first, as in `h100:8`.
        count = values[-1].partition(",")[0].rpartition(":")[2] if values else None
        if count is None or re.fullmatch("[1-9][0-9]{0,8}", count) or unknown.cause(count):
            return count
        return unknown.mark(f"what Slurm gives for {values[-1]!r}")

    def combined(one: str | None, sign: str, other: str | None) -> str | None:
        if not one or not other:
            return None
        return conditions.calculated(f"{one} {sign} {other}", "the options of sbatch")

    nodes, gpus = last(r"--nodes[=\s]+|-N\s*"), last(r"--gpus[=\s]+|-G\s*")
    per_node = (
        last(r"--gpus-per-node[=\s]+|--gres[=\s]+(?:\S+,)?gpu:")
        or combined(last(r"--gpus-per-task[=\s]+"), "*", last(r"--ntasks-per-node[=\s]+"))
        or combined(gpus, "/", nodes)
    )
    known = {
        "SLURM_NNODES": nodes,
        "SLURM_JOB_NUM_NODES": nodes,
        "SLURM_GPUS": gpus,
        "SLURM_GPUS_PER_NODE": per_node,
        "SLURM_GPUS_ON_NODE": per_node,
    }
    return {name: value for name, value in known.items() if value}
