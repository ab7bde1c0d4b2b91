"""Takes the weights to engines that have GPUs of their own, through a file. It holds the job at step 2."""

import asyncio
import tempfile
import uuid
from pathlib import Path

import torch
from verl.checkpoint_engine.base import CheckpointEngine, CheckpointEngineRegistry

from tests.frameworks.journal import Journal
from tests.frameworks.verl_on_cpu import ENGINE


@CheckpointEngineRegistry.register(ENGINE)
class ThroughFile(CheckpointEngine):
    def __init__(self, **_):
        self.path, self.writes = None, False

    def prepare(self):
        return {}

    @classmethod
    def build_topology(cls, trainers, engines, metadata):
        path = Path(tempfile.gettempdir(), f"weights-{uuid.uuid4()}")
        return (
            {"path": [path] * trainers, "writes": [rank == 0 for rank in range(trainers)]},
            {"path": [path] * engines, "writes": [False] * engines},
        )

    def init_process_group(self, path, writes):
        self.path, self.writes = path, writes

    async def send_weights(self, weights, global_steps=None):
        # Gathering a tensor is a collective, so every rank goes through them all.
        state = {name: tensor.detach().clone() for name, tensor in weights}
        if self.writes:
            if global_steps == 2:
                Journal().hold()
            torch.save(state, partial := self.path.with_suffix(".partial"))
            partial.rename(self.path)

    async def receive_weights(self, global_steps=None):
        while not self.path.exists():
            await asyncio.sleep(0.02)
        for item in torch.load(self.path).items():
            yield item

    def finalize(self):
        if self.writes:
            self.path.unlink()
