"""An actor-learner job that learns to cross a grid, by REINFORCE. It needs only numpy.

    env ──states──► rollout ──actions──► env ──episodes──► buffer ──► train ──weights──► rollout

On KubeRay it waits for the operator. Anywhere else it reserves the placement in rayjob.yaml itself.
A Supervisor keeps an actor for each worker, so the job trains on when one is lost or moved. Actors get each
other's handles with every call, since any of them may have been replaced between two steps.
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
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def play(self, rollout):
        """A batch of episodes from one corner. The reward is how far each ends towards the opposite one."""
        positions = np.zeros((EPISODES, 2), dtype=int)
        states, actions = [], []
        for _ in range(STEPS):
            states.append(positions @ (SIDE, 1))
            actions.append(ray.get(rollout.act.remote(states[-1], self.random.random(EPISODES))))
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
    def load(self, weights):
        self.weights = weights.copy()

    def gradient(self, shard):
        states, actions, rewards = shard
        scores = np.eye(len(MOVES))[actions] - softmax(self.weights)[states]
        gradient = np.zeros_like(self.weights)
        np.add.at(gradient, states, scores * (rewards - rewards.mean())[:, None, None])
        return gradient / len(rewards)

    def step(self, *gradients):
        self.weights += LEARNING_RATE * np.mean(gradients, axis=0)
        return self.weights


class Job:
    def __init__(self, supervisor):
        self.supervisor = supervisor
        self.weights = np.zeros((SIDE * SIDE, len(MOVES)))
        # The ranks hold the same weights, so they start and end together, as a torch process group would.
        # The driver has the weights of every step, which leaves nothing for a `save` to do.
        self.trainers = supervisor.keep(
            "train",
            lambda worker: Train.options(**worker.options()).remote(),
            torch_distributed=True,
            restore=lambda trainers: [each.load.remote(self.weights) for each in trainers],
        )
        self.rollouts = supervisor.keep(
            "rollout", lambda worker: Rollout.options(**worker.options()).remote()
        )
        self.envs = supervisor.keep(
            "env", lambda worker: Env.options(**worker.options()).remote(worker.replica)
        )
        self.buffers = supervisor.keep("buffer", lambda worker: Buffer.options(**worker.options()).remote())

    def play(self):
        """Each env plays with the engine on its host, or with another while that one is missing."""
        engines = list(self.rollouts.values())
        ray.get([engine.load.remote(self.weights) for engine in engines])
        return [
            env.play.remote(self.rollouts.get(each.peers[0], engines[0])) for each, env in self.envs.items()
        ]

    def train(self, batches):
        """Returns the mean reward of the batches."""
        rewards, gradients = [], []
        served = self.supervisor.placement.trainers_by_buffer("buffer", "train")
        for at, (worker, trainers) in enumerate(served.items()):
            buffer = self.buffers[worker]
            rewards.append(ray.get(buffer.fill.remote(*batches[at :: len(served)] or batches)))
            for index, trainer in enumerate(trainers):
                gradients.append(
                    self.trainers[trainer].gradient.remote(buffer.shard.remote(index, len(trainers)))
                )
        self.weights = ray.get([trainer.step.remote(*gradients) for trainer in self.trainers.values()])[0]
        return float(np.mean(rewards))

    def hosts(self):
        host_of = {node.node_id: node.host for node in self.supervisor.placement.nodes}
        actors = {**self.trainers, **self.rollouts, **self.envs, **self.buffers}
        return {
            str(each): [each.host, host_of[ray.get(actor.node_id.remote())]] for each, actor in actors.items()
        }


def main():
    ray.init()
    placement = rlplacement.connect(fallback=Path(__file__).with_name("rayjob.yaml"))
    with placement, rlplacement.Supervisor(placement) as supervisor:
        print(placement.summary())
        job, rewards = Job(supervisor), []
        while len(rewards) < ITERATIONS:
            with supervisor.step():
                rewards.append(round(job.train(job.play()), 3))
                print(f"iteration {len(rewards):2}: reward {rewards[-1]:.2f}")
        print(json.dumps({"rewards": rewards, "planned and actual hosts": job.hosts()}))


if __name__ == "__main__":
    main()
