apiVersion: rlplacement.io/v1alpha1
kind: RLPlacement
metadata:
  name: quickstart
spec:
  clusterRef: {name: quickstart}
  components:
    - name: train
      workers: 8
      resources: {gpu: 1, cpu: 1}
      topology: {required: rack}            # all eight ranks in one rack
      segments:
        - {size: 4, required: host}         # each tensor-parallel group on one host
    - name: rollout
      replicas: 2
      workers: 4
      resources: {gpu: 1, cpu: 1}
      topology: {required: host}            # each engine on one host
    - name: env
      replicas: 2
      resources: {cpu: 1}
      near: {component: rollout, required: host}
    - name: buffer
      perHostOf: train                      # one on each host that runs train
      resources: {cpu: 1}
