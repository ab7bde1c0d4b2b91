"""Turns an assignment into a plan, with bundles, GPU numbers and groups. Start at `writing`."""
