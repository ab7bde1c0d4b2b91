# The placement replaces this section.
cluster: {num_nodes: 1, component_placement: {"actor,rollout,env": all}}

runner:
  task_type: embodied
  only_eval: false
  max_epochs: 12
  max_steps: -1
  save_interval: -1
  val_check_interval: -1
  logger: {log_path: "???", experiment_name: reach, logger_backends: []}

algorithm:
  loss_type: actor_critic
  adv_type: gae
  # A move has no effect on the next reward.
  gamma: 0.0
  gae_lambda: 0.0
  group_size: 1
  update_epoch: 4
  normalize_advantages: true
  reward_type: action_level
  logprob_type: action_level
  entropy_type: action_level
  entropy_bonus: 0
  loss_agg_func: token-mean
  kl_beta: 0.0
  clip_ratio_low: 0.3
  clip_ratio_high: 0.3
  clip_ratio_c: 3.0
  value_clip: 1.0
  huber_delta: 1.0

env:
  group_name: envs
  train:
    env_type: frankasim
    gym_id: Reach-v0
    obs_mode: state
    obs_format: simple
    seed: 1
    total_num_envs: 32
    group_size: 1
    max_episode_steps: 8
    max_steps_per_rollout_epoch: 8
    auto_reset: true
    ignore_terminations: false
    video_cfg: {save_video: false}

rollout:
  group_name: rollouts
  backend: huggingface
  pipeline_stage_num: 1
  model: {model_path: "", precision: "32"}

weight_syncer:
  type: bucket
  bucket: {bucket_size: 16777216, bucket_dtype: null, load_instant: false}

actor:
  group_name: actors
  training_backend: fsdp
  seed: 1
  global_batch_size: 128
  micro_batch_size: 64
  model:
    model_type: mlp_policy
    model_path: ""
    precision: "32"
    obs_dim: 4
    action_dim: 4
    num_action_chunks: 1
    add_value_head: true
    is_lora: false
  optim: {lr: 1.0e-3, value_lr: 1.0e-3, adam_beta1: 0.9, adam_beta2: 0.99, clip_grad: 1.0}
  fsdp_config:
    # torch's first FSDP needs a GPU.
    strategy: fsdp2
    wrap_policy: {transformer_layer_cls_to_wrap: [ValueHead]}
    mixed_precision: {param_dtype: fp32, reduce_dtype: fp32, buffer_dtype: fp32}

reward: {use_reward_model: false}
critic: {use_critic_model: false}
