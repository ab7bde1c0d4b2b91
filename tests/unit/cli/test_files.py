"""Files as people write them give the result of clean ones, or an error that names the cause."""

import copy
import gzip
import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from rlplacement.api.yaml_dialect import dump_yaml
from rlplacement.cli.files.documents import MANIFEST_LIMIT, parse_documents
from rlplacement.cli.files.nodes import parse_state
from rlplacement.cli.files.objects import Found
from rlplacement.cli.messages import BadInput
from tests.command_line import (
    RACK_KEY,
    container,
    kube_list,
    kube_node,
    kube_pod,
    ray_cluster,
    run,
    run_json,
    worker_group,
    write,
)

CLEAN = """\
apiVersion: rlplacement.io/v1alpha1
kind: RLPlacement
metadata:
  name: job
spec:
  clusterRef: {name: ray}
  components:
  - name: train
    workers: 8
    resources: {gpu: 1, cpu: 0.5, memory: 64000000000}
    topology: {required: rack}
  - name: rollout
    workers: 2
    resources: {gpu: 1, cpu: 0.5, memory: 64000000000}
    topology: {required: rack}
"""
DATA = yaml.safe_load(CLEAN)
OTHER = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: other}\n"
NODES = kube_list(kube_node("a", "r0"), kube_node("b", "r1"), kube_node("c", "r1"))
ANCHORED = CLEAN.split("  - name: rollout")[0].replace("- name: train", "- &train\n    name: train")
FETCHED = DATA | {
    "metadata": {"name": "job", "uid": "1", "managedFields": [{}]},
    "status": {"conditions": []},
}


def raw(text):
    return text if isinstance(text, bytes) else text.encode()


@pytest.fixture
def plan(tmp_path):
    def plan(text=CLEAN, nodes=None, *flags, code=0):
        (tmp_path / "job.yaml").write_bytes(raw(text))
        (tmp_path / "nodes").write_bytes(raw(json.dumps(NODES) if nodes is None else nodes))
        return run(
            "plan",
            "-f",
            tmp_path / "job.yaml",
            "--nodes",
            tmp_path / "nodes",
            "-o",
            "json",
            *flags,
            code=code,
        )

    return plan


