"""`rlplacement import --image`."""

import base64
import functools
import json
import os
import shlex
import subprocess
from pathlib import Path

import jsonschema
import pytest
import yaml

from e2e.cluster import kuberay_operator
from e2e.cluster.layout import NEWEST_KUBERAY, OLDEST_KUBERAY
from rlplacement.cli.files.documents import parse_documents
from rlplacement.version import __version__
from tests.command_line import carrying, kube_list, kube_node, kube_pod, ray_job, run, worker_group, write

TRAINER = "python3 -m verl.trainer.main_ppo actor_rollout_ref.rollout.tensor_model_parallel_size=2"
SCRIPT = f'#!/bin/bash\n{TRAINER} trainer.nnodes=${{NNODES:-2}} trainer.n_gpus_per_node=4 "$@"\n'
CLIQUE = "nvidia.com/gpu.clique"
LAUNCHER = "python3 -m rlplacement run -- "
EVERY_OPTION = ("--spares", 1, "--queue", "team", "--priority-class", "high", "--compute-domain", "-n", "lab")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, answers):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NNODES", raising=False)
    (tmp_path / "run.sh").write_text(SCRIPT)
    return tmp_path


class Imported:
    def __init__(self, *arguments, file="run.sh", nodes="3x4x4", **options):
        if isinstance(nodes, list):
            nodes = write(self.path("nodes.json"), kube_list(*nodes))
        flags = ["--image", "verl:1", "--volume", "shared:/data", *(["--nodes", nodes] if nodes else [])]
        result = run("import", file, *flags, *arguments, **options)
        self.text, self.notes = result.stdout, result.stderr
        self.objects = {each["kind"]: each for each in parse_documents(self.text, "the output")}
        if "RayJob" in self.objects:
            self.job = self.objects["RayJob"]
            self.cluster = self.job["spec"]["rayClusterSpec"]
            self.group = self.cluster["workerGroupSpecs"][0]
            self.head, self.worker = (
                each["template"]["spec"] for each in (self.cluster["headGroupSpec"], self.group)
            )
            self.limits = self.worker["containers"][0]["resources"]["limits"]

    @staticmethod
    def path(name):
        return Path.cwd() / name

    def plan(self, nodes="3x4x4"):
        return json.loads(run("plan", "-f", "-", "--nodes", nodes, "-o", "json", stdin=self.text).stdout)

    def files(self):
        """What the head finds at each path that the ConfigMap is mounted at."""
        config_map = self.objects["ConfigMap"]
        contents = {key: text.encode() for key, text in config_map.get("data", {}).items()}
        contents |= {key: base64.b64decode(text) for key, text in config_map.get("binaryData", {}).items()}
        mounts = self.head["containers"][0]["volumeMounts"]
        return {each["mountPath"]: contents[each["subPath"]] for each in mounts if "subPath" in each}

    def launched(self):
        """Runs the entrypoint in bash, as Ray does, and returns the arguments that verl would get."""
        for path, content in self.files().items():
            self.path(f"pod{path}").parent.mkdir(parents=True, exist_ok=True)
            self.path(f"pod{path}").write_bytes(content)
        python = self.path("pod/python3")
        python.write_text('#!/bin/bash\n[ "$2" = rlplacement ] && exec "${@:5}"\nprintf "%s\\0" "$@"\n')
        python.chmod(0o755)
        entrypoint = self.job["spec"]["entrypoint"].replace("/job/", "pod/job/")
        environment = {"PATH": f"{python.parent}:{os.defpath}"}
        return subprocess.check_output(["bash", "-c", entrypoint], env=environment, text=True).split("\0")[
            :-1
        ]


def refused(*arguments, **options):
    result = Imported(*arguments, code=2, **options)
    assert result.text == ""
    return result.notes


