# The driver starts at once, and waits in `rlplacement.connect` for the placement below.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: learning
spec:
  entrypoint: python /learning/learn.py
  submissionMode: HTTPMode
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: ray
              image: learning:latest        # from the Dockerfile here
              imagePullPolicy: IfNotPresent
              resources:
                limits: {cpu: "2", memory: 8Gi}
              volumeMounts:
                - {name: script, mountPath: /learning}
          volumes:
            - name: script
              configMap: {name: learning}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray
                image: learning:latest
                imagePullPolicy: IfNotPresent
                resources:
                  limits: {cpu: "4", memory: 8Gi, nvidia.com/gpu: "2"}
---
apiVersion: rlplacement.io/v1alpha1
kind: RLPlacement
metadata:
  name: learning
spec:
  clusterRef: {kind: RayJob, name: learning}
  components:
    - name: train
      workers: 2
      resources: {gpu: 1, cpu: 0.5}
      topology: {required: host}
    - name: rollout
      replicas: 2
      resources: {gpu: 1, cpu: 0.5}
    - name: env
      replicas: 2
      resources: {cpu: 0.5}
      near: {component: rollout, required: host}
    - name: buffer
      perHostOf: train
      resources: {cpu: 0.5}
