import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from rlplacement import planner
from rlplacement.cli.drawing.picture import COLOURS
from tests.clusters import component
from tests.command_line import kube_list, kube_node, placement, run, write

TRAIN = component("train", workers=8, gpu=1, topology={"required": "rack"})
ROLLOUT = component("rollout", replicas=2, workers=2, gpu=1, topology={"required": "host"})
BUFFER = component("buffer", perHostOf="train")
SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture
def draw(tmp_path):
    def draw(job, nodes, *flags, **options):
        nodes = nodes if isinstance(nodes, str) else write(tmp_path / "nodes.json", kube_list(*nodes))
        return run(
            "plan", "-f", write(tmp_path / "job.yaml", job), "--nodes", nodes, *flags, **options
        ).stdout

    return draw


def test_a_small_plan_names_each_host_and_its_ranks(draw):
    nodes = [
        kube_node("n10", "a"),
        kube_node("n2", "a"),
        kube_node("n3", "b", gpus=6),
        kube_node("cpu", None, gpus=0),
    ]
    lines = [" ".join(line.split()) for line in draw(placement(TRAIN, ROLLOUT), nodes).splitlines()]
    assert lines[0] == "job: 12 workers on 12 GPUs, 3 hosts in 2 racks"
    assert [re.sub(r"train \d-\d", "train", line) for line in lines[2:9]] == [
        "rack a",
        "n2 TTTT train",
        "n10 TTTT train",
        "rack b",
        "n3 RRrr.. rollout #0-#1",
        "rack (no label)",
        "cpu -",
    ]
    assert {"T train 8 8 1 2 1", "R rollout 2 x 2 4 1 1 1", "whole job 12 12 2 3", "lower bound 2 3"} <= set(
        lines
    )
    assert lines[-1] == "Proved optimal; at the lower bound on every level."


@pytest.mark.parametrize(
    ("racks", "hosts", "optimal", "verdict"),
    [
        (3, 3, True, "Proved optimal; at the lower bound on every level."),
        (2, 3, True, "Proved optimal; 1 rack above the lower bound."),
        (1, 2, False, "Not proved optimal; 2 racks and 1 host above the lower bound."),
    ],
)
def test_the_distance_from_the_lower_bound_is_shown(draw, monkeypatch, racks, hosts, optimal, verdict):
    real_plan, bound = planner.plan, {"zone": 1, "block": 1, "rack": racks, "host": hosts}
    monkeypatch.setattr(
        planner, "plan", lambda *given: replace(real_plan(*given), fewest_domains=bound, optimal=optimal)
    )
    apart = component("rollout", replicas=3, gpu=1, spread={"required": "rack"})
    lines = [" ".join(line.split()) for line in draw(placement(apart), "3x1x4").splitlines()]
    assert f"lower bound 1 1 {racks} {hosts}" in lines
    assert lines[-1] == verdict


def test_a_thousand_hosts_stay_readable_in_a_pipe(draw):
    train = component("train", workers=2304, gpu=1, segments=[{"size": 72, "required": "rack"}])
    rollout = component("rollout", replicas=144, workers=4, gpu=1, topology={"required": "host"})
    text = draw(placement(train, rollout, BUFFER), "56x18x4")
    assert text.isascii()
    assert "\x1b" not in text
    assert len(text.splitlines()) < 60
    assert max(map(len, text.splitlines())) <= 140
    assert "and 16 unused racks: 288 hosts, 1,152 GPUs" in text
    assert "".join(re.findall(r"\bT{4}\b", text)).count("T") == 2304
    assert text.count("+ 18 buffer") == 32


def test_like_racks_of_a_large_plan_are_drawn_once(draw):
    text = draw(placement(component("train", workers=400, gpu=1)), "50x2x4")
    assert "and 49 more racks like it, to rack r49" in text
    assert (
        draw(placement(component("train", workers=400, gpu=1)), "50x2x4", "-o", "wide").count("TTTT") == 100
    )


def test_a_long_rack_wraps(draw):
    lines = draw(placement(component("train", workers=400, gpu=1)), "100x4").splitlines()
    assert sum(line.count("TTTT") for line in lines) == 100
    assert max(map(len, lines)) <= 140


def test_shared_gpus_and_like_initials_get_their_own_symbols(draw):
    parts = component("ref", workers=2, gpu=1), component("rollout", workers=4, gpu=1)
    text = draw(placement(*parts, strategy="Colocate"), "1x4")
    assert "@@OO" in text
    assert "@ shared by ref + rollout" in text


def test_colour_only_adds_to_the_text(draw):
    job = placement(TRAIN, ROLLOUT, BUFFER)
    coloured = draw(job, "2x2x4", env={"FORCE_COLOR": "1", "TERM": "xterm-256color"})
    assert "\x1b[" in coloured
    assert re.sub(r"\x1b\[[\d;]*m", "", coloured) == draw(job, "2x2x4")


def test_svg_has_a_cell_for_each_gpu_and_a_dot_for_each_buffer(draw):
    root = ElementTree.fromstring(draw(placement(TRAIN, ROLLOUT, BUFFER), "2x2x4", "-o", "svg"))
    fills = [cell.get("fill") for cell in root.findall(f"{SVG}g/{SVG}rect")]
    assert (len(fills), fills.count(COLOURS[0]), fills.count(COLOURS[1])) == (16, 8, 4)
    assert [dot.get("fill") for dot in root.findall(f"{SVG}g/{SVG}circle")] == [COLOURS[2]] * 2
    for cell in root.iter(f"{SVG}rect"):
        assert float(cell.get("x", 0)) + float(cell.get("width")) <= float(root.get("width"))
        assert float(cell.get("y", 0)) + float(cell.get("height")) <= float(root.get("height"))


def test_names_stay_text(draw):
    nodes = [kube_node("<b>[red]&\x1b[2J", "<script>")]
    job = placement(component("train", gpu=1))
    assert "<b>[red]&\\x1b[2J" in draw(job, nodes, env={"FORCE_COLOR": "1"})
    titles = [each.text for each in ElementTree.fromstring(draw(job, nodes, "-o", "svg")).iter(f"{SVG}title")]
    assert "<b>[red]&\\x1b[2J: train 0" in titles


def test_a_long_run_of_unused_hosts_is_only_counted(draw):
    text = draw(placement(TRAIN, BUFFER), "1000x4")
    assert "  rack r0  TTTT TTTT (998 unused hosts, 3,992 GPUs)  + 2 buffer\n" in text


def test_spares_are_not_drawn_as_free(draw):
    wanted = placement(TRAIN, repair={"spareHostsPer": {"rack": 1}})
    lines = [line.split() for line in draw(wanted, "1x4x4").splitlines()]
    assert ["r0-h2", "...."] in lines
    assert ["r0-h3", "~~~~", "spare"] in lines
    assert draw(wanted, "1x4x4", "-o", "svg").count("stroke-dasharray") == 4
