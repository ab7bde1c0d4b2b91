"""Has Ray start worker processes ahead of time, so that a restarted actor does not wait for its imports.

Ray gives an actor an idle process if that has run nothing yet and has exactly the actor's runtime
environment. Otherwise it starts a new one, so a process that is missing costs only time.

Ray has no public call for any of this. The functions that run on nodes are nested, as in `probes`.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import RayError

from rlplacement.client import probes
from rlplacement.client.setup_hooks import SetupHook, with_setup_hook
from rlplacement.client.worker import Worker

logger = logging.getLogger("rlplacement")

# Ray ends a job's idle processes with the job, so they need no earlier end.
_KEEP_ALIVE_SECONDS = 365 * 24 * 3600

# An actor's node id, and its runtime environment as Ray has serialised it.
Process = tuple[str, str]


class WarmProcesses:
    """The idle processes for the actors of one component."""

    def __init__(self, modules: tuple[str, ...]) -> None:
        self._modules = modules
        # By node id, the runtime environments of the processes that were asked for and not yet used.
        self._idle: dict[str, Counter[str]] = defaultdict(Counter)
        self._requests: dict[Any, str] = {}
        self._must_recount = True

    def with_imports(self, worker: Worker) -> Worker:
        """Has the worker's process import the modules as it starts."""
        threads = max(1, int(worker.resources.cpu))
        runtime_env = with_setup_hook(worker.runtime_env, _preload_hook, self._modules, threads)
        return replace(worker, runtime_env=runtime_env)

    def recount(self) -> None:
        """Tells `replenish` that actors have started, or that the spares may have changed."""
        self._must_recount = True

    def record_use(self, processes: Iterable[Process]) -> None:
        for node_id, runtime_env in processes:
            self._idle[node_id] -= Counter([runtime_env])

    def replenish(self, running: Iterable[Process], spare_node_ids: Iterable[str]) -> None:
        """Asks for a process beside each running actor, and on each spare for those of the fullest host."""
        self._log_failed_requests()
        if not self._must_recount:
            return
        self._must_recount = False
        wanted: dict[str, Counter[str]] = defaultdict(Counter)
        for node_id, runtime_env in running:
            wanted[node_id][runtime_env] += 1
        fullest = max(wanted.values(), key=Counter.total, default=Counter[str]())
        missing = {}
        for node_id, processes in (dict.fromkeys(spare_node_ids, fullest) | wanted).items():
            idle = self._idle[node_id]
            # If the runtime environment differs at each start, unused processes must not pile up.
            if room := max(0, processes.total() - idle.total()):
                missing[node_id] = Counter(list((processes - idle).elements())[:room])
                idle += missing[node_id]
        if missing:
            self._requests |= {request: node_id for node_id, request in _prestart(missing).items()}

    def _log_failed_requests(self) -> None:
        for request in ray.wait(list(self._requests), num_returns=len(self._requests), timeout=0)[0]:
            node_id = self._requests.pop(request)
            try:
                ray.get(request)
            except RayError as error:
                logger.warning("no process was started ahead of time on the Ray node %s: %s", node_id, error)


def describe(actor: Any) -> Any:
    """Returns a reference to the actor's `Process`."""

    def own_process(_: object) -> tuple[str, str]:
        context = ray.get_runtime_context()
        return context.get_node_id(), context.get_runtime_env_string()

    return actor.__ray_call__.remote(own_process)


def set_variables(actor: Any, variables: dict[str, str]) -> Any:
    def update_environment(_: object) -> None:
        import os

        # In an actor with a GPU, the setup hook has already pointed LOCAL_RANK at that.
        local_rank = os.environ.get("LOCAL_RANK", variables["LOCAL_RANK"])
        os.environ.update(variables, LOCAL_RANK=local_rank)

    return actor.__ray_call__.remote(update_environment)


def _preload_hook(modules: Sequence[str], threads: int) -> SetupHook:
    """CUDA reads CUDA_VISIBLE_DEVICES once, as it is initialised, and Ray sets that only after this hook."""

    def refuse_if_cuda_is_initialised(culprit: str) -> None:
        import ctypes
        import os

        # Ray then never changes the variable, so CUDA has read the right one.
        if os.environ.get("RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES", "").lower() in ("1", "true"):
            return
        try:
            driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
        except OSError:
            return
        # This call fails until something has initialised CUDA, and does not do that itself.
        if driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0:
            raise RuntimeError(
                f"{culprit} initialises CUDA before the actor is given its GPUs, so every rank would use "
                "GPU 0: leave it out, or preload only the modules that it imports"
            )

    def hook(run_earlier: Callable[[], None]) -> None:
        import importlib
        import os

        # Ray sets this only as the actor starts, which is too late for a library that is loaded here.
        os.environ.setdefault("OMP_NUM_THREADS", str(threads))
        # With this, `torch.cuda.is_available()`, which many modules call, leaves CUDA alone.
        by_nvml = "PYTORCH_NVML_BASED_CUDA_CHECK"
        was_set = by_nvml in os.environ
        os.environ.setdefault(by_nvml, "1")
        run_earlier()
        refuse_if_cuda_is_initialised("the job's worker_process_setup_hook")
        for module in modules:
            importlib.import_module(module)
            refuse_if_cuda_is_initialised(f"the preloaded module {module!r}")
        if not was_set:
            os.environ.pop(by_nvml, None)

    return hook


def _prestart(on_nodes: Mapping[str, Counter[str]]) -> dict[str, Any]:
    def ask_raylet(counts: dict[str, int], keep_alive_seconds: int) -> None:
        from ray.core.generated import common_pb2, node_manager_pb2, node_manager_pb2_grpc

        try:
            from ray._private.grpc_utils import init_grpc_channel
        except ImportError:
            from ray._private.utils import init_grpc_channel

        worker = ray._private.worker.global_worker
        host, port = ray.util.get_node_ip_address(), worker.node.node_manager_port
        with init_grpc_channel(f"[{host}]:{port}" if ":" in host else f"{host}:{port}") as channel:
            for runtime_env, count in counts.items():
                request = node_manager_pb2.PrestartWorkersRequest(
                    language=common_pb2.PYTHON,
                    job_id=worker.current_job_id.binary(),
                    runtime_env_info={"serialized_runtime_env": runtime_env},
                    num_workers=count,
                    keep_alive_duration_secs=keep_alive_seconds,
                )
                node_manager_pb2_grpc.NodeManagerServiceStub(channel).PrestartWorkers(request, timeout=30)

    arguments = {node_id: (dict(counts), _KEEP_ALIVE_SECONDS) for node_id, counts in on_nodes.items()}
    return probes.start_on_nodes(ask_raylet, arguments)
