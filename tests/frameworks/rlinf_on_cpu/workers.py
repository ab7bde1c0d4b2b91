"""RLinf's workers, which can also say where they are. Each imports this before RLinf sets it up."""

from tests.frameworks.rlinf_on_cpu import device, simulator  # noqa: F401

# isort: split
from rlinf.workers.actor.fsdp_actor_worker import EmbodiedFSDPActor
from rlinf.workers.env.env_worker import EnvWorker
from rlinf.workers.rollout.hf.huggingface_worker import MultiStepRolloutWorker

from tests.frameworks.places import here

device.register()


class Actor(EmbodiedFSDPActor):
    def place(self):
        return here()


class Rollout(MultiStepRolloutWorker):
    def place(self):
        return here()


class Env(EnvWorker):
    def place(self):
        return here()
