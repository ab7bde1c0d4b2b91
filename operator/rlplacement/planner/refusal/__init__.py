"""Words a refusal. Start at `explanation`."""
