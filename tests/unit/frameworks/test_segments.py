"""The edit that an adapter's error asks for is valid, and is enough."""

import re

import pytest
import yaml

from rlplacement.frameworks.segments import is_split, remedy
from tests.clusters import component, job, racks
from tests.unit.client.placements import placed


@pytest.mark.parametrize("gpus", [2, 4, 6])
@pytest.mark.parametrize(
    "shape",
    [
        {"workers": 12},
        {"replicas": 6, "workers": 2},
        {"replicas": 3, "workers": 4, "segments": [{"size": 2, "preferred": "rack"}]},
        {"workers": 12, "segments": [{"size": 3, "preferred": "rack"}]},
        {"workers": 12, "segments": [{"size": 4, "preferred": "host"}]},
        {"workers": 6, "gpu": 2},
    ],
    ids=str,
)
def test_the_remedy_keeps_each_run_on_a_host(shape, gpus):
    written = component("rollout", **{"gpu": 1, **shape})
    text = remedy(job(written).components[0], gpus, "host")

    edit = yaml.safe_load("{" + re.search("`(.*)`", text)[1] + "}")
    replaced = text.partition("in place of its segment of ")[2].split(" and ")
    kept = [each for each in written.get("segments", ()) if str(each["size"]) not in replaced]
    edit["segments"] = [] if "no segments" in text else kept + edit.get("segments", [])
    workers = placed(job(written | edit), racks([7, 7], [7, 7]))["rollout"]

    nodes = [worker.node for worker in workers for _ in range(int(worker.resources.gpu))]
    assert len(nodes) == 12
    assert not is_split(nodes, gpus, "host")
