def should_run_periodic_action(rollout_id, interval, num_rollout_per_epoch=None, num_rollout=None):
    return bool(interval) and (rollout_id + 1 == num_rollout or not (rollout_id + 1) % interval)
