"""The controller: gather one snapshot, decide, act. Any event only means "look again"."""
