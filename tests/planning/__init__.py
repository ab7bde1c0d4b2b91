"""What judges the planner in tests and benchmarks. None of it shares logic with the search."""
