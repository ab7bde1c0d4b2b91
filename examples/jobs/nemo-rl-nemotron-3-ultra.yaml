# NeMo-RL's Nemotron 3 Ultra recipe on 256 GB200 nodes: 64 train, 172 generate and 20 run the gym.
apiVersion: rlplacement.io/v1alpha1
kind: RLPlacement
metadata:
  name: nemo-rl-nemotron-3-ultra
spec:
  clusterRef: {name: ray}
  topology:
    required: zone
    maxHostsPer: {rack: 16}       # leaves 2 of an NVL72 rack's 18 nodes for repairs
  components:
  - name: train
    workers: 256                  # TP 8, PP 1, EP 64
    resources: {gpu: 1, cpu: 2}
    segments:
    - {size: 64, required: rack}  # an expert group, with its eight tensor groups
  - name: rollout
    replicas: 86
    workers: 8
    resources: {gpu: 1, cpu: 1}
    topology: {required: rack}
  - name: gym
    role: Env                     # the name alone would give the role Other
    replicas: 20
    resources: {gpu: 4, cpu: 16}  # a whole node each
