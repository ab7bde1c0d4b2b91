"""Reads Kubernetes objects, with no I/O, into the `inventory` of hosts that a plan may use.

- `levels`: the levels, their label keys, and a node's domains.
- `nodes`: each node as one host.
- `candidates`: the hosts that pods with no node yet could become. It builds on what KubeRay makes of a
  group (`kuberay`), what a pod takes from its node (`pods`), and where it may go (`node_rules`).
"""
