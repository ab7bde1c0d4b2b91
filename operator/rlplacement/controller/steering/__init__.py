"""Gathers what `rlplacement.steering` decides on, and carries its decisions out."""

from rlplacement.controller.steering.duty import Steering

__all__ = ["Steering"]
