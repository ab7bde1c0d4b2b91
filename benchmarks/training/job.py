"""The job, which runs in the head pod: `python job.py restart|supervise|preload`. It prints each step.

Two trainers in a gloo process group learn to cross a grid, by REINFORCE with Adam. Two engines play the
episodes for the next step meanwhile. The GPUs are fake, so a sleep stands for the time on them.
"""

import json
import os
import pickle
import socket
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import ray
from ray.exceptions import RayError

import rlplacement

RANKS, ENGINES, GPUS_PER_WORKER = 2, 2, 4
TRAIN_SECONDS, ROLLOUT_SECONDS = 1.0, 0.5
CHECKPOINT_STEPS = 10
CHECKPOINT = Path("/tmp/checkpoint")

SIDE, MOVES_PER_EPISODE, EPISODES = 5, 12, 64
MOVES = np.array([(0, 1), (1, 0), (0, -1), (-1, 0)])


def whereabouts():
    return {"pod": socket.gethostname(), "node": os.environ["NODE_NAME"], "pid": os.getpid()}


@ray.remote
class Engine:
    def play(self, weights):
        """The reward is how far an episode ends towards the corner opposite its start."""
        time.sleep(ROLLOUT_SECONDS)
        random, positions = np.random.default_rng(), np.zeros((EPISODES, 2), dtype=int)
        states, actions = [], []
        for _ in range(MOVES_PER_EPISODE):
            states.append(positions @ (SIDE, 1))
            actions.append((weights[states[-1]] + random.gumbel(size=(EPISODES, len(MOVES)))).argmax(axis=1))
            positions = np.clip(positions + MOVES[actions[-1]], 0, SIDE - 1)
        rewards = positions.sum(axis=1) / (2 * (SIDE - 1))
        return whereabouts(), (np.array(states).T, np.array(actions).T, rewards)


@ray.remote
class Trainer:
    """Its methods import torch themselves, so that the driver and the engines start without it."""

    def __init__(self):
        import torch

        self.weights = torch.zeros(SIDE * SIDE, len(MOVES), requires_grad=True)
        self.optimizer = torch.optim.Adam([self.weights], lr=0.05)
        self.steps = 0

    def free_address(self):
        with socket.create_server(("", 0)) as probe:
            return f"tcp://{ray.util.get_node_ip_address()}:{probe.getsockname()[1]}"

    def join(self, checkpoint, **process_group):
        import torch

        torch.distributed.init_process_group("gloo", **process_group)
        if checkpoint:
            self.steps, self.weights.data, optimizer = pickle.loads(checkpoint)
            self.optimizer.load_state_dict(optimizer)
        return self.weights.detach().numpy()

    def train(self, episodes):
        import torch

        time.sleep(TRAIN_SECONDS)
        rank = torch.distributed.get_rank()
        states, actions, rewards = (torch.tensor(column[rank::RANKS]) for column in episodes)
        likelihood = torch.distributions.Categorical(logits=self.weights[states]).log_prob(actions)
        self.optimizer.zero_grad()
        (likelihood.sum(dim=1) * (rewards.mean() - rewards)).mean().backward()
        torch.distributed.all_reduce(self.weights.grad)
        self.optimizer.step()
        self.steps += 1
        return whereabouts(), self.steps, self.weights.detach().numpy()

    def checkpoint(self):
        return pickle.dumps((self.steps, self.weights.data, self.optimizer.state_dict()))


class Loop:
    """The training step, which is the same however the actors are kept."""

    def __init__(self):
        self.weights, self.playing = None, {}

    def step(self, trainers, engines):
        self.playing = {engine: call for engine, call in self.playing.items() if engine in engines}
        if not self.playing:
            self._keep_busy(engines)
        # An engine on a dead node answers nothing until Ray notices, so the step takes what is there.
        calls = list(self.playing.values())
        ray.wait(calls)
        done, _ = ray.wait(calls, num_returns=len(calls), timeout=0.05)
        places, batches = zip(*ray.get(done), strict=True)
        self.playing = {engine: call for engine, call in self.playing.items() if call not in done}
        self._keep_busy(engines)

        episodes = [np.concatenate(column) for column in zip(*batches, strict=True)]
        results = ray.get([trainer.train.remote(episodes) for trainer in trainers])
        _, number, self.weights = results[0]
        record = {"time": time.time(), "number": number, "reward": episodes[2].mean(), "engines": places}
        print(json.dumps({**record, "trainers": [place for place, *_ in results]}), flush=True)
        if number % CHECKPOINT_STEPS == 0:
            self.save(trainers)

    def save(self, trainers):
        CHECKPOINT.write_bytes(ray.get(trainers[0].checkpoint.remote()))

    def restore(self, trainers, address=None):
        """With no address, torch reads the process group from the actors' variables."""
        checkpoint = CHECKPOINT.read_bytes() if CHECKPOINT.exists() else None
        calls = [
            trainer.join.remote(
                checkpoint, **({"init_method": address, "rank": rank, "world_size": RANKS} if address else {})
            )
            for rank, trainer in enumerate(trainers)
        ]
        self.weights = ray.get(calls)[0]

    def _keep_busy(self, engines):
        self.playing |= {each: each.play.remote(self.weights) for each in engines if each not in self.playing}


def restart():
    """On any failure, starts all actors again from the checkpoint, in the same driver and cluster."""
    while True:
        trainers = [Trainer.options(num_gpus=GPUS_PER_WORKER).remote() for _ in range(RANKS)]
        engines = [Engine.options(num_gpus=GPUS_PER_WORKER).remote() for _ in range(ENGINES)]
        try:
            loop = Loop()
            loop.restore(trainers, ray.get(trainers[0].free_address.remote()))
            while True:
                loop.step(trainers, engines)
        except RayError as error:
            print(f"restarting: {error}", file=sys.stderr)
            for actor in (*trainers, *engines):
                ray.kill(actor)


def supervise(preload=None):
    loop = Loop()
    with rlplacement.Supervisor(rlplacement.connect()) as supervisor:
        trainers = supervisor.keep(
            "train",
            lambda worker: Trainer.options(**worker.options()).remote(),
            torch_distributed=True,
            save=loop.save,
            restore=loop.restore,
            preload=preload,
        )
        engines = supervisor.keep("rollout", lambda worker: Engine.options(**worker.options()).remote())
        while True:
            with supervisor.step():
                loop.step(list(trainers.values()), list(engines.values()))


if __name__ == "__main__":
    ray.init(log_to_driver=False)
    # Creating the first optimizer imports the second module, which takes as long again as the first.
    preload = partial(supervise, ["torch", "torch._dynamo"])
    {"restart": restart, "supervise": supervise, "preload": preload}[sys.argv[1]]()
