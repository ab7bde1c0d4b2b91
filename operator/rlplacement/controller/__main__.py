"""Starts the controller, as `python -m rlplacement.controller`."""

import argparse
import asyncio
import logging

from rlplacement.controller.app import serve
from rlplacement.runtime import logs
from rlplacement.runtime.settings import Settings
from rlplacement.version import __version__

parser = argparse.ArgumentParser(
    description="The rlplacement controller. It is set up by RLPLACEMENT_* variables."
)
parser.add_argument("--port", type=int, default=8080, help="for probes and metrics")
arguments = parser.parse_args()
try:
    settings = Settings.from_environment()
except ValueError as error:
    parser.error(str(error))
logs.configure(settings.log_level)
if settings.chart_version != __version__:
    logging.getLogger("rlplacement.controller").warning(
        "the chart is at %s, but this image is at %s", settings.chart_version, __version__
    )
asyncio.run(serve(settings, arguments.port))
