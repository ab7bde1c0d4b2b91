# Each replica of two hosts lands in one rack, or waits. No RLPlacement is needed.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: whole-replicas
spec:
  rayVersion: 2.61.0
  authOptions: {mode: token}
  headGroupSpec:
    rayStartParams: {num-cpus: "0"}
    template:
      spec:
        containers:
          - name: ray
            image: rayproject/ray:2.61.0
            resources:
              limits: {cpu: "2", memory: 8Gi}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 2
      minReplicas: 0
      maxReplicas: 8
      numOfHosts: 2
      rayStartParams: {}
      template:
        metadata:
          annotations:
            rlplacement.io/replica-within: rack
        spec:
          containers:
            - name: ray
              image: rayproject/ray:2.61.0
              resources:
                limits: {cpu: "8", memory: 8Gi, nvidia.com/gpu: "4"}
