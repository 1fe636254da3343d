import pytest

from faults.cluster import Cluster
from faults.leak_scan import find_leaks

# The tests mostly wait, so `make faults` runs each database's tests in a separate process.
DATABASES = [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in ("sqlite", "postgresql")]


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.timeout(600))


@pytest.fixture(scope="session", params=DATABASES)
def session_cluster(request, tmp_path_factory):
    """Its teardown scans for the secrets of every test that used it, whatever their order."""
    with Cluster(tmp_path_factory.mktemp(request.param), request.param) as cluster:
        yield cluster
        assert find_leaks(cluster) == []


@pytest.fixture
def cluster(session_cluster):
    """The shared cluster, with any server that an earlier test left stopped running again."""
    session_cluster.restart_stopped_servers()
    return session_cluster


@pytest.fixture
def owner(cluster):
    """The owner of a new workspace."""
    return cluster.create_user()
