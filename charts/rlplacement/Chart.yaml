apiVersion: v2
name: rlplacement
description: Topology-aware placement of reinforcement learning jobs on KubeRay
type: application
# `make generate` copies both from operator/rlplacement/version.py.
version: 0.3.0
appVersion: 0.3.0
# Scheduling gates and the webhooks' match conditions are stable from 1.30.
kubeVersion: ">=1.30.0-0"
keywords: [ray, kuberay, gpu, topology, reinforcement-learning]
annotations:
  artifacthub.io/license: Apache-2.0
