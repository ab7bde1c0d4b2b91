# NeMo-RL's DeepSeek-V3 recipe: 32 GB200 nodes of 4 GPUs, where training and generation take turns.
apiVersion: rlplacement.io/v1alpha1
kind: RLPlacement
metadata:
  name: nemo-rl-deepseek-v3
spec:
  clusterRef: {name: ray}
  strategy: Colocate              # rollout lies under train, on the same 128 GPUs
  topology:
    required: zone
    maxHostsPer: {rack: 16}       # leaves 2 of an NVL72 rack's 18 nodes for repairs
  components:
  - name: train
    workers: 128                  # TP 1, PP 8, EP 16
    resources: {gpu: 1, cpu: 2}
    segments:
    - {size: 64, required: rack}  # so every expert group of 16 stays on one NVLink fabric
  - name: rollout
    replicas: 4                   # engines
    workers: 32
    resources: {gpu: 1, cpu: 1}
    topology: {required: rack}
