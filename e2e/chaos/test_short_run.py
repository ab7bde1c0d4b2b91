from functools import partial
from random import Random

import pytest

from e2e.chaos import faults
from e2e.chaos.run import run

SHORT = [
    partial(faults.kill_controller_at, change="add_guest", target="dashboard", write=1, after=True),
    partial(faults.delete_while_ray_is_unreachable),
    partial(faults.kill_controller_at, change="resize_job", target="api", write=2, after=True),
    partial(faults.deliver_a_job_late, change="add_guest"),
    partial(faults.two_controllers),
    partial(faults.outage, target="api", mode="nonsense"),
    partial(faults.outage, target="dashboard", mode="nonsense"),
    partial(faults.kill_pod_with_webhook_down),
]


@pytest.mark.long
def test_every_check_holds_after_each_of_a_few_faults(operator):
    run(SHORT, Random(1))
