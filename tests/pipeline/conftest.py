import pytest

from pipeline.helpers import create_instance
from support.mcp_http import McpClient


@pytest.fixture(scope="package")
def sample_instance(tmp_path_factory):
    """An instance that serves the sample server twice: without middleware, and with it."""
    resources = {
        "sample": {"python": "sample_server:server"},
        "middleware": {"python": "sample_server:server_with_middleware"},
    }
    with create_instance(tmp_path_factory.mktemp("sample"), resources) as instance:
        yield instance


@pytest.fixture
def owner(sample_instance):
    return sample_instance.create_user()


@pytest.fixture
def key_factory(sample_instance, owner):
    def create_key(*risks, resource="sample"):
        scopes = [f"{resource}:{risk}" for risk in risks or ("read", "write", "delete")]
        return sample_instance.create_key(owner, *scopes)["key"]

    return create_key


@pytest.fixture
def client_factory(sample_instance, key_factory):
    def create_client(*risks, resource="sample", **options):
        key = key_factory(*risks, resource=resource)
        return McpClient(sample_instance.get_mcp_url(resource), key, **options)

    return create_client


@pytest.fixture
def mcp_client(client_factory):
    """A client of the sample server, with every scope."""
    return client_factory()
