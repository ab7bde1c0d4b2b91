apiVersion: rlplacement.io/v1alpha1
kind: RLPlacement
metadata:
  name: steered
spec:
  clusterRef: {name: steered}
  components:
    - name: train
      workers: 8
      resources: {gpu: 1, cpu: 1}
      topology: {required: rack}            # two of the three pods must share a rack
    - name: rollout
      workers: 4
      resources: {gpu: 1, cpu: 1}
      topology: {required: host}
