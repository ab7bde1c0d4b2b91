"""Works out how many replicas each worker group with `sized-by` should have. It does no I/O.

demand     plans the placement on its running pods and on pods that could be added, to see which it needs
resizing   turns the demand into new values for the worker groups
report     is what the placement's status says about it
"""
