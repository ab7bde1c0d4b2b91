# The whole job in one object. It starts with no workers: the placement in the annotation asks for them.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  generateName: elastic-
  annotations:
    rlplacement.io/placement: |
      scale: {component: rollout}           # what kubectl scale changes
      components:
        - name: train
          workers: 2
          resources: {gpu: 4, cpu: 1}
          topology: {required: rack}
        - name: rollout
          replicas: 2                       # wanted
          minReplicas: 1                    # enough to be Ready
          resources: {gpu: 4, cpu: 1}
spec:
  entrypoint: python /elastic/driver.py
  submissionMode: HTTPMode
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: ray
              image: ray-with-rlplacement:latest    # any Ray image with the client installed
              imagePullPolicy: IfNotPresent
              resources:
                limits: {cpu: "2", memory: 8Gi}
              volumeMounts:
                - {name: script, mountPath: /elastic}
          volumes:
            - name: script
              configMap: {name: elastic}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 6
        rayStartParams: {}
        template:
          metadata:
            annotations: {rlplacement.io/steer: "*", rlplacement.io/sized-by: "*"}
          spec:
            containers:
              - name: ray
                image: ray-with-rlplacement:latest
                imagePullPolicy: IfNotPresent
                resources:
                  limits: {cpu: "8", memory: 8Gi, nvidia.com/gpu: "4"}
