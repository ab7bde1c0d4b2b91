"""Works out how many replicas each worker group with `sized-by` should have. It does no I/O.

new_pods   makes up the pods that could be added, for an assignment to choose from
resizing   turns the stored plans and assignments into new values for the worker groups
report     is what the placement's status says about it
"""
