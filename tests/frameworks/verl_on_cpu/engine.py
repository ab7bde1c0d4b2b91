"""An inference engine that samples from a transformers model.

It never reads the model's files for weights, so a reward can only rise if verl sends it what was learnt.
"""

import os

import ray
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from transformers import AutoConfig, AutoModelForCausalLM
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.replica import RolloutReplica, TokenOutput
from verl.workers.rollout.utils import ensure_async_iterator


def server_name(replica):
    return f"cpu_engine_{replica}"


@ray.remote(num_cpus=0)
class Server:
    def __init__(self, model_path, response_length):
        self.model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model_path)).eval()
        self.response_length, self.step = response_length, None

    def load(self, weights, step):
        self.model.load_state_dict(weights)
        self.step = step

    def generate(self, request_id, prompt_ids, sampling_params, **_):
        tokens, log_probs = [], []
        for _ in range(self.response_length):
            with torch.no_grad():
                scores = self.model(torch.tensor([[*prompt_ids, *tokens]])).logits[0, -1].log_softmax(-1)
            # Validation asks for a temperature of 0.
            token = int(scores.exp().multinomial(1) if sampling_params["temperature"] else scores.argmax())
            tokens.append(token)
            log_probs.append(float(scores[token]))
        return TokenOutput(
            token_ids=tokens,
            log_probs=log_probs,
            stop_reason="completed",
            extra_fields={"global_steps": self.step},
        )


class Replica(RolloutReplica):
    """One server on the node of the engine's first GPU, however many GPUs the engine has."""

    async def launch_servers(self):
        node = await self.workers[0].__ray_call__.remote(lambda _: ray.get_runtime_context().get_node_id())
        self._server_address = server_name(self.replica_rank)
        there = NodeAffinitySchedulingStrategy(node, soft=False)
        self._server_handle = Server.options(name=self._server_address, scheduling_strategy=there).remote(
            self.model_config.path, self.config.response_length
        )
        self.servers = [self._server_handle]

    async def ignore(self, *_, **__):
        """There is no GPU memory to give back, and no request outlasts a step."""

    sleep = wake_up = abort_all_requests = resume_generation = ignore
    clear_kv_cache = release_kv_cache = resume_kv_cache = ignore


class WeightSender(BaseRollout):
    """The engine's side in each trainer."""

    async def update_weights(self, weights, global_steps=None, **_):
        # Gathering a tensor is a collective, so every rank goes through them all.
        state = {name: tensor.detach().clone() async for name, tensor in ensure_async_iterator(weights)}
        replica, rank = divmod(int(os.environ["RANK"]), self.config.tensor_model_parallel_size)
        if rank == 0:
            await ray.get_actor(server_name(replica)).load.remote(state, global_steps)

    async def resume(self, tags):
        pass

    async def release(self):
        pass
