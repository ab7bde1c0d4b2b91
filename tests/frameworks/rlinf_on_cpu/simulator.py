"""Gives RLinf a Gym task in place of its simulator, and what else it imports that is not installed here."""

import sys

import gymnasium
import numpy
import transformers

from tests.frameworks.absent import stand_in_for

stand_in_for("imageio", "franka_sim")
sys.modules["gym"] = gymnasium
# RLinf wants transformers 4, and this is the class's name since 5. The MLP policy does not use it.
successor = transformers.AutoModelForImageTextToText
sys.modules["transformers"].AutoModelForVision2Seq = successor


class Reach(gymnasium.Env):
    """The reward is 1 for a move that equals the target, which the policy sees, and falls with the miss."""

    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (4,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.target, self.steps = self.np_random.uniform(0.3, 0.7, 4).astype("float32"), 0
        return self.target, {}

    def step(self, action):
        self.steps += 1
        return self.target, 1 - numpy.abs(action - self.target).mean(), False, self.steps == 8, {}


gymnasium.register("Reach-v0", Reach)
