# OpenRLHF's hybrid engine, on nodes with 2 GPUs. In train_ppo_ray.py, make the shared group this one:
#
#   pg = rlplacement.frameworks.openrlhf.placement_group(rlplacement.connect("openrlhf")["actor"])
#
# Run against OpenRLHF 0.11.2: its RayActorGroup and its choice of vLLM bundles, with no model or vLLM.
apiVersion: rlplacement.io/v1alpha1
kind: RLPlacement
metadata: {name: openrlhf}
spec:
  clusterRef: {name: ray}
  strategy: Colocate
  components:
  - name: actor
    workers: 4                        # the actor's nodes x GPUs per node
    resources: {gpu: 1, cpu: 1}
    topology: {required: rack}
  - name: rollout
    replicas: 2                       # vLLM engines
    workers: 2                        # their tensor parallel size
    resources: {gpu: 1}
    topology: {required: host}
