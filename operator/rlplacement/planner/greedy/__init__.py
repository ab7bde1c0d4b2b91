"""The greedy search, for jobs of any size. Start at `attempts`."""
