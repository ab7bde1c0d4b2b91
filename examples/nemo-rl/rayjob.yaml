# NeMo-RL's asynchronous Qwen3-235B recipe on 32 GB200 nodes: 16 train while 16 generate.
# It needs NVIDIA's DRA driver, a DRA driver for the NICs, and a shared volume named `workspace`.
apiVersion: resource.nvidia.com/v1beta1
kind: ComputeDomain
metadata:
  name: nemo-rl
spec:
  numNodes: 0
  channel:
    resourceClaimTemplate: {name: nemo-rl-channel}  # NVIDIA's driver makes this template
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: nemo-rl-nics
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
  name: nemo-rl
spec:
  clusterRef: {name: nemo-rl, kind: RayJob}
  repair: {evacuate: true}                  # save and move before a node is drained
  components:
    - name: train
      workers: 64
      resources: {gpu: 1, cpu: 1}
      segments:
        - {size: 4, required: host}         # a tensor group
        - {size: 64, required: rack}        # cluster.segment_size nodes, and so every expert group
    - name: rollout
      replicas: 8                           # vLLM engines
      workers: 8
      resources: {gpu: 1, cpu: 1}
      segments:
        - {size: 4, required: host}
      topology: {required: rack}            # a compute domain does not keep its pods in one rack; this does
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: nemo-rl
spec:
  # The sizes repeat the recipe's own, to show where the placement's come from.
  entrypoint: >-
    cd /opt/nemo-rl && rlplacement run -- python -u examples/run_grpo.py
    --config examples/configs/recipes/llm/performance/grpo-qwen3-235b-32n4g-async-1off.yaml
    cluster.num_nodes=32
    cluster.gpus_per_node=4
    cluster.segment_size=16
    policy.megatron_cfg.enabled=true
    policy.megatron_cfg.tensor_model_parallel_size=4
    policy.megatron_cfg.pipeline_model_parallel_size=4
    policy.megatron_cfg.expert_model_parallel_size=16
    policy.megatron_cfg.expert_tensor_parallel_size=1
    policy.generation.backend=vllm
    policy.generation.colocated.enabled=false
    policy.generation.colocated.resources.num_nodes=16
    policy.generation.colocated.resources.gpus_per_node=4
    policy.generation.vllm_cfg.tensor_parallel_size=8
    checkpointing.enabled=true
    checkpointing.checkpoint_dir=/workspace/checkpoints
    logger.wandb_enabled=false
  backoffLimit: 3                           # `run` ends with the head, and KubeRay then starts the job again
  submissionMode: HTTPMode
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.55.1                      # the image's
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-gpus: "0"}
      template:
        spec:
          containers:
            - name: ray
              image: nemo-rl:rlplacement    # from the Dockerfile here
              env:
                - {name: HF_HOME, value: /workspace/huggingface}
              resources:
                limits: {cpu: "32", memory: 128Gi}
              volumeMounts:
                - {name: workspace, mountPath: /workspace}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - {name: workspace, persistentVolumeClaim: {claimName: workspace}}
            - {name: shm, emptyDir: {medium: Memory}}
    workerGroupSpecs:
      - groupName: gpu                      # one group for all racks: steering chooses the nodes
        replicas: 32
        minReplicas: 32
        maxReplicas: 32
        rayStartParams: {}
        template:
          metadata:
            annotations:
              rlplacement.io/steer: nemo-rl
          spec:
            resourceClaims:
              - {name: channel, resourceClaimTemplateName: nemo-rl-channel}
              - {name: nics, resourceClaimTemplateName: nemo-rl-nics}
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists}
            containers:
              - name: ray
                image: nemo-rl:rlplacement
                env:
                  - {name: HF_HOME, value: /workspace/huggingface}
                  - {name: NCCL_MNNVL_ENABLE, value: "1"}
                resources:
                  limits: {cpu: "120", memory: 800Gi, nvidia.com/gpu: "4"}
                  claims: [{name: channel}, {name: nics}]
                volumeMounts:
                  - {name: workspace, mountPath: /workspace}
                  - {name: shm, mountPath: /dev/shm}
            volumes:
              - {name: workspace, persistentVolumeClaim: {claimName: workspace}}
              - {name: shm, emptyDir: {medium: Memory}}
