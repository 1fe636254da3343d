import pytest

from support.instance import Instance


@pytest.fixture(scope="package")
def monitored_instance(tmp_path_factory):
    """An instance that logs every request. Tests may restart it and rotate its keys."""
    with Instance(tmp_path_factory.mktemp("monitored"), operations={"log_requests": "all"}) as instance:
        yield instance
