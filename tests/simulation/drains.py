"""Evictions, which go through the real webhook's hook, and `kubectl drain`."""

import asyncio

from rlplacement.runtime.kube import KubeError
from rlplacement.webhook.evictions import EvictionHook
from tests.simulation.controller import ApiClient

_RETRY_SECONDS = 5


async def _evict(sim, pod, dry_run=False):
    """Returns why the eviction was refused, or None. As in the chart, the webhook fails open."""
    namespace, name = pod["metadata"]["namespace"], pod["metadata"]["name"]
    eviction = {"deleteOptions": {"dryRun": ["All"]}} if dry_run else {}
    if sim.webhook.up:
        hook = EvictionHook(sim.settings, ApiClient(sim.webhook, sim))
        try:
            verdict = await hook.review({"namespace": namespace, "name": name, "object": eviction})
        except KubeError:
            verdict = None
        if verdict and verdict.try_again_because:
            return verdict.try_again_because
    if not dry_run and sim.get("pods", name, namespace):
        sim.delete("pods", name, namespace)
    return None


def evict(sim, pod, *, dry_run=False):
    """Asks once. Returns why the eviction was refused, or None."""
    task = sim.clock.create_task(_evict(sim, pod, dry_run))
    sim.run_until(task.done, 60, every=0.05)
    return task.result()


class Drain:
    """Cordons a node, and at once evicts all of its pods, each until it is let go."""

    def __init__(self, sim, node, *, cordon=True):
        self._sim, self._began = sim, sim.now
        # By the name of each pod that has been evicted, how many seconds that took.
        self.waited = {}
        if cordon:
            sim.patch("nodes", node, {"spec": {"unschedulable": True}})
        pods = [pod for pod in sim.api.items("pods") if pod["spec"].get("nodeName") == node]
        self._tasks = [sim.clock.create_task(self._keep_evicting(pod)) for pod in pods]

    @property
    def done(self):
        return all(task.done() for task in self._tasks)

    def wait(self, timeout=1200):
        """Returns the longest that a pod was held."""
        self._sim.run_until(lambda: self.done, timeout)
        return max(task.result() for task in self._tasks)

    def abort(self):
        for task in self._tasks:
            task.cancel()
        self._sim.run(0.1)

    async def _keep_evicting(self, pod):
        while await _evict(self._sim, pod):
            await asyncio.sleep(_RETRY_SECONDS)
        self.waited[pod["metadata"]["name"]] = self._sim.now - self._began
        return self._sim.now - self._began
