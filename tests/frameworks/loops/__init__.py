"""Runs a framework's own script and loop, with stand-ins for the workers, which would need CUDA.

Each module is a command that takes the framework's own arguments. It calls nothing of rlplacement.

slime and NeMo-RL are not on PyPI, so by default their scripts and loops are the outlines in `stand_ins`.
Set SLIME_SOURCE or NEMO_RL_SOURCE to a checkout, and the same tests run the framework's own.
"""

import os
from pathlib import Path

OUTLINES = Path(__file__).parents[1] / "stand_ins"


def source_of(framework):
    return Path(os.environ.get(f"{framework.upper()}_SOURCE") or OUTLINES)
