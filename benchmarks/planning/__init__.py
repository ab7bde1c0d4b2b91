"""The jobs, baselines and plot of the planner's benchmarks."""
