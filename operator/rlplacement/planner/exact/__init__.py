"""The exact stage, for problems that are small enough: an integer program, solved term by term."""

from rlplacement.planner.exact.stages import find_any, improve

__all__ = ["find_any", "improve"]
