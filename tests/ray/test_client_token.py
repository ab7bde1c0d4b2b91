"""`preload` sends a request of its own to each raylet, which must carry the cluster's token."""

import urllib.error
import urllib.request

import pytest

from tests.raylab import RayLab

DRIVER = """
    import json
    from tests.ray.client_scenarios import a_process_group_restarts_in_warm_processes, connect_to

    connect_to("auto")
    a_process_group_restarts_in_warm_processes()
    print(json.dumps(["done"]))
"""


@pytest.mark.long
def test_a_process_group_restarts_in_warm_processes_under_token_authentication():
    with RayLab(token="5e" * 32) as lab:
        lab.add_node(gpus=4)
        with pytest.raises(urllib.error.HTTPError, match="401"):
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                f"{lab.dashboard_url}/api/jobs/"
            )
        assert lab.run(DRIVER) == ["done"]
