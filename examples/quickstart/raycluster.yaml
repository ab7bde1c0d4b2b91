# Six hosts with four GPUs each. Nothing here is about rlplacement: the webhook adds the topology labels.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: quickstart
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
      replicas: 3
      minReplicas: 3
      maxReplicas: 3
      numOfHosts: 2
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: ray
              image: rayproject/ray:2.61.0
              resources:
                limits: {cpu: "8", memory: 8Gi, nvidia.com/gpu: "4"}
