"""Explains why a job does not fit, and what would make it fit. Start at `explanation`."""
