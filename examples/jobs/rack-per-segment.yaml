# A trainer too large for one rack: the whole job stays in one zone, and each segment in one rack.
apiVersion: rlplacement.io/v1alpha1
kind: RLPlacement
metadata:
  name: rack-per-segment
spec:
  clusterRef: {name: ray}
  topology: {required: zone}
  components:
  - name: train
    workers: 256
    resources: {gpu: 1, cpu: 4}
    segments:
    - {size: 4, required: host}   # ranks 0-3 share a host, ranks 4-7 share a host, and so on
    - {size: 64, required: rack}  # ranks 0-63 share a rack, and so on
