"""These make Kubernetes and Ray match what is stored, and report on it.

sizes    sets the replicas of worker groups
pods     lifts gates, evicts pods, and forces out those of dead nodes
events   says why pods stay gated
groups   creates and removes a placement's groups, tells its drivers, and writes its status
sweeps   removes the groups of placements that are gone
"""
