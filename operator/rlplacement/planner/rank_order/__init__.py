"""Makes ranks follow the tree, once a search has chosen the hosts. None of it raises the cost."""
