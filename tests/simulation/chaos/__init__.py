"""The chaos run of `e2e/chaos`, on the simulation: the same job, the same faults and more, the same checks."""
