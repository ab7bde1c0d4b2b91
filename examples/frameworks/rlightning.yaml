# RLightning, on nodes with 2 GPUs. Add one line before `launch`:
#
#   rlplacement.frameworks.rlightning.install("rlightning")
#
# Follows the source of RLightning 0.1.0. Tested on real Ray, but not run against RLightning itself.
apiVersion: rlplacement.io/v1alpha1
kind: RLPlacement
metadata: {name: rlightning}
spec:
  clusterRef: {name: ray}
  strategy: Disaggregate
  components:
  - name: train
    workers: 4                        # cluster.train_worker_num
    resources: {gpu: 1, cpu: 1}
  - name: eval
    replicas: 2                       # cluster.eval_worker_num
    resources: {gpu: 1, cpu: 1}
  - name: env
    replicas: 2                       # num_workers, over all env groups
    resources: {cpu: 1}
  - name: buffer
    perHostOf: train                  # buffer_worker_num: auto
    resources: {cpu: 1}
