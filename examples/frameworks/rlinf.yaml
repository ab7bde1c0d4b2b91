# An embodied RLinf job, on nodes with 2 GPUs. Add one line before RLinf reads its config:
#
#   rlplacement.frameworks.rlinf.configure(cfg, "rlinf")
#
# Run against RLinf 0.3.0, unmodified: its Cluster, placement classes and workers, with no model.
apiVersion: rlplacement.io/v1alpha1
kind: RLPlacement
metadata: {name: rlinf}
spec:
  clusterRef: {name: ray}
  envStrategy: DeviceColocate
  components:                         # named as in RLinf's component_placement
  - name: actor
    workers: 4
    resources: {gpu: 1}
    topology: {required: rack}
  - name: rollout
    resources: {gpu: 2}
  - name: env
    workers: 4
    resources: {gpu: 0.5}
  - name: agent
    perHostOf: actor