def users_job(folder, entrypoint=f"{TRAINER} trainer.nnodes=2 trainer.n_gpus_per_node=4", **group):
    job = ray_job(worker_group(**{"replicas": 2, "maxReplicas": 2, **group}), name="mine")
    job["spec"]["entrypoint"] = entrypoint
    write(folder / "job.yaml", job)
    return job


def test_a_script_becomes_a_job_that_is_looked_after():
    result = Imported()
    assert list(result.objects) == ["ConfigMap", "RoleBinding", "RayJob"]
    assert result.job["spec"]["entrypoint"] == f"{LAUNCHER}bash /job/run.sh"
    assert result.job["spec"]["backoffLimit"] > 0
    assert result.job["spec"]["shutdownAfterJobFinishes"]
    assert result.cluster["authOptions"] == {"mode": "token"}
    assert yaml.safe_load(result.job["metadata"]["annotations"]["rlplacement.io/placement"])["repair"] == {
        "evacuate": True
    }
    for pod in (result.head, result.worker):
        assert pod["containers"][0]["image"] == "verl:1"
        assert "env" not in pod["containers"][0]
        assert {"/data", "/dev/shm"} < {each["mountPath"] for each in pod["containers"][0]["volumeMounts"]}
    assert result.plan()["sizing"] == [{"workerGroup": "gpu", "replicas": 2, "pods": 2}]
    assert "# `run` starts the command again" in result.text
    assert json.loads(Imported("-o", "json").text)["items"] == list(result.objects.values())


@functools.cache
def ray_job_schema(version):
    """The API server drops or refuses unknown fields, which JSON Schema allows unless it is told."""

    def closed(schema):
        if isinstance(schema, dict):
            schema = {key: closed(value) for key, value in schema.items()}
            return (
                {"additionalProperties": False, **schema}
                if schema.get("type") == "object" and "properties" in schema
                else schema
            )
        return schema

    path = kuberay_operator.program(version).source() / "config/crd/bases/ray.io_rayjobs.yaml"
    versions = yaml.load(path.read_text(), yaml.CSafeLoader)["spec"]["versions"]
    return closed(next(each for each in versions if each["name"] == "v1")["schema"]["openAPIV3Schema"])


