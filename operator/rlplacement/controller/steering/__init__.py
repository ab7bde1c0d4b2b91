"""Gathers what `rlplacement.steering` decides on, and carries its decisions out.

`duty` is the loop. It gathers from `scenes` and `usage`, stores in `tables`, acts on `pods`, and has its
`reporter` say why pods stay gated.
"""

from rlplacement.controller.steering.duty import Steering

__all__ = ["Steering"]
