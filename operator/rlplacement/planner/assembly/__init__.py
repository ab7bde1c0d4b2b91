"""Turns a placement into a plan: bundles, GPU numbers and groups. Start at `writing`."""