SAME_SPEC = {
    "several documents": f"---\n{OTHER}---\n# nothing\n---\n{CLEAN}...\n---\n",
    "list": yaml.safe_dump(kube_list(yaml.safe_load(OTHER), DATA)),
    "json": json.dumps(DATA, indent="\t"),
    "json stream": json.dumps(yaml.safe_load(OTHER)) + json.dumps(DATA),
    "json between dashes": f"{json.dumps(DATA)}\n---\n{OTHER}",
    "flow style": yaml.safe_dump(DATA, default_flow_style=True),
    "byte-order mark": "\ufeff" + CLEAN,
    "byte-order mark before json": "\ufeff" + json.dumps(DATA),
    "joined byte-order marks": f"\ufeff{OTHER}\ufeff---\n{CLEAN}",
    "utf-16": CLEAN.encode("utf-16"),
    "latin-1 comment": f"# café\n{CLEAN}".encode("latin-1"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "anchors": ANCHORED + "  - <<: *train\n    name: rollout\n    workers: 2\n",
    "from kubectl get": yaml.safe_dump(FETCHED),
    "quantities": CLEAN.replace("gpu: 1", 'gpu: "1"').replace("0.5", "500m").replace("64000000000", "64G"),
    "exponents": CLEAN.replace("64000000000", "64e9").replace("workers: 8", "workers: 8.0"),
    "empty field": CLEAN + "    segments:\n",
}


@pytest.mark.parametrize("form", SAME_SPEC)
def test_forms_of_one_spec(plan, form):
    assert plan(SAME_SPEC[form]).stdout == plan().stdout


def without_kinds(nodes):
    return [{key: value for key, value in node.items() if key != "kind"} for node in nodes["items"]]


SAME_NODES = {
    "yaml": yaml.safe_dump(NODES),
    "unquoted yaml": yaml.safe_dump(NODES).replace("'", ""),
    "documents": yaml.safe_dump_all(NODES["items"]),
    "array": json.dumps(NODES["items"]),
    "json lines": "\n".join(map(json.dumps, NODES["items"])),
    "the api's own list": json.dumps({"kind": "NodeList", "items": without_kinds(NODES)}),
    "reversed": json.dumps(kube_list(*NODES["items"][::-1])),
    "utf-16": json.dumps(NODES).encode("utf-16"),
    "amd": json.dumps(NODES).replace("nvidia.com/gpu", "amd.com/gpu"),
    "numbers": json.dumps(NODES).replace('"4"', "4"),
}


@pytest.mark.parametrize("form", SAME_NODES)
def test_forms_of_one_cluster(plan, form):
    assert plan(nodes=SAME_NODES[form]).stdout == plan().stdout


def test_another_gpu_resource_can_be_named(plan):
    nodes = json.dumps(NODES).replace("nvidia.com/gpu", "example.com/npu")
    assert plan(CLEAN, nodes, "--gpu-resource", "example.com/npu").stdout == plan().stdout


def test_standard_input_and_folders(plan, tmp_path):
    expected = json.loads(plan().stdout)
    assert run_json("plan", "-f", "-", "--nodes", tmp_path / "nodes", stdin=CLEAN) == expected
    assert run_json("plan", "-f", tmp_path, "--nodes", "-", stdin=json.dumps(NODES)) == expected
    assert "only once" in run("plan", "-f", "-", "--nodes", "-", code=2).stderr


def test_labels_that_look_like_numbers_stay_apart(tmp_path):
    nodes = yaml.safe_dump(kube_list(kube_node("a", "010"), kube_node("b", "8"))).replace("'", "")
    found = run_json("topology", "--nodes", "-", "--level", f"rack={RACK_KEY}", stdin=nodes)
    assert [domain["id"] for domain in found["levels"][0]["domains"]] == ["010", "8"]


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30))
ALIAS_CHAIN = "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(200))
BAD_SPECS = {
    "field": (
        CLEAN.replace("workers: 2", "wokers: 2"),
        "spec.components[1].wokers: unknown field; did you mean 'workers'?",
    ),
    "level": (CLEAN.replace("required: rack", "required: rakc"), "spec.components[0].topology.required"),
    "kind": (CLEAN.replace("RLPlacement", "RlPlacment"), "did you mean 'RLPlacement'?"),
    "version": (CLEAN.replace("v1alpha1", "v1"), "did you mean 'rlplacement.io/v1alpha1'?"),
    "top field": (CLEAN.replace("spec:", "specs:"), "specs: unknown field; did you mean 'spec'?"),
    "name": (CLEAN.replace("name: job", "name: My_Job"), "metadata.name"),
    "in a list": (json.dumps(kube_list(DATA | {"spec": {}})), "items[0].spec.clusterRef: is required"),
    "in a document": (f"{OTHER}---\n{CLEAN}  x: 1\n", "document 2: spec.x: unknown field"),
    "no placement": (OTHER, "holds no RLPlacement, only ConfigMap"),
    "empty": ("", "is empty"),
    "prose": ("hello", "expected a Kubernetes object"),
    "twice": (f"{CLEAN}---\n{CLEAN}", "the same name"),
    "duplicate key": (CLEAN + "    workers: 3\n", "line 16: spec.components[1].workers: duplicate key"),
    "duplicate after a merge": (ANCHORED + "  - {<<: *train, name: a, name: b}\n", "name: duplicate key"),
    "duplicate json key": (
        json.dumps(DATA).replace('"workers": 2', '"workers": 2, "workers": 3'),
        "spec.components[1].workers: duplicate key",
    ),
    "tab": (CLEAN.replace("  name: job", "\tname: job"), "line 4: not valid YAML: indent with spaces"),
    "no-break space": (CLEAN.replace(": ", ":\u00a0", 1), "line 1: not valid YAML: it has a no-break space"),
    "markdown": (f"```yaml\n{CLEAN}```\n", "Markdown fence"),
    "slashes": (f"// a job\n{CLEAN}", "line 1: not valid YAML: a comment starts with #"),
    "slashes before json": (f"// a job\n{json.dumps(DATA, indent=2)}", "line 1: not valid YAML: a comment"),
    "fence before json": (
        f"```json\n{json.dumps(DATA, indent=2)}\n```",
        "line 1: not valid YAML: remove the",
    ),
    "cut json": (json.dumps(DATA)[:-9], "not valid JSON"),
    "not a number": (json.dumps(DATA).replace("0.5", "NaN"), "NaN is not a number"),
    "infinity": (CLEAN.replace("0.5", ".inf"), "resources.cpu: .inf is not a number"),
    "template": (CLEAN.replace("job", "{{ .Values.name }}"), "template"),
    "alias bomb": (BOMB, "aliases expand"),
    "alias in itself": ("a: &a [*a]", "no complete anchor"),
    "deep yaml": ("a: " + "[" * 100_000, "nest"),
    "deep json": ("[" * 100_000 + "]" * 100_000, "nest"),
    "deep aliases": (ALIAS_CHAIN, "nest"),
    "oversized": (CLEAN + "#" * MANIFEST_LIMIT, "too large"),
    "compressed": (gzip.compress(CLEAN.encode()), "not a text file"),
    "control character": (CLEAN + "# \x07\n", "line 16: not valid YAML"),
}


