"""What a driver must be able to do on every supported Ray. The oldest runs this with no pytest."""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ray

import rlplacement
from tests.waiting import wait_until

GPUS = 4
ILLEGAL_ACCESS = "CUDA error: an illegal memory access was encountered"
NOSET = "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"


def add_nodes(lab):
    """r1: a, b    r2: c. Ray has only some of c's GPUs, so its physical ids are not Ray's numbers."""
    for host, rack in (("c", "r2"), ("b", "r1"), ("a", "r1")):
        env = {"LD_LIBRARY_PATH": f"/lib/{host}:/lib/all"}
        env |= {"CUDA_VISIBLE_DEVICES": "3,5,6,7"} if host == "c" else {}
        labels = {"host-id": host, "rack-id": rack}
        lab.add_node(gpus=GPUS, cpus=16, labels=labels, env=env, resources={"licence": 2})


def add_missing_hosts(lab, hosts, **shape):
    for host in sorted(set(hosts) - {node.labels["host-id"] for node in lab.nodes}):
        lab.add_node(labels={"host-id": host, "rack-id": "r1"}, **shape)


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
    with rlplacement.reserve("whole", job(train, rollout, env, buffer), levels=iter(["zone", "rack"])):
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


def each_worker_writes_a_log_of_its_own():
    def speak(name):
        print("python", name)
        os.write(2, f"descriptor {name}\n".encode())
        subprocess.run(["echo", "child", name], check=True)
        return os.environ["RANK"]

    def said(name):
        return [f"{way} {name}" for way in ("python", "descriptor", "child")]

    spec = job({"name": "train", "replicas": 2, "workers": 2, "resources": {"gpu": 1}})
    with rlplacement.reserve("logs", spec) as placement, tempfile.TemporaryDirectory() as parent:
        folder = Path(parent, "$HOME's 100%20 logs")
        train = placement["train"].with_logs(f"{parent}/replaced").with_torch_distributed().with_logs(folder)
        for worker, name in ((train[1], "first"), (train[2], "other"), (train[1], "restarted")):
            actor = Actor.options(**worker.options()).remote()
            assert ray.get(actor.call.remote(speak, name), timeout=240) == str(worker.rank)
            ray.kill(actor)
        of_ray = (":job_id:", ":actor_name:")
        found = {
            path: [line for line in path.read_text().splitlines() if not line.startswith(of_ray)]
            for path in Path(parent).rglob("*.log")
        }
        assert found == {
            folder / "train/replica-0-rank-1.log": said("first") + said("restarted"),
            folder / "train/replica-1-rank-0.log": said("other"),
        }, found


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
        train = supervisor.keep("train", module.start, torch_distributed=True, preload=iter([module.NAME]))
        used = {pid for pid, _ in take_step()}
        for processes in (4, 6):
            idle = module.wait_for(processes) - used
            ray.kill(train[placement["train"][1]])
            seen = take_step() or take_step()
            assert {pid for pid, _ in seen} == idle
            for worker, (_, env) in zip(placement["train"], seen, strict=True):
                found = env["RANK"], env["WORLD_SIZE"], set(env["CUDA_VISIBLE_DEVICES"].split(","))
                assert found == (str(worker.rank), "2", set(worker.gpu_ids())), (found, worker.gpu_ids())
                assert env["LOCAL_RANK"] == "0"
            used |= idle


def device_of_local_rank():
    """The physical GPU that `torch.cuda.set_device(LOCAL_RANK)` would choose."""
    visible, index = os.environ.get("CUDA_VISIBLE_DEVICES"), int(os.environ["LOCAL_RANK"])
    return str(index) if visible is None else visible.split(",")[index]


def local_rank_names_the_workers_first_gpu():
    def on(host, name, workers, gpu):
        selector = {"matchLabels": {"host-id": host}}
        return {
            "name": name,
            "workers": workers,
            "resources": {"gpu": gpu, "cpu": 1},
            "nodeSelector": selector,
        }

    spec = job(
        on("a", "train", 2, 2), on("b", "reward", 3, 0.5), on("c", "rollout", 2, 1), on("b", "env", 2, 0)
    )
    device = ray.remote(max_calls=0)(device_of_local_rank)
    with rlplacement.reserve("local", spec) as placement:
        workers = [
            w
            for name in ("train", "reward", "rollout")
            for w in placement[name].with_torch_distributed()[-1:]
        ]
        for variables in ({}, {NOSET: "1"}):
            calls = [
                device.options(**w.options(runtime_env={"env_vars": variables})).remote() for w in workers
            ]
            for worker, gpu in zip(workers, ray.get(calls, timeout=240), strict=True):
                assert gpu in worker.gpu_ids(), (worker, variables, gpu)
        with_no_gpu = placement["env"].with_torch_distributed()
        assert [each.runtime_env["env_vars"]["LOCAL_RANK"] for each in with_no_gpu] == ["0", "1"]


