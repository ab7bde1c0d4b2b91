# verl's DeepSeek-V3 recipe: 12 nodes of 8 GPUs, where the actor and the engines take turns.
apiVersion: rlplacement.io/v1alpha1
kind: RLPlacement
metadata:
  name: verl-deepseek-v3
spec:
  clusterRef: {name: ray}
  strategy: Colocate
  layout: PerHost                 # verl expects one placement group on each node
  components:
  - name: actor                   # the name gives the role Train
    workers: 96                   # TP 8, PP 12, EP 8
    resources: {gpu: 1, cpu: 1}
    segments:
    # A tensor group fills one node of 8 GPUs. On nodes of 4 it falls back to one rack.
    - {size: 8, preferred: host, required: rack}
  - name: rollout
    replicas: 3
    workers: 32
    resources: {gpu: 1, cpu: 1}
    topology: {preferred: rack}