@pytest.mark.parametrize("mistake", BAD_SPECS)
def test_a_mistake_is_named_with_its_file(plan, mistake):
    text, words = BAD_SPECS[mistake]
    result = plan(text, code=2)
    assert "job.yaml" in result.stderr
    assert words in result.stderr
    assert result.stdout == ""


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        (
            json.dumps(NODES).replace('"32"', '"lots"'),
            "items[0].status.allocatable.cpu: 'lots' is not a quantity",
        ),
        (json.dumps(NODES).replace('"4"', '"-4"'), "items[0].status.allocatable.nvidia.com/gpu"),
        (
            json.dumps(NODES).replace('"name": "c"', '"name": "a"'),
            "items[2].metadata.name: the node 'a' is listed twice",
        ),
        (json.dumps(NODES).replace('"name": "b", ', ""), "items[1].metadata.name: is required"),
        (
            json.dumps(NODES).replace('"cpu"', '"memory"', 1),
            "items[0].status.allocatable.memory: duplicate key",
        ),
        ("NAME STATUS\na Ready\n", "expected a Kubernetes object"),
        (CLEAN, "holds no Node"),
        (json.dumps(kube_list(kube_pod("p", "a"))), "holds no Node"),
        (json.dumps(NODES).replace('"Node"', '"node"', 1), "items[0].kind: 'node' is not a known kind"),
        ("", "holds no Node"),
        (json.dumps([*NODES["items"], kube_pod("p", "a") | {"kind": "pod"}]), "did you mean 'Pod'?"),
    ],
    ids=range(11),
)
def test_a_mistake_in_the_nodes_is_named(plan, nodes, words):
    assert words in plan(nodes=nodes, code=2).stderr


PORTS = {"ports": [{"hostPort": 80, "containerPort": 8080, "protocol": "UDP"}]}
POD_SPEC = {
    "hostNetwork": True,
    "containers": [{"command": ["ray"], "args": ["start", "--num-gpus", "4"], **PORTS}],
    "initContainers": [PORTS],
}


@pytest.mark.parametrize("dump", [json.dumps, yaml.safe_dump])
def test_a_pod_keeps_its_identity_ports_command_and_our_annotations(dump):
    metadata = {"name": "p", "namespace": "n", "uid": "1", "annotations": {"rlplacement.io/slot-id": "s"}}
    pod = {"kind": "Pod", "metadata": metadata, "spec": POD_SPEC}
    written = copy.deepcopy(pod)
    written["metadata"]["annotations"] |= {"example.com/a": "b", "rlplacement.io.example.com/a": "b"}
    written["spec"]["containers"][0]["image"] = "ray"
    assert parse_state(dump(written), "file", expected="Pod").pods == [pod]


