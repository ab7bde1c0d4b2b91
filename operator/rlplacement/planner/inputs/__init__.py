"""Indexes the spec, the hosts and the previous plan for the later stages. Start at `request`."""
