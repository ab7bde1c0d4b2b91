"""The chaos run of `e2e/chaos`, on the simulation: the same job and checks, and more kinds of fault."""