def test_a_worker_group_keeps_the_metadata_and_ports_of_its_template():
    template = {"metadata": {"labels": {"a": "b"}, "annotations": {"c": "d"}}, "spec": POD_SPEC}
    cluster = {"spec": {"workerGroupSpecs": [{"groupName": "gpu", "template": template}]}}
    assert Found("RayCluster", cluster, "file", "").checked() == cluster


@pytest.mark.parametrize(
    ("change", "named"),
    [({"kind": "Raycluster"}, "Raycluster 'ray'"), ({"metadata": {"name": "rya"}}, "RayCluster 'rya'")],
)
def test_a_cluster_that_the_placement_does_not_name_is_a_mistake(plan, change, named):
    cluster = ray_cluster(worker_group(replicas=3, pod={"containers": [container(gpus=4, memory="256Gi")]}))
    result = plan(f"{CLEAN}---\n{json.dumps(cluster | change)}", code=2)
    assert f"document 2: {named} cannot be used, as clusterRef names the RayCluster 'ray'" in result.stderr
    plan(f"{CLEAN}---\n{json.dumps(cluster)}")


@pytest.mark.parametrize(
    "text", ["", "\n", "# No resources found.\n", "---\n", '{"kind": "List", "items": []}']
)
def test_an_empty_file_beside_the_placement_is_named(tmp_path, text):
    (tmp_path / "job.yaml").write_text(CLEAN)
    (tmp_path / "cluster.yaml").write_text(text)
    files = ["-f", tmp_path / "job.yaml", "-f", tmp_path / "cluster.yaml"]
    assert "cluster.yaml: is empty" in run("plan", *files, "--nodes", "1x4x4", code=2).stderr
    # A chart that is rendered into a folder leaves an empty file for each template that is turned off.
    run("plan", "-f", tmp_path, "--nodes", "1x4x4")


def test_an_empty_cluster_is_no_mistake(plan):
    assert json.loads(plan(nodes=json.dumps(kube_list()), code=1).stdout)["proved"]


def test_a_merge_below_a_key_replaces_it_as_in_kubectl(capsys):
    assert parse_documents("a: &a {x: 1}\nb: {x: 2, <<: *a}", "file")[0]["b"] == {"x": 1}
    assert "move << to the top" in capsys.readouterr().err


def test_text_in_an_error_cannot_drive_the_terminal(plan):
    assert "\x1b" not in plan(CLEAN + '    "\\e[2J": 1\n', code=2).stderr


@pytest.mark.parametrize(
    "text", ["y", "No", "1e3", "0o17", "1_0", "1:30", "2024-01-02", ".inf", "", "~", "0-3"]
)
def test_text_is_written_so_that_it_stays_text(text):
    written = dump_yaml({"key": text})
    assert parse_documents(written, "file") == [yaml.safe_load(written)] == [{"key": text}]


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.text("{}[]:,-&*!<?|>#\"' \n\ta1", max_size=30))
def test_any_text_is_read_or_refused(text):
    try:
        documents = parse_documents(text, "file")
    except BadInput:
        return
    assert json.loads(json.dumps(documents)) == documents


def places(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(item, dict | list):
            yield from places(item)


@pytest.mark.parametrize("wrong", [None, "x", -1, [[]], {"a": {}}], ids=str)
def test_no_value_of_the_wrong_type_crashes(tmp_path, wrong):
    job = copy.deepcopy(DATA)
    job["spec"]["components"] = [{"name": "train", "resources": {"gpu": 1}}]
    group = worker_group(rayStartParams={"num-cpus": "2"}, pod={"tolerations": [{"operator": "Exists"}]})
    node = kube_node("a", taints=[{"key": "gpu", "effect": "NoSchedule"}])
    files = [kube_list(job, ray_cluster(group)), kube_list(node, kube_pod("p", "a", cpu=1))]
    for holder, key in [place for file in files for place in places(file)]:
        right, holder[key] = holder[key], wrong
        paths = [write(tmp_path / f"{number}.json", file) for number, file in enumerate(files)]
        assert run("plan", "-f", paths[0], "--nodes", paths[1], "-o", "json", code=None).exit_code in (
            0,
            1,
            2,
        )
        holder[key] = right
