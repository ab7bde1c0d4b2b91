# verl with standalone rollout, on nodes with 2 GPUs. Switch it on with one variable:
#
#   RLPLACEMENT_VERL=verl python -m verl.trainer.main_ppo trainer.nnodes=2 trainer.n_gpus_per_node=2 ...
#
# Run against verl 0.9.1: its resource pools, worker groups and standalone replicas, with no model.
apiVersion: rlplacement.io/v1alpha1
kind: RLPlacement
metadata: {name: verl}
spec:
  clusterRef: {name: ray}
  components:
  - name: train
    workers: 4                        # trainer.nnodes x trainer.n_gpus_per_node
    resources: {gpu: 1, cpu: 1}
    segments:
    - {size: 2, required: host}       # trainer.n_gpus_per_node
    topology: {required: rack}
  - name: rollout
    replicas: 2                       # engines
    workers: 1                        # the GPUs of one engine
    resources: {gpu: 1, cpu: 1}
