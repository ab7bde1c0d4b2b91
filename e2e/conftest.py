import pytest

from e2e import diagnostics, install, kube
from e2e.cluster import lifecycle
from tests import skips

pytest_make_collect_report = skips.pytest_make_collect_report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    report = skips.fail_if_skipped((yield))
    # Here and not in the fixture, so that namespaces of any scope are still there.
    if report.failed and report.when != "teardown":
        for name in kube.open_namespaces:
            report.sections += [(f"{name}: {title}", text) for title, text in diagnostics.describe(name)]
    return report


@pytest.fixture(scope="session", autouse=True)
def cluster():
    if not lifecycle.is_connected():
        pytest.exit("Run these tests as `python -m e2e.cluster run -- pytest e2e`.", returncode=2)
    lifecycle.mend()


@pytest.fixture(scope="session")
def webhook(cluster):
    """This checkout's chart, installed with default values, and its webhook serving."""
    install.install_operator(wait_for=["webhook"])


@pytest.fixture(scope="session")
def operator(webhook):
    """The same, with the controller ready too."""
    install.wait_for_rollout("controller")


@pytest.fixture
def namespace():
    with kube.temporary_namespace() as name:
        yield name


@pytest.fixture(scope="module")
def module_namespace():
    """For a RayCluster that the tests of one module share."""
    with kube.temporary_namespace() as name:
        yield name
