# slime with separate rollout GPUs, on nodes with 2 GPUs. Change one line of its train.py:
#
#   pgs = rlplacement.frameworks.slime.create_placement_groups(args, "slime")
#
# Run once against slime 0.3.1: its RayTrainGroup, with no model. Its SGLang engines were not run.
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
  - name: rollout                     # one replica, as slime takes one group for all engines
    workers: 2                        # --rollout-num-gpus
    resources: {gpu: 1, cpu: 1}
    segments:
    - {size: 2, required: host}       # --rollout-num-gpus-per-engine
