"""The spec, the hosts and the previous plan, in the form that later stages read. Start at `request`."""
