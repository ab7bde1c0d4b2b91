# RLinf's ManiSkill recipe on 8 GPUs: the actor uses them all, and between its steps the simulators
# take one half and rollout the other.
apiVersion: rlplacement.io/v1alpha1
kind: RLPlacement
metadata:
  name: rlinf-maniskill
spec:
  clusterRef: {name: ray}
  strategy: Manual
  topology: {preferred: host, required: rack}
  pools:
  - name: main
  components:
  # Ranges that overlap time-share their GPUs.
  - {name: actor, workers: 8, resources: {gpu: 1, cpu: 1}, pool: main, gpuRange: "0-7"}
  - {name: env, replicas: 4, resources: {gpu: 1, cpu: 1}, pool: main, gpuRange: "0-3"}
  - {name: rollout, replicas: 4, resources: {gpu: 1, cpu: 1}, pool: main, gpuRange: "4-7"}
