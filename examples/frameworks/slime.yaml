# slime with separate rollout GPUs, on nodes with 2 GPUs. Change one line of its train.py:
#
#   pgs = rlplacement.frameworks.slime.create_placement_groups(args, "slime")
#
# Run against slime 0.3.1: its trainer group and its starting and restarting of engines, with no model.
apiVersion: rlplacement.io/v1alpha1
kind: RLPlacement
metadata: {name: slime}
spec:
  clusterRef: {name: ray}
  components:
  - name: actor
    workers: 4                        # --actor-num-nodes x --actor-num-gpus-per-node
    resources: {gpu: 1, cpu: 1}
    segments:
    - {size: 2, required: host}
    topology: {required: rack}
  - name: rollout
    replicas: 1                       # --rollout-num-gpus / --rollout-num-gpus-per-engine
    workers: 2                        # --rollout-num-gpus-per-engine
    resources: {gpu: 1, cpu: 1}
    topology: {required: host}
  pools:
  - {name: rollout, gpusPerHost: 2}   # --num-gpus-per-node: slime takes a node's engines to share a host
