# Three engines, each packed into one rack and no two in one zone, so that losing a zone costs one.
# Nodes with no zone label are left out: they might be in any zone.
apiVersion: rlplacement.io/v1alpha1
kind: RLPlacement
metadata:
  name: spread-over-zones
spec:
  clusterRef: {name: ray}
  components:
  - name: rollout
    replicas: 3
    workers: 16
    resources: {gpu: 1, cpu: 1}
    topology: {required: rack}    # within each replica
    spread: {required: zone}      # between replicas
