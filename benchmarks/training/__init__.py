"""The parts of the goodput benchmark: the job, the ways to run it, the faults, the sums and the plot."""
