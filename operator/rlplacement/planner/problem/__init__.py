"""The problem that both searches solve: what to place, under which rules, at what cost. Start at `units`."""
