import pytest
import yaml

from tests.command_line import run, run_json

GROUPS = """
  node_groups:
  - {label: robots, node_ranks: 0, hardware: {type: Franka, configs: [{robot_ip: a}, {robot_ip: b}]}}
  - {label: 4090, node_ranks: 1}
  - {label: a800, node_ranks: [2, 3]}
"""


def imported(placement, *flags, nodes=2, rest="", code=0):
    config = f"cluster:\n  num_nodes: {nodes}\n  component_placement:\n    {placement}\n{rest}"
    return run("import", "-", "--gpus-per-host", 8, *flags, stdin=config, code=code)


def layout(*arguments, **options):
    """By component: its workers, the GPUs of each, and its range."""
    components = yaml.safe_load(imported(*arguments, **options).stdout)["spec"]["components"]
    return {
        each["name"]: (each.get("workers", 1), each.get("resources", {}).get("gpu"), each.get("gpuRange"))
        for each in components
    }


@pytest.mark.parametrize(
    ("placement", "expected"),
    [
        ("actor, rollout: 0-7", {"actor": (8, 1, "0-7"), "rollout": (8, 1, "0-7")}),
        ("actor: all", {"actor": (16, 1, "0-15")}),
        ("actor: 3", {"actor": (1, 1, "3")}),
        ("actor: 1:0", {"actor": (1, 1, "1")}),
        ("env: 0-3:0-7", {"env": (8, 0.5, "0-3")}),
        ("env: 0:0-2", {"env": (3, 0.3333, "0")}),
        ("rollout: 0-7:0-1", {"rollout": (2, 4, "0-7")}),
        ("actor: 0-1, 8-9", {"actor": (4, 1, "0-1,8-9")}),
        ("env: 0-1:0-3,3-5", {"env": (4, 0.5, "0-1"), "env-2": (3, 1, "3-5")}),
        ("actor: {placement: 4-7}", {"actor": (4, 1, "4-7")}),
        ("agent: {node_group: node, placement: '0-1:0-9'}", {"agent": (10, None, None)}),
    ],
)
def test_each_form_of_placement(placement, expected):
    assert layout(placement) == expected


def test_the_size_of_a_node_must_be_given_unless_nothing_takes_a_gpu():
    config = "cluster: {num_nodes: 1, component_placement: {actor: %s}}"
    assert "add --gpus-per-host N" in run("import", "-", stdin=config % "0-3", code=2).stderr
    run("import", "-", stdin=config % "{node_group: node, placement: 0}")
    assert imported("actor: all", "--gpus-per-host", 4).stderr == ""
    assert layout("actor: all", "--gpus-per-host", 4) == {"actor": (8, 1, "0-7")}


def test_ranks_count_within_their_node_groups():
    placement = """actor: {node_group: a800, placement: all}
    rollout: {node_group: "a800,4090", placement: 16-19}
    env: {node_group: robots, placement: all}"""
    expected = {"actor": (16, 1, "8-23"), "rollout": (4, 1, "0-3"), "env": (2, None, None)}
    assert layout(placement, nodes=4, rest=GROUPS) == expected
    notes = imported(placement, nodes=4, rest=GROUPS).stderr
    assert "node_groups[0].hardware is not carried over" in notes
    assert "not tied to a Franka" in notes
    assert "any hosts may serve as '4090'" in notes


def test_a_group_that_ignores_its_hardware_counts_nodes():
    groups = "  node_groups: [{label: agents, node_ranks: 0-1, ignore_hardware: true}]"
    assert layout("agent: {node_group: agents, placement: all}", rest=groups) == {"agent": (2, None, None)}


def test_gpus_that_rlinf_shares_are_shared_in_the_plan():
    spec = imported("actor: 0-7\n    env: 0-3:0-7\n    rollout: 4-11:0-3").stdout
    gpus = {}
    for rank in run_json("plan", "-f", "-", "--nodes", "2x8", stdin=spec)["ranks"]:
        gpus.setdefault(rank["component"], []).extend((rank["host"], gpu) for gpu in rank["gpus"])
    assert gpus["env"][::2] == gpus["env"][1::2] == gpus["actor"][:4]
    assert gpus["rollout"][:4] == gpus["actor"][4:]
    assert gpus["rollout"][4][0] != gpus["actor"][0][0]


@pytest.mark.parametrize(
    ("placement", "words"),
    [
        ("actor: 0-16", "cluster.component_placement.actor: 0-16 goes past the 16 GPUs"),
        ("actor: 7-0", "not a number or a range"),
        ("actor: 0-3:0-2", "can't share"),
        ("actor: 0-3:4-7", "must start at 0"),
        ("actor: 0-3:all", "not a number or a range"),
        ("actor: 0-15:0", "for actor"),
        ("actor: 0-3, 2-5", "GPU 2 is named twice"),
        ("actor: 0\n    actor,env: 1", "actor is placed twice"),
        ("actor: {node_group: nodes, placement: 0}", "did you mean 'node'?"),
        ("actor: {node_group: node}", "actor.placement: is required"),
        ("", "component_placement: is required"),
    ],
)
def test_a_mistake_is_named(placement, words):
    assert words in imported(placement, code=2).stderr


def test_a_placement_given_in_place_of_a_config_is_named_as_such():
    result = run("import", "-", stdin="{apiVersion: rlplacement.io/v1alpha1, kind: RLPlacement}", code=2)
    assert "is a Kubernetes object; expected an RLightning or RLinf config" in result.stderr
