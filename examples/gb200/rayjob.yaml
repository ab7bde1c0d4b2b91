# A small job for GB200 or GB300 racks: Kueue holds its quota, and steering chooses its nodes.
# It needs NVIDIA's DRA driver, a DRA driver for the NICs, and a LocalQueue named `training`.
apiVersion: resource.nvidia.com/v1beta1
kind: ComputeDomain
metadata:
  name: gb200
spec:
  numNodes: 0
  channel:
    resourceClaimTemplate: {name: channel}  # NVIDIA's driver makes this template
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: nics
spec:
  spec:
    devices:
      requests:
        - name: nics
          exactly: {deviceClassName: nic.example.com, count: 4}  # your cloud's class for its RDMA NICs
---
apiVersion: rlplacement.io/v1alpha1
kind: RLPlacement
metadata:
  name: gb200
spec:
  clusterRef: {name: gb200, kind: RayJob}
  components:
    - name: train
      workers: 2                            # one worker drives the four GPUs of a node
      resources: {gpu: 4, cpu: 1}
      topology: {required: rack}            # a compute domain does not keep its pods in one rack; this does
    - name: rollout
      resources: {gpu: 4, cpu: 1}
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: gb200
  labels:
    kueue.x-k8s.io/queue-name: training
spec:
  entrypoint: python train.py               # your driver, which calls rlplacement.connect("gb200")
  shutdownAfterJobFinishes: true            # Kueue takes no other RayJob
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: ray
              image: rayproject/ray:2.61.0  # your image, with the rlplacement package
              resources:
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 3
        minReplicas: 3
        maxReplicas: 3
        rayStartParams: {}
        template:
          metadata:
            annotations:
              rlplacement.io/steer: gb200
          spec:
            resourceClaims:
              - {name: channel, resourceClaimTemplateName: channel}
              - {name: nics, resourceClaimTemplateName: nics}
            containers:
              - name: ray
                image: rayproject/ray:2.61.0
                resources:
                  limits: {cpu: "8", memory: 8Gi, nvidia.com/gpu: "4"}
                  claims: [{name: channel}, {name: nics}]
