import pytest

from tests.unit.webhook.pods import install_fake_ray


@pytest.fixture
def home(tmp_path):
    """A directory to run containers in, with a `ray` that only reports how it was called."""
    install_fake_ray(tmp_path)
    return tmp_path
