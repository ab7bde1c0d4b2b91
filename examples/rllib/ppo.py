"""RLlib's PPO learns CartPole, with its learners and env runners on the hosts of the placement `rllib`."""

import json

import ray
from ray.rllib.algorithms.ppo import PPOConfig

import rlplacement
from rlplacement.frameworks import rllib

# A random policy scores about 22, and the most is 500.
GOAL = 150
MOST_ITERATIONS = 40


def actor_id(_: object) -> str:
    return ray.get_runtime_context().get_actor_id()


def main() -> None:
    ray.init()
    placement = rlplacement.connect("rllib")
    config = (
        PPOConfig()
        .environment("CartPole-v1")
        .learners(num_learners=len(placement["train"]))
        .env_runners(num_env_runners=len(placement["env-runners"]), num_envs_per_env_runner=4)
        .training(
            train_batch_size_per_learner=1200, minibatch_size=200, num_epochs=6, lr=1e-3, vf_loss_coeff=0.01
        )
        .debugging(seed=0)
    )
    algorithm = rllib.build_algo(config, placement)

    rewards = []
    while len(rewards) < MOST_ITERATIONS and max(rewards, default=0) < GOAL:
        rewards.append(round(float(algorithm.train()["env_runners"]["episode_return_mean"]), 1))
        print(f"iteration {len(rewards)}: mean reward {rewards[-1]}", flush=True)

    actors = {
        "train": [each.get() for each in algorithm.learner_group.foreach_learner(actor_id)],
        "env-runners": algorithm.env_runner_group.foreach_env_runner(actor_id, local_env_runner=False),
    }
    algorithm.stop()
    nodes = {name: [worker.node_id for worker in workers] for name, workers in placement.items()}
    print(json.dumps({"rewards": rewards, "actors": actors, "planned nodes": nodes}))


if __name__ == "__main__":
    main()
