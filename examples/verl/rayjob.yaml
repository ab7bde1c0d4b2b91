# Runs run_grpo.sh on the placement `grpo`. docs/tasks/first-job.md explains each part.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: grpo
spec:
  # verl exits when it loses a worker. The next try waits for the repair, and resumes from the last checkpoint.
  entrypoint: bash -c 'for try in 1 2 3 4 5; do RLPLACEMENT_VERL=grpo bash /grpo/run_grpo.sh && exit; done; exit 1'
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
              image: verl-with-rlplacement:latest
              imagePullPolicy: IfNotPresent
              resources:
                limits: {cpu: "2", memory: 8Gi}
              volumeMounts:
                - {name: script, mountPath: /grpo}
          volumes:
            - name: script
              configMap: {name: grpo}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          metadata:
            annotations: {rlplacement.io/steer: grpo, rlplacement.io/sized-by: grpo}
          spec:
            containers:
              - name: ray
                image: verl-with-rlplacement:latest
                imagePullPolicy: IfNotPresent
                resources:
                  limits: {cpu: "16", memory: 256Gi, nvidia.com/gpu: "4"}
