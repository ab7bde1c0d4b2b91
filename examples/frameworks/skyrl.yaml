# SkyRL with colocate_all=false, on nodes with 2 GPUs. Add one line to `skyrl_entrypoint`:
#
#   rlplacement.frameworks.skyrl.install(cfg, "skyrl")
#
# Run against SkyRL 0.4.0: its `build_models` and `create_inference_servers`, with no model or vLLM.
apiVersion: rlplacement.io/v1alpha1
kind: RLPlacement
metadata: {name: skyrl}
spec:
  clusterRef: {name: ray}
  components:
  - name: train                       # the policy, and the reference model on the same GPUs
    workers: 4                        # policy_num_nodes x policy_num_gpus_per_node
    resources: {gpu: 1, cpu: 1}
    segments:
    - {size: 2, required: host}       # policy_num_gpus_per_node
    topology: {required: rack}
  - name: rollout
    replicas: 2                       # num_engines
    workers: 1                        # the tensor x pipeline x data parallel sizes
    resources: {gpu: 1, cpu: 1}
