"""A seeded run of faults against the real cluster: `make chaos`."""
