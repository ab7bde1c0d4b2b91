"""What a driver must be able to do on every supported Ray. The oldest runs this with no pytest."""

import os
import pickle
import sys
import tempfile
from pathlib import Path

import ray

import rlplacement
from tests.waiting import wait_until

GPUS = 4


def add_nodes(lab):
    """r1: a, b    r2: c. Ray has only some of c's GPUs, so its physical ids are not Ray's numbers."""
    for host, rack in (("c", "r2"), ("b", "r1"), ("a", "r1")):
        env = {"LD_LIBRARY_PATH": f"/lib/{host}:/lib/all"}
        env |= {"CUDA_VISIBLE_DEVICES": "3,5,6,7"} if host == "c" else {}
        labels = {"host-id": host, "rack-id": rack}
        lab.add_node(gpus=GPUS, cpus=16, labels=labels, env=env, resources={"licence": 2})


def whereabouts():
    node_id = ray.get_runtime_context().get_node_id()
    labels = next(node["Labels"] for node in ray.nodes() if node["NodeID"] == node_id)
    return {"host": labels.get("host-id"), "rack": labels.get("rack-id"), "env": dict(os.environ)}


@ray.remote
class Actor:
    def call(self, function, *arguments):
        return function(*arguments)


# Tasks share processes, so they are much cheaper than actors.
locate = ray.remote(max_calls=0)(whereabouts)


def start(workers, **overrides):
    actors = [Actor.options(**worker.options(**overrides)).remote() for worker in workers]
    return actors, ray.get([actor.call.remote(whereabouts) for actor in actors], timeout=240)


def job(*components, **fields):
    return {"components": components, **fields}


def workers_run_where_they_are_planned():
    train = {"name": "train", "workers": 8, "resources": {"gpu": 1}, "topology": {"required": "rack"}}
    rollout = {"name": "rollout", "replicas": 2, "resources": {"gpu": 2, "cpu": 1.5, "memory": "1Gi"}}
    env = {"name": "env", "replicas": 4, "near": {"component": "rollout", "required": "host"}}
    buffer = {"name": "buffer", "perHostOf": "train", "resources": {"custom": {"licence": 1}}}
    with rlplacement.reserve("whole", job(train, rollout, env, buffer)):
        placement = rlplacement.connect("whole", timeout=60)
        workers = placement.workers
        seen = ray.get([locate.options(**worker.options()).remote() for worker in workers], timeout=240)
        assert [(each["host"], each["rack"]) for each in seen] == [
            (w.host, w.domains["rack"]) for w in workers
        ]
        for worker, each in zip(workers, seen, strict=True):
            if worker.resources.gpu:
                assert set(worker.gpu_ids()) == set(each["env"]["CUDA_VISIBLE_DEVICES"].split(","))
        assert sorted(placement.gpu_ids()["c"]) == ["3", "5", "6", "7"]
        assert [(node.host, node.gpu_ranks) for node in placement.nodes[1:]] == [
            ("a", range(4)),
            ("b", range(4, 8)),
            ("c", range(8, 12)),
        ]
        assert {host: each.workers for host, each in placement.actual().items()} == placement.planned()


def overlapping_workers_share_their_gpus():
    train = {"name": "train", "workers": 2, "resources": {"gpu": 1}}
    rollout = {"name": "rollout", "resources": {"gpu": 2}}
    # Pushes the others to GPUs whose numbers are higher than their count.
    first = {"name": "other", "resources": {"gpu": 2}, "pool": "main", "gpuRange": "0-1"}
    components = [first, *({**each, "pool": "main", "gpuRange": "2-3"} for each in (train, rollout))]
    spec = job(*components, strategy="Manual", pools=[{"name": "main", "gpusPerHost": 4}], layout="Single")
    with rlplacement.reserve("shared", spec) as placement:
        actors, seen = start([*placement["train"], *placement["rollout"]])
        *trainers, engine = [each["env"]["CUDA_VISIBLE_DEVICES"] for each in seen]
        assert len(set(trainers)) == 2
        assert engine == ",".join(trainers)
        running = placement.actual()[placement["train"][0].host].actors
        assert {actor._actor_id.hex() for actor in actors} <= {actor.id for actor in running}


