"""Exchanges the fillings of some blocks for others, until together they hold every item.

On a cluster with no room to spare, the last item may fit only if many blocks change at once, each giving up
some items for others. This is a beam search over the blocks, whose state is what the job is still missing.
"""

from collections.abc import Sequence

import numpy as np

from rlplacement.planner.budget import Budget
from rlplacement.planner.inputs.bulk import Numbers

_BEAM_WIDTH = 300


def best_exchanges(changes: Sequence[Numbers], missing: Numbers, sizes: Numbers, budget: Budget) -> list[int]:
    """Chooses one of each block's `changes`, so that the items that are still missing are as small as can be.

    A change is a row with the items that the block gains or loses. The first one must change nothing.
    """
    states, shortfalls, steps = missing[None], np.maximum(missing[None], 0) @ sizes, []
    # Rows are compared by a hash, which is far quicker. Two that collide only cost the beam one state.
    factors = np.cumprod(np.full(len(sizes), 1_000_003))
    for options in changes:
        if not shortfalls[0]:
            break
        budget.spend(60 + len(states) * len(options) // 6)
        reached = (states[None] - options[:, None]).reshape(-1, len(sizes))
        distinct = np.unique(reached @ factors, return_index=True)[1]
        shortfalls = np.maximum(reached[distinct], 0) @ sizes
        order = np.argsort(shortfalls, kind="stable")[:_BEAM_WIDTH]
        steps.append(np.divmod(distinct[order], len(states)))
        states, shortfalls = reached[distinct[order]], shortfalls[order]
    chosen, state = [0] * len(changes), 0
    for block, (option_of, earlier_state) in reversed(list(enumerate(steps))):
        chosen[block], state = int(option_of[state]), earlier_state[state]
    return chosen
