"""The only place that builds hosts, so that the command line, steering and the controller agree on them.

Nothing here does I/O. `inventory` defines a host, and the other modules go from objects to hosts:

    Kubernetes   objects      the parts of nodes, pods and RayClusters that we read
                 levels       the label keys of each level, and a node's domains
                 fabrics      the domains of a stored plan that took two fabrics for one
                 nodes        whether a node is usable; node_rules: whether it admits a given pod
                 gpu_kinds    which nodes have like GPUs
                 risk         the signs that a node may go; notices, notice_lifecycle: since when
                 pods         what a pod takes from its node; kuberay: what it offers to Ray
                 devices      claims as countable resources, from device_catalog and device_selectors
                 pod_affinity what a pod's affinity to other pods asks of its node
                 capacity     what each node has left; holders: whose pods have its GPUs
                 hosts        whole nodes, and pods that have a node, as hosts
                 candidates   the hosts that pods without a node could become
    Ray          ray_state    what Ray reports about its nodes, groups and actors
                 live_hosts   Ray's nodes joined with their pods; plain_hosts: the same without Kubernetes
                 ray_resources   what a placement may use of those nodes
"""
