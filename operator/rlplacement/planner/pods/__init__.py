"""Plans on pods that have no node yet, for the command line, steering and advice alike.

planning      chooses the pods' nodes so that a placement fits on them
filling       decides which workers share each pod, and `packing` then finds nodes for exactly those pods
node_search   finds nodes for pods under plain `constraints`, where no new plan is needed
estimate      guesses how many pods of each shape to offer to that, where their number is free
autoscaling   works out how many more pods a cluster would need
"""
