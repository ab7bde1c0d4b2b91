"""An actor-learner job that learns to cross a grid, by REINFORCE. It needs only numpy.

    env ──states──► rollout ──actions──► env ──episodes──► buffer ──► train ──weights──► rollout

On KubeRay it waits for the operator. Anywhere else it reserves the placement in rayjob.yaml itself.
"""

import json
from pathlib import Path

import numpy as np
import ray

import rlplacement

SIDE = 5
MOVES = np.array([(0, 1), (1, 0), (0, -1), (-1, 0)])
STEPS, EPISODES, ITERATIONS, LEARNING_RATE = 12, 64, 30, 20.0


def softmax(logits):
    odds = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return odds / odds.sum(axis=-1, keepdims=True)


class Located:
    def node_id(self):
        return ray.get_runtime_context().get_node_id()


@ray.remote
class Rollout(Located):
    def __init__(self):
        self.policy = None

    def load(self, weights):
        self.policy = softmax(weights)

    def act(self, states, draws):
        """The env brings the random draws, so the run is the same in whatever order envs call."""
        return (self.policy[states].cumsum(axis=1)[:, :-1] < draws[:, None]).sum(axis=1)


@ray.remote
class Env(Located):
    def __init__(self, seed, rollout):
        self.random, self.rollout = np.random.default_rng(seed), rollout

    def play(self):
        """A batch of episodes from one corner. The reward is how far each ends towards the opposite one."""
        positions = np.zeros((EPISODES, 2), dtype=int)
        states, actions = [], []
        for _ in range(STEPS):
            states.append(positions @ (SIDE, 1))
            actions.append(ray.get(self.rollout.act.remote(states[-1], self.random.random(EPISODES))))
            positions = np.clip(positions + MOVES[actions[-1]], 0, SIDE - 1)
        return np.array(states).T, np.array(actions).T, positions.sum(axis=1) / (2 * (SIDE - 1))


@ray.remote
class Buffer(Located):
    def fill(self, *batches):
        self.episodes = [np.concatenate(column) for column in zip(*batches, strict=True)]
        return self.episodes[2].mean()

    def shard(self, index, shards):
        return [column[index::shards] for column in self.episodes]


@ray.remote
class Train(Located):
    def __init__(self, buffer, index, shards):
        self.buffer, self.shard = buffer, (index, shards)
        self.weights = np.zeros((SIDE * SIDE, len(MOVES)))

    def gradient(self):
        states, actions, rewards = ray.get(self.buffer.shard.remote(*self.shard))
        scores = np.eye(len(MOVES))[actions] - softmax(self.weights)[states]
        gradient = np.zeros_like(self.weights)
        np.add.at(gradient, states, scores * (rewards - rewards.mean())[:, None, None])
        return gradient / len(rewards)

    def step(self, *gradients):
        self.weights += LEARNING_RATE * np.mean(gradients, axis=0)
        return self.weights


def start_actors(placement):
    actors = {worker: Rollout.options(**worker.options()).remote() for worker in placement["rollout"]}
    for worker in placement["env"]:
        actors[worker] = Env.options(**worker.options()).remote(worker.replica, actors[worker.peers[0]])
    for buffer, trainers in placement.trainers_by_buffer("buffer", "train").items():
        actors[buffer] = Buffer.options(**buffer.options()).remote()
        for index, worker in enumerate(trainers):
            actors[worker] = Train.options(**worker.options()).remote(actors[buffer], index, len(trainers))
    return actors


def learn(trainers, rollouts, envs, buffers):
    weights = np.zeros((SIDE * SIDE, len(MOVES)))
    for _ in range(ITERATIONS):
        ray.get([rollout.load.remote(weights) for rollout in rollouts])
        batches = [env.play.remote() for env in envs]
        rewards = ray.get([each.fill.remote(*batches[at :: len(buffers)]) for at, each in enumerate(buffers)])
        gradients = [trainer.gradient.remote() for trainer in trainers]
        weights = ray.get([trainer.step.remote(*gradients) for trainer in trainers])[0]
        yield float(np.mean(rewards))


def main():
    ray.init()
    with rlplacement.connect("learning", fallback=Path(__file__).with_name("rayjob.yaml")) as placement:
        print(placement.summary())
        actors = start_actors(placement)
        parts = ([actors[each] for each in placement[name]] for name in ("train", "rollout", "env", "buffer"))
        rewards = []
        for iteration, reward in enumerate(learn(*parts)):
            print(f"iteration {iteration:2}: reward {reward:.2f}")
            rewards.append(round(reward, 3))
        host_of = {node.node_id: node.host for node in placement.nodes}
        hosts = {
            str(each): [each.host, host_of[ray.get(actor.node_id.remote())]] for each, actor in actors.items()
        }
        print(json.dumps({"rewards": rewards, "planned and actual hosts": hosts}))


if __name__ == "__main__":
    main()
