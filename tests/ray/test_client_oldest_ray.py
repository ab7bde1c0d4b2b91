import pytest

from tests.ray.client_scenarios import SCENARIOS, add_nodes
from tests.ray_versions import OLDEST_RAY, python_with_ray
from tests.raylab import RayLab

DRIVER = """
    import json, ray
    from tests.ray.client_scenarios import SCENARIOS, connect_to

    connect_to("auto")
    print(json.dumps([ray.__version__, *(scenario() or scenario.__name__ for scenario in SCENARIOS)]))
"""


@pytest.mark.long
def test_every_scenario_holds_on_the_oldest_ray():
    with RayLab(python_with_ray(OLDEST_RAY)) as lab:
        add_nodes(lab)
        assert lab.run(DRIVER, timeout=800) == [OLDEST_RAY, *(scenario.__name__ for scenario in SCENARIOS)]