@ray.remote(runtime_env={"env_vars": {"OF_THE_CLASS": "kept"}})
class Parent:
    """It starts a child, a grandchild and a fork of itself, and writes their process ids to a file."""

    def __init__(self, path, seconds):
        assert os.environ["OF_THE_CLASS"] == "kept"
        shell = subprocess.Popen(["sh", "-c", "sleep 600 & echo $!; wait"], stdout=subprocess.PIPE)
        if not (fork := os.fork()):
            os.closerange(0, 3)
            time.sleep(600)
            os._exit(0)
        with Path(path).open("a") as file:
            print(shell.pid, int(shell.stdout.readline()), fork, file=file)
        time.sleep(seconds)

    def crash(self):
        os._exit(1)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def an_actors_children_end_with_it():
    def children_of_start(number):
        wait_until(lambda: len(Path(file.name).read_text().splitlines()) > number, "the children to start")
        pids = Path(file.name).read_text().splitlines()[number].split()
        assert all(map(is_running, pids))
        return pids

    def wait_for_end(pids):
        wait_until(lambda: not any(map(is_running, pids)), "the children to end", timeout=30)

    with (
        rlplacement.reserve("parents", job({"name": "rollout"})) as placement,
        tempfile.NamedTemporaryFile() as file,
    ):
        with rlplacement.Supervisor(placement, timeout=240) as supervisor:
            actors = supervisor.keep("rollout", lambda w: Parent.options(**w.options()).remote(file.name, 0))
            with supervisor.step():
                of_crashed = children_of_start(0)
                [each.crash.remote() for each in actors.values()]
            wait_for_end(of_crashed)
            wait_until(
                lambda: take_a_step(supervisor) and len(Path(file.name).read_text().split()) > 3, "a restart"
            )
            of_killed = children_of_start(1)
        wait_for_end(of_killed)

        with rlplacement.Supervisor(placement, timeout=0) as supervisor:
            supervisor.keep("rollout", lambda w: Parent.options(**w.options()).remote(file.name, 600))
            with contextlib.suppress(rlplacement.NotReady):
                take_a_step(supervisor)
            of_killed_in_constructor = children_of_start(2)
        wait_for_end(of_killed_in_constructor)


def take_a_step(supervisor):
    with supervisor.step():
        return True


def raise_error(message):
    raise RuntimeError(message)


def a_cuda_error_restarts_a_process_group_whose_other_rank_hangs():
    def start_seeing_all_gpus(worker):
        return Actor.options(**worker.options(runtime_env={"env_vars": {NOSET: "1"}})).remote()

    spec = job({"name": "train", "workers": 2, "resources": {"gpu": 1}})
    with (
        rlplacement.reserve("cuda", spec) as placement,
        rlplacement.Supervisor(placement, timeout=240) as supervisor,
    ):
        train = supervisor.keep("train", start_seeing_all_gpus, torch_distributed=True, preload=[])
        with supervisor.step():
            first, second = train.values()
            began = time.monotonic()
            ray.get([first.call.remote(time.sleep, 600), second.call.remote(raise_error, ILLEGAL_ACCESS)])
        assert time.monotonic() - began < 30
        with supervisor.step():
            gpus = ray.get([each.call.remote(device_of_local_rank) for each in train.values()], timeout=60)
        assert gpus == [worker.gpu_ids()[0] for worker in train]


SCENARIOS = [
    workers_run_where_they_are_planned,
    overlapping_workers_share_their_gpus,
    an_actor_can_connect_and_probe_gpus_that_are_in_use,
    variables_and_the_profiler_reach_the_chosen_workers,
    each_worker_writes_a_log_of_its_own,
    ray_default_pins_only_the_buffers,
    a_process_group_restarts_in_warm_processes,
    local_rank_names_the_workers_first_gpu,
    an_actors_children_end_with_it,
    a_cuda_error_restarts_a_process_group_whose_other_rank_hangs,
]


def connect_to(address):
    # The nodes then need nothing from the tests' folder.
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    ray.init(address=address, namespace="the-driver", log_to_driver=False)