@pytest.mark.slow
@pytest.mark.parametrize("version", [OLDEST_KUBERAY, NEWEST_KUBERAY])
@pytest.mark.parametrize("flags", [(), EVERY_OPTION])
def test_kuberays_schema_takes_the_job(version, flags):
    validator = jsonschema.Draft4Validator(ray_job_schema(version))
    job = Imported(*flags).job
    validator.validate(job)
    job["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["volume"] = []
    assert not validator.is_valid(job)


@pytest.mark.parametrize(
    "more",
    [b"", b"\n\n\n", b"\t# a tab, spaces  \n  # ---\n", "# \u4e2d\u0085\u2028 $(A)".encode(), b"# caf\xe9\n"],
)
def test_the_script_is_kept_exactly(folder, more):
    (folder / "run.sh").write_bytes(content := SCRIPT.encode() + more)
    assert Imported().files() == {"/job/run.sh": content}


def test_the_users_text_stays_text(folder):
    name = "7 $(touch a) 'b' \"c\" `d`;#\u00e9.sh"
    (folder / name).write_text(SCRIPT.replace('"$@"', 'note="$NOTE" "$@"'))
    texts = ["$(touch e) '\"\\ $HOME", "a.b=`touch f`;\n# {{x}}"]
    result = Imported(f"NOTE={texts[0]}", "--", texts[1], file=name)
    assert result.job["metadata"]["name"] == "job-7-touch-a-b-c-d"
    assert result.launched()[-2:] == [f"note={texts[0]}", texts[1]]
    assert not list(folder.glob("?"))


def test_the_job_runs_at_the_size_that_was_read(folder):
    (folder / "run.sh").write_text(f"echo $TOKEN >/dev/null\n{SCRIPT}")
    result = Imported(env={"NNODES": "3", "TOKEN": "hunter2"})
    assert "trainer.nnodes=3" in result.launched()
    assert "hunter2" not in result.text
    assert "the job does not set TOKEN," in result.notes
    assert Imported("trainer.nnodes=4").launched()[-1] == "trainer.nnodes=4"
    (folder / "run.sh").write_text(
        f"#SBATCH -N 3\n{TRAINER} trainer.nnodes=${{SLURM_NNODES:-1}} trainer.n_gpus_per_node=4"
    )
    assert "trainer.nnodes=3" in Imported().launched()


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        (SCRIPT.replace('"$@"', ""), ["trainer.save_freq=1"], "trainer.save_freq=1 would not take effect"),
        (SCRIPT.replace('"$@"', '"$@" trainer.nnodes=1'), ["trainer.nnodes=3"], "would not take effect"),
        (SCRIPT.replace("\n", "\r\n"), [], "Unix line ends"),
        (SCRIPT + "#" * 200_000, [], "takes no script of over"),
        (SCRIPT.replace("python3", "srun python3"), [], "line 2 launches through srun"),
        (f"sudo ray stop\n{SCRIPT}", [], "line 1 manages Ray through another program"),
        (f"/opt/bin/ray start --head\n{SCRIPT}", [], "line 1 manages Ray through another program"),
        ("python train.py --rollout-num-gpus 4 --judge-num-gpus 4", [], "lack the GPUs of --judge-num-gpus"),
        (
            SCRIPT,
            ["trainer.n_gpus_per_node=8"],
            "needs 8 GPUs on one node, and no GPU node can take it: 12 with",
        ),
        (SCRIPT, ["--volume", "data"], "expected a claim and a path"),
        (SCRIPT, ["--volume", "other:/data/"], "two claims can't both be at /data"),
        (SCRIPT, ["--name", "a.b"], "can't name a RayJob"),
        (SCRIPT, ["--queue", "A B"], "--queue 'A B': expected"),
        (SCRIPT, ["--stall-seconds", "nan"], "must be a number of seconds above 0"),
        (SCRIPT, ["--image", "a b"], "is not the name of an image"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_what_would_not_run_as_it_was_read_is_refused(folder, text, arguments, message):
    (folder / "run.sh").write_text(text)
    assert message in refused(*arguments)


def test_the_stall_limit_goes_to_the_launcher(folder):
    result = Imported("--stall-seconds", 90)
    assert (
        result.job["spec"]["entrypoint"]
        == "python3 -m rlplacement run --stall-seconds 90 -- bash /job/run.sh"
    )
    (folder / "job.yaml").write_text(result.text)
    assert "write it there" in refused("--stall-seconds", 60, file="job.yaml")


def test_options_of_a_job_need_an_image():
    assert "only with --image" in run("import", "run.sh", "--spares", 0, code=2).stderr


def test_a_script_that_manages_ray_runs_with_stand_ins(folder):
    (folder / "run.sh").write_text(
        "pkill -9 python\nray start --head\n" + SCRIPT.replace("python3", "ray job submit -- python3")
    )
    result = Imported()
    assert (
        result.job["spec"]["entrypoint"] == f"{LAUNCHER}bash /opt/rlplacement/in-ray-job.sh bash /job/run.sh"
    )
    assert "in place: line 1, line 2, line 4\n" in result.notes


def test_files_beside_the_script_come_along_and_others_are_named(folder):
    for name in ("scripts/models/sizes.sh", "lib/sizes.sh", "scripts/.env", "reward.py", "local.sh"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("NNODES=3\n" if "models" in name else "")
    text = 'D=$(dirname "$0")\nsource $D/models/sizes.sh; . $D/../lib/sizes.sh; . $D/.env\n'
    text += "[ -f local.sh ] && . local.sh\n"
    paths = "reward.path=reward.py \"data.train_files=['$HOME/a.parquet', '/data/b.parquet']\" m=Qwen/Qwen3"
    (folder / "scripts/run.sh").write_text(text + SCRIPT.replace('"$@"', paths))
    result = Imported(file="scripts/run.sh")
    assert list(result.files()) == [
        "/job/scripts/run.sh",
        "/job/scripts/models/sizes.sh",
        "/job/lib/sizes.sh",
    ]
    assert "trainer.nnodes=3" in result.launched()
    assert f"unless the image does: {folder}/scripts/.env, local.sh, reward.py, ~/a.parquet. " in result.notes


@pytest.mark.parametrize(("nodes", "hosts", "gpus"), [(2, 1, "8"), (3, 3, "4"), (1, 1, "4")])
def test_pods_are_as_large_as_leaves_no_gpu_unused(nodes, hosts, gpus):
    result = Imported(f"NNODES={nodes}", nodes="1x4x8")
    assert result.limits["nvidia.com/gpu"] == gpus
    assert result.plan("1x4x8")["sizing"][0]["pods"] == hosts


def test_pods_fit_the_commonest_nodes_beside_their_daemons():
    taint = {"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}
    daemon = kube_pod("agent", "b", cpu=12)
    daemon["metadata"]["ownerReferences"] = [{"kind": "DaemonSet", "name": "agent"}]
    nodes = [*(kube_node(name, taints=[taint]) for name in "abc"), kube_node("big", gpus=8, cpu=200), daemon]
    result = Imported(nodes=[*nodes, kube_node("system", gpus=0, cpu=4)])
    assert result.limits == {"cpu": "16", "memory": "204Gi", "nvidia.com/gpu": "4"}
    assert result.head["containers"][0]["resources"]["limits"] == {"cpu": "2000m", "memory": "32Gi"}
    assert "tolerations" not in result.head
    assert result.plan("nodes.json")["fits"]


def test_the_head_has_room_where_every_node_is_used():
    assert Imported(nodes=[kube_node("a"), kube_node("b")]).plan("nodes.json")["fits"]


@pytest.mark.parametrize("cpu", [2, 96])
def test_ray_has_cpus_left_for_the_frameworks_own_actors(cpu):
    result = Imported(nodes=[kube_node("a", cpu=cpu), kube_node("b", cpu=cpu)])
    assert result.plan("nodes.json")["fits"]
    assert int(result.group["rayStartParams"]["num-cpus"]) >= 8 + 16


def test_a_cluster_with_no_gpu_nodes_yet_gets_a_job_that_waits():
    result = Imported(nodes=[kube_node("system", gpus=0)])
    assert result.limits == {"cpu": "32", "memory": "256Gi", "nvidia.com/gpu": "4"}
    assert "no GPU node to go by" in result.notes
    assert result.plan()["fits"]


def test_a_template_may_select_a_pool_that_has_no_nodes_yet(folder):
    write(folder / "pod.yaml", {"nodeSelector": {"pool": "new"}})
    assert "no GPU node to go by" in Imported("--pod-template", "pod.yaml", nodes=[kube_node("a")]).notes


def test_another_teams_taint_is_tolerated_only_by_a_template(folder):
    nodes = [kube_node(name, taints=[{"key": "team", "effect": "NoSchedule"}]) for name in "ab"]
    assert "2 tainted team" in refused(nodes=nodes)
    write(folder / "pod.yaml", {"tolerations": [{"key": "team", "operator": "Exists"}]})
    assert Imported("--pod-template", "pod.yaml", nodes=nodes).plan("nodes.json")["fits"]


@pytest.mark.parametrize(
    "wrap", [lambda t: t, lambda t: {"kind": "Pod", **t}, lambda t: {"kind": "PodTemplate", "template": t}]
)
def test_a_pod_template_is_the_start_of_both_pods(folder, wrap):
    own = {
        "name": "main",
        "env": [{"name": "A", "value": "1"}],
        "resources": {"requests": {"memory": "9Gi", "cpu": 30}},
    }
    claim = {"name": "mine", "persistentVolumeClaim": {"claimName": "shared"}}
    pod = {"nodeSelector": {"pool": "gpu"}, "containers": [own, {"name": "logs"}], "volumes": [claim]}
    write(folder / "pod.yaml", wrap({"metadata": {"labels": {"team": "a"}}, "spec": pod}))
    result = Imported("--pod-template", "pod.yaml")
    assert result.group["template"]["metadata"]["labels"] == {"team": "a"}
    assert (result.worker["nodeSelector"], "nodeSelector" in result.head) == ({"pool": "gpu"}, False)
    assert "memory" not in result.limits
    assert result.group["rayStartParams"] == {"num-cpus": "30"}
    for each in (result.head, result.worker):
        assert (each["containers"][0]["env"], each["containers"][1]) == (own["env"], {"name": "logs"})
        assert [volume for volume in each["volumes"] if "persistentVolumeClaim" in volume] == [claim]


@pytest.mark.parametrize(
    "template", [[], {"kind": "Job"}, {"containers": "a"}, {"spec": 1}, {"template": 1}, {"volumes": [1]}]
)
def test_a_bad_pod_template_is_named(folder, template):
    assert "--pod-template " in refused("--pod-template", write(folder / "pod.yaml", template))


@pytest.mark.parametrize(("nodes", "pods"), [("1x9x4", 5), ("4x3x4", 6)])
def test_a_queued_job_has_a_fixed_size_with_the_spares_of_each_rack(nodes, pods):
    result = Imported("NNODES=4", *EVERY_OPTION, nodes=nodes)
    assert [result.group[key] for key in ("replicas", "minReplicas", "maxReplicas")] == [pods] * 3
    assert result.group["template"]["metadata"]["annotations"] == {"rlplacement.io/steer": "run"}
    assert result.job["metadata"]["labels"] == {"kueue.x-k8s.io/queue-name": "team"}
    assert result.head["priorityClassName"] == result.worker["priorityClassName"] == "high"
    assert {each["metadata"]["namespace"] for each in result.objects.values()} == {"lab"}
    assert len(result.plan(nodes)["spareHosts"]) == pods - 4


def test_nodes_that_share_nvlink_get_a_compute_domain():
    result = Imported(nodes=[kube_node(name, None, labels={CLIQUE: "a.1"}) for name in "ab"])
    template = result.objects["ComputeDomain"]["spec"]["channel"]["resourceClaimTemplate"]["name"]
    (claim,) = result.worker["resourceClaims"]
    assert claim["resourceClaimTemplateName"] == template
    assert result.worker["containers"][0]["resources"]["claims"] == [{"name": claim["name"]}]
    assert "resourceClaims" not in result.head
    assert (
        "ComputeDomain" not in Imported(nodes=[kube_node(n, None, labels={CLIQUE: n}) for n in "ab"]).objects
    )


def test_a_live_cluster_gives_the_nodes_the_operator_and_its_drivers(answers):
    labels = {"app.kubernetes.io/component": "controller", "app.kubernetes.io/version": __version__}
    pod = {
        "serviceAccountName": "a-controller",
        "containers": [{"image": "op:7", "imagePullPolicy": "Never"}],
    }
    answers["get deployments"] = [
        {"metadata": {"namespace": "ops", "labels": labels}, "spec": {"template": {"spec": pod}}}
    ]
    answers["get nodes"] = [kube_node(name, labels={CLIQUE: "a.1"}) for name in "ab"]
    answers["get pods"] = []
    result = Imported(nodes=None)
    assert "without NVIDIA's DRA driver" in result.notes
    grant, (init,) = result.objects["RoleBinding"], result.head["initContainers"]
    assert grant["roleRef"]["name"] == "a-controller-tokens"
    assert grant["subjects"] == [{"kind": "ServiceAccount", "name": "a-controller", "namespace": "ops"}]
    assert (init["image"], init["imagePullPolicy"]) == ("op:7", "Never")
    answers["api-resources"] = ["computedomains.resource.nvidia.com"]
    answers["resource.k8s.io"] = []
    assert "ComputeDomain" in Imported(nodes=None).objects


def changed(old, new, path=""):
    """The paths at which `new` does more than add to `old`."""
    if isinstance(old, dict):
        return [each for key in old for each in changed(old[key], new.get(key), f"{path}.{key}")]
    if isinstance(old, list):
        return [each for at, item in enumerate(old) for each in changed(item, new[at], f"{path}[{at}]")]
    return [] if old == new else [path]


def test_a_users_job_is_only_added_to(folder):
    job = users_job(folder)
    job["spec"] |= {"backoffLimit": 0, "ttlSecondsAfterFinished": 5}
    job["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["containers"][0]["image"] = "verl:1"
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "a"}}
    result = Imported(file=write(folder / "job.yaml", secret, job))
    assert changed(job, result.job) == [".spec.entrypoint"]
    assert result.job["spec"]["entrypoint"] == LAUNCHER + job["spec"]["entrypoint"]
    assert result.objects["Secret"] == secret
    assert "backoffLimit: 0 is kept" in result.notes
    assert result.plan()["sizing"][0]["pods"] == 2


def test_importing_the_output_again_changes_nothing(folder):
    first = Imported(*EVERY_OPTION)
    (folder / "job.yaml").write_text(first.text)
    assert Imported(file="job.yaml").objects == first.objects


@pytest.mark.parametrize("start", ["cd /app && ", "A='$b' ", "set -e\n", "exec "])
def test_an_entrypoint_that_needs_a_shell_gets_one(folder, start):
    job = users_job(folder, f"{start}{TRAINER} trainer.n_gpus_per_node=4")
    words = shlex.split(Imported(file="job.yaml").job["spec"]["entrypoint"].removeprefix(LAUNCHER))
    assert words == ["bash", "-c", job["spec"]["entrypoint"]]


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ({"command": ["pip", "list"]}, {"command": [". /opt/rlplacement/activate.sh &&", "pip", "list"]}),
        (
            {"command": ["/bin/bash", "-lc", "--"], "args": ["ray start --block"]},
            {"args": [". /opt/rlplacement/activate.sh && ray start --block"]},
        ),
    ],
)
def test_the_client_comes_before_a_pods_own_command(folder, own, expected):
    job = users_job(folder)
    job["spec"]["rayClusterSpec"]["workerGroupSpecs"][0]["template"]["spec"]["containers"][0] |= own
    assert Imported(file=write(folder / "job.yaml", job)).worker["containers"][0].items() >= expected.items()


def test_a_job_that_carries_its_placement_may_run_any_program(folder):
    job = carrying(
        users_job(folder, "python mine.py"), {"name": "train", "workers": 8, "resources": {"gpu": 1}}
    )
    result = Imported("--spares", 1, file=write(folder / "job.yaml", job))
    assert result.plan()["sizing"][0]["pods"] == 3
    assert "the maxReplicas of gpu becomes 3" in result.notes


def test_a_users_job_whose_pods_are_too_small_is_refused(folder):
    users_job(folder, gpus=2)
    assert "does not fit pods of 2 GPUs" in refused(file="job.yaml")


def test_a_misspelt_kind_and_a_script_that_is_not_at_hand_are_named(folder):
    write(folder / "job.yaml", users_job(folder) | {"kind": "rayjob"})
    assert "kind: expected RayJob" in refused(file="job.yaml")
    users_job(folder, "bash /code/train.sh")
    assert "/code/train.sh can't be read" in refused(file="job.yaml")


def test_a_module_of_the_checkout_is_named(folder):
    write(folder / "recipe/main.py")
    (folder / "run.sh").write_text(SCRIPT.replace("verl.trainer.main_ppo", "recipe.main"))
    assert "unless the image does: recipe/main.py. " in Imported().notes
