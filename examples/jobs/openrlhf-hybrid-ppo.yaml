# OpenRLHF's hybrid PPO recipe: four models and four engines time-share one node of 8 GPUs.
apiVersion: rlplacement.io/v1alpha1
kind: RLPlacement
metadata:
  name: openrlhf-hybrid-ppo
spec:
  clusterRef: {name: ray}
  strategy: Colocate              # every Train component starts at GPU 0, so the job needs 8 GPUs, not 40
  topology: {preferred: host, required: rack}
  components:
  # These four names all give the role Train. GPUs are shared, but CPUs add up.
  - {name: actor, workers: 8, resources: {gpu: 1, cpu: 1}}
  - {name: critic, workers: 8, resources: {gpu: 1, cpu: 1}}
  - {name: ref, workers: 8, resources: {gpu: 1, cpu: 1}}
  - {name: reward, workers: 8, resources: {gpu: 1, cpu: 1}}
  - name: rollout
    replicas: 4
    workers: 2
    resources: {gpu: 1, cpu: 1}
    topology: {required: host}
