# RLightning's tracking recipe: each of 4 nodes runs 2 train, 2 eval and 2 env workers, and a buffer.
apiVersion: rlplacement.io/v1alpha1
kind: RLPlacement
metadata:
  name: rlightning-tracking
spec:
  clusterRef: {name: ray}
  strategy: Manual
  layout: PerHost
  pools:
  # GPU i is on the pool's host i // 8. No range names a host's last two, so they stay free.
  - {name: main, hosts: 4, gpusPerHost: 8}
  components:
  - name: train
    workers: 8                    # one DDP group
    resources: {gpu: 1, cpu: 1}
    pool: main
    gpuRange: "0-1,8-9,16-17,24-25"
  - name: eval                    # the name gives the role Rollout
    replicas: 8
    resources: {gpu: 1, cpu: 1}
    pool: main
    gpuRange: "2-3,10-11,18-19,26-27"
  - name: env
    replicas: 8
    resources: {gpu: 1, cpu: 1}
    pool: main
    gpuRange: "4-5,12-13,20-21,28-29"
  - name: buffer
    perHostOf: train              # its peers are the train workers on its host
    resources: {cpu: 2, memory: 8Gi}
    pool: main
