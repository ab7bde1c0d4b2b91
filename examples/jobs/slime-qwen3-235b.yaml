# slime's Qwen3-235B recipe: 8 nodes of 8 GPUs train while 8 others generate.
apiVersion: rlplacement.io/v1alpha1
kind: RLPlacement
metadata:
  name: slime-qwen3-235b
spec:
  clusterRef: {name: ray}
  layout: Single                  # slime expects one placement group for the whole job
  components:
  - name: actor                   # the name gives the role Train
    workers: 64                   # TP 4, PP 4, EP 16
    resources: {gpu: 1, cpu: 1}
    segments:
    - {size: 4, required: host}   # a tensor group
    - {size: 16, preferred: rack} # an expert group
  - name: rollout
    replicas: 2
    workers: 32
    resources: {gpu: 1, cpu: 1}
    topology: {preferred: rack}
