import time
from xml.etree import ElementTree

import pytest

from rlplacement.api.history import decode_history, encode_history
from tests.command_line import run, run_json
from tests.paths import ROOT
from tests.unit.api.test_frozen_formats import HISTORY
from tests.unit.cli.test_status import condition, live


@pytest.fixture
def cluster(answers, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: decode_history(HISTORY).began + 1150)
    answers["rlplacements.rlplacement.io job"] = live(condition("Ready", "True", "Reserved"))
    answers["get rlplans.rlplacement.io history-u"] = {"spec": HISTORY}
    return answers


def test_the_data_has_the_share_and_the_incidents(cluster):
    data = run_json("history", "rlp/job")
    assert data["trainingShare"] == round(1 - (320 + 2000 + 3200 + 1600) / 17_600, 4)
    assert data["incidents"][1] == {
        "start": "2030-03-17T18:00:00Z",
        "end": "2030-03-17T18:03:20Z",
        "cause": "HeadLost",
        "nodes": ["system"],
        "stepsLost": 9,
        "gpuSecondsLost": 3200,
    }
    assert data["incidents"][2]["end"] is None
    assert data["totals"][0] == {"cause": "NodeLost", "incidents": 3, "stepsLost": 15, "gpuSecondsLost": 3600}
    assert [(each["node"], each["avoided"]) for each in data["failedNodes"]] == [("a2", False), ("a1", False)]


def test_the_text_is_as_the_docs_show_it(cluster):
    assert f"history job\n{run('history', 'job').stdout}```" in (ROOT / "docs/tasks/history.md").read_text()


def test_a_node_that_recurs_is_named_and_can_drive_no_terminal(cluster):
    history = decode_history(HISTORY)
    again = history.incidents[0].model_copy(update={"nodes": ("a\x1b[2J<",)})
    stored = encode_history(history.model_copy(update={"incidents": (again,) * 3}))
    cluster["get rlplans.rlplacement.io history-u"] = {"spec": stored}
    text = run("history", "job").stdout
    assert "Nodes that recur: a\\x1b[2J< (3 incidents)" in text
    assert "Avoided: a\\x1b[2J< until 2030-03-17T23:58:10Z" in text
    assert "\x1b" not in text
    ElementTree.fromstring(run("history", "job", "-o", "svg").stdout)


def test_the_timeline_draws_each_incident_where_and_as_long_as_it_was(cluster):
    drawing = ElementTree.fromstring(run("history", "job", "-o", "svg").stdout)
    bars = {title.text: bar.attrib for title, bar in drawing.findall("{*}g")}
    assert list(bars) == [
        "NodeLost on a2: 90 s, 7 steps lost",
        "HeadLost on system: 3 min, 9 steps lost",
        "NodeLost on a1: 2 min, 5 steps lost",
    ]
    (left, width), *others = ((float(each["x"]), float(each["width"])) for each in bars.values())
    seconds = [number * 90 / width for x, wide in others for number in (x - left, wide)]
    assert seconds == pytest.approx([200, 200, 450, 100], abs=0.1)


def test_status_shows_the_last_step_and_checkpoint(cluster):
    line = "Training: last step 75 at 2030-03-17T18:05:00Z, last checkpoint 70 at 2030-03-17T18:04:10Z"
    assert line in run("status", "job").stdout
    assert run_json("status", "job")["progress"]["checkpoint"] == 70


def test_a_job_that_was_never_ready_has_no_history(cluster):
    del cluster["get rlplans.rlplacement.io history-u"]
    assert "has no history" in run("history", "job").stdout
    data = run_json("history", "job")
    assert (data["trainingShare"], data["incidents"]) == (None, [])
    assert "has no history" in run("history", "job", "-o", "svg", code=2).stderr


def test_a_later_format_is_an_error_here_and_a_note_in_status(cluster):
    cluster["get rlplans.rlplacement.io history-u"] = {"spec": {"format": 2}}
    assert "format 2; upgrade rlplacement" in run("history", "job", code=2).stderr
    assert "progress is not shown" in run("status", "job").stderr
