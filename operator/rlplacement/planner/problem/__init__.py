"""What both searches share: the things to place, their cost and its bounds. Start at `units`."""
