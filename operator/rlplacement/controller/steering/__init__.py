"""Gathers what `rlplacement.steering` decides on, and carries its decisions out.

`clusters` is the loop. It reads `snapshots` and the nodes' `usage`, keeps its choices in the `slot_store`,
patches and deletes `pods`, and has its `reporter` say why any pods stay gated.
"""
