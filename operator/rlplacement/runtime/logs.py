"""Logs as one JSON object a line. What a call passes as `extra` becomes fields."""

import logging

from pythonjsonlogger.json import JsonFormatter


def configure(level: str = "INFO") -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(
        JsonFormatter(
            "%(levelname)s %(name)s %(message)s",
            rename_fields={"levelname": "level", "name": "logger"},
            timestamp="time",
        )
    )
    # Libraries stay at WARNING whatever is asked: their debug output can hold objects and headers.
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("rlplacement").setLevel(level)
    # kopf runs in a thread of its own on purpose, and would warn of that at every start.
    logging.getLogger("kopf._core.reactor.running").setLevel(logging.ERROR)
    logging.captureWarnings(True)
