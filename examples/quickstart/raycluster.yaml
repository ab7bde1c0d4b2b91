# Six hosts with four GPUs each. Nothing here is about rlplacement: the webhook adds the topology labels.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: quickstart
spec:
  rayVersion: 2.61.0
  headGroupSpec:
    rayStartParams: {num-cpus: "0"}
    template:
      spec:
        containers:
          - name: ray
            image: rayproject/ray:2.61.0
            env:
              # For a first try only: anyone who can reach this cluster can run code on it.
              - {name: RAY_AUTH_MODE, value: disabled}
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
              env:
                - {name: RAY_AUTH_MODE, value: disabled}
              resources:
                limits: {cpu: "8", memory: 8Gi, nvidia.com/gpu: "4"}
