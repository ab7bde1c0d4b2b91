# A RayJob that runs run_grpo.sh on a placement named `grpo`, with the client installed in its image.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: grpo
spec:
  # `run` starts the script again after a move, a loss or a hang, and verl resumes from its last checkpoint.
  entrypoint: rlplacement run -- bash /grpo/run_grpo.sh
  # `run` ends with the head. KubeRay then starts the job again, on a new cluster if it must.
  backoffLimit: 3
  submissionMode: HTTPMode
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}       # keeps verl's actors off the head, which only runs the script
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
                - {name: data, mountPath: /data}
          volumes:
            - name: script
              configMap: {name: grpo}
            - name: data
              persistentVolumeClaim: {claimName: data}      # ReadWriteMany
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
                  # verl's storage, reward and agent actors take some of the CPUs that the placement leaves.
                  limits: {cpu: "16", memory: 256Gi, nvidia.com/gpu: "4"}
                volumeMounts:
                  - {name: data, mountPath: /data}
            volumes:
              - name: data
                persistentVolumeClaim: {claimName: data}
