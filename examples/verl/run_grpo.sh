#!/usr/bin/env bash
# GRPO with verl on two nodes of four GPUs. Nothing here is about rlplacement.
set -euo pipefail

NNODES=${NNODES:-2}
MODEL=${MODEL:-Qwen/Qwen2.5-7B-Instruct}

python3 -m verl.trainer.main_ppo \
    algorithm.adv_estimator=grpo \
    data.train_files=/data/train.parquet \
    data.val_files=/data/test.parquet \
    actor_rollout_ref.model.path="$MODEL" \
    actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=8 \
    actor_rollout_ref.rollout.name=vllm \
    actor_rollout_ref.rollout.n=4 \
    actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=8 \
    actor_rollout_ref.rollout.tensor_model_parallel_size=4 \
    trainer.nnodes="$NNODES" \
    trainer.n_gpus_per_node=4 \
    trainer.default_local_dir=/data/checkpoints \
    trainer.save_freq=10 \
    trainer.resume_mode=auto \
    "$@"
