# Three hosts with four GPUs each: exactly what the job needs, so it matters which nodes they get.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: steered
spec:
  rayVersion: 2.61.0
  authOptions: {mode: token}
  headGroupSpec:
    rayStartParams: {num-cpus: "0"}
    template:
      metadata: &steered
        annotations:
          # The placement to plan for. The head is never held back: this only gives it node rank 0.
          rlplacement.io/steer: steered
          rlplacement.io/node-rank-variable: RLINF_NODE_RANK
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
      rayStartParams: {}
      template:
        metadata: *steered
        spec:
          containers:
            - name: ray
              image: rayproject/ray:2.61.0
              resources:
                limits: {cpu: "8", memory: 8Gi, nvidia.com/gpu: "4"}
