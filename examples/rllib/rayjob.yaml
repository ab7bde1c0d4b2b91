# RLlib's PPO on CPUs. The driver starts at once, and waits in `rlplacement.connect` for the placement below.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rllib
spec:
  entrypoint: python /rllib/ppo.py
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
              image: rllib:latest           # from the Dockerfile here
              imagePullPolicy: IfNotPresent
              resources:
                limits: {cpu: "2", memory: 8Gi}
              volumeMounts:
                - {name: script, mountPath: /rllib}
          volumes:
            - name: script
              configMap: {name: rllib}
    workerGroupSpecs:
      - groupName: cpu
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams: {}
        template:
          metadata:
            annotations:
              rlplacement.io/steer: rllib
          spec:
            containers:
              - name: ray
                image: rllib:latest
                imagePullPolicy: IfNotPresent
                resources:
                  limits: {cpu: "2", memory: 4Gi}
---
apiVersion: rlplacement.io/v1alpha1
kind: RLPlacement
metadata:
  name: rllib
spec:
  clusterRef: {kind: RayJob, name: rllib}
  components:
    - name: train                           # the learners, which exchange gradients
      workers: 2
      resources: {cpu: 2}
      topology: {required: rack}
    - name: env-runners
      replicas: 2                           # two pairs, so that a lost rack takes only one
      workers: 2
      resources: {cpu: 1}
      topology: {required: host}
      spread: {required: rack}
