import pytest

from e2e.steering.comparison import compare


@pytest.mark.long
def test_a_job_that_does_not_fit_on_scattered_pods_is_ready_on_steered_ones(operator, namespace):
    outcomes = compare(namespace)
    unsteered, steered = outcomes["unsteered"], outcomes["steered"]
    assert (len(unsteered.racks), unsteered.reason) == (3, "DoesNotFit")
    assert (len(steered.racks), steered.reason) == (2, "Reserved")