def an_actor_can_connect_and_probe_gpus_that_are_in_use():
    def from_inside(sent, worker):
        placement = rlplacement.connect("busy", timeout=60)
        return placement["train"][0] == sent["train"][0] == worker, worker.gpu_ids()

    train = {"name": "train", "resources": {"gpu": 2}, "nodeSelector": {"matchLabels": {"host-id": "c"}}}
    with rlplacement.reserve("busy", job(train)) as placement:
        [worker] = placement["train"]
        [actor], [seen] = start([worker], name="rank-0", namespace="elsewhere")
        same, gpu_ids = ray.get(actor.call.remote(from_inside, placement, worker), timeout=240)
        assert same
        assert list(gpu_ids) == sorted(seen["env"]["CUDA_VISIBLE_DEVICES"].split(","))
        assert set(gpu_ids) < {"3", "5", "6", "7"}
        with pickle.loads(pickle.dumps(placement)), rlplacement.connect("busy"):
            pass
        assert not placement.lost()
    wait_until(placement.lost, "the groups to go")


def variables_and_the_profiler_reach_the_chosen_workers():
    with rlplacement.reserve("set", job({"name": "env", "workers": 2})) as placement:
        component = (
            placement["env"]
            .with_env({"LD_LIBRARY_PATH": "/new:/lib/all", "MODE": "a b"})
            .with_env({"CPATH": "/include"}, paths="override")
            .with_profiler(["env", "PROFILE=it's {component}; {rank}"], where=lambda worker: worker.rank == 1)
        )
        _, seen = start(component, runtime_env={"env_vars": {"EXTRA": "1"}})
        for worker, each in zip(component, seen, strict=True):
            assert each["env"]["LD_LIBRARY_PATH"] == f"/new:/lib/all:/lib/{worker.host}"
            assert [each["env"][name] for name in ("MODE", "CPATH", "EXTRA")] == ["a b", "/include", "1"]
        assert [each["env"].get("PROFILE") for each in seen] == [None, "it's env; 1"]


def ray_default_pins_only_the_buffers():
    train = {"name": "train", "workers": 2, "resources": {"gpu": 0.5}}
    spec = job(train, {"name": "buffer", "replicas": 3}, strategy="RayDefault")
    with rlplacement.reserve("default", spec) as placement:
        assert [worker.options() for worker in placement["train"]] == [{"num_cpus": 0, "num_gpus": 0.5}] * 2
        seen = ray.get(
            [locate.options(**each.options()).remote() for each in placement["buffer"]], timeout=240
        )
        assert [each["host"] for each in seen] == [worker.host for worker in placement["buffer"]]
        assert len({each["host"] for each in seen}) == 3


class Preloaded:
    """A module that records each process that imports it. Only actors from `start` can find it."""

    NAME = "leaves_its_pid"

    def __init__(self, folder):
        self._folder = Path(folder)
        source = f"import os\nopen(f'{folder}/{{os.getpid()}}.pid', 'w').close()\n"
        (self._folder / f"{self.NAME}.py").write_text(source)

    def start(self, worker):
        runtime_env = {"env_vars": {"PYTHONPATH": str(self._folder), "NOTE": "à la carte"}}
        return Actor.options(**worker.options(runtime_env=runtime_env)).remote()

    def pids(self):
        return {int(path.stem) for path in self._folder.glob("*.pid")}

    def wait_for(self, count):
        wait_until(lambda: len(self.pids()) >= count, f"{count} processes to have imported the module")
        return self.pids()


def a_process_group_restarts_in_warm_processes():
    def take_step():
        with supervisor.step():
            return ray.get(
                [each.call.remote(lambda: (os.getpid(), dict(os.environ))) for each in train.values()]
            )
        return None

    spec = job({"name": "train", "workers": 2, "resources": {"gpu": 2}})
    with (
        rlplacement.reserve("warm", spec) as placement,
        rlplacement.Supervisor(placement, timeout=240) as supervisor,
        tempfile.TemporaryDirectory() as folder,
    ):
        module = Preloaded(folder)
        train = supervisor.keep("train", module.start, torch_distributed=True, preload=[module.NAME])
        used = {pid for pid, _ in take_step()}
        for processes in (4, 6):
            idle = module.wait_for(processes) - used
            ray.kill(train[placement["train"][1]])
            seen = take_step() or take_step()
            assert {pid for pid, _ in seen} == idle
            for worker, (_, env) in zip(placement["train"], seen, strict=True):
                found = env["RANK"], env["WORLD_SIZE"], set(env["CUDA_VISIBLE_DEVICES"].split(","))
                assert found == (str(worker.rank), "2", set(worker.gpu_ids())), (found, worker.gpu_ids())
            used |= idle


SCENARIOS = [
    workers_run_where_they_are_planned,
    overlapping_workers_share_their_gpus,
    an_actor_can_connect_and_probe_gpus_that_are_in_use,
    variables_and_the_profiler_reach_the_chosen_workers,
    ray_default_pins_only_the_buffers,
    a_process_group_restarts_in_warm_processes,
]


def connect_to(address):
    # The nodes then need nothing from the tests' folder.
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    ray.init(address=address, namespace="the-driver", log_to_driver=False)
