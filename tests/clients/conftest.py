import pytest

from support.fake_document_host import FakeDocumentHost, JwtSigner
from support.instance import Instance
from support.oauth import BrowserClient


@pytest.fixture(scope="package")
def document_host(tmp_path_factory):
    with FakeDocumentHost(tmp_path_factory.mktemp("host")) as host:
        yield host


@pytest.fixture(scope="package")
def gatelatch(tmp_path_factory, document_host):
    """An instance that can fetch only from loopback hosts such as `document_host`."""
    issuers = {f"{document_host.url}/{kind}": kind for kind in ("github", "gitlab")}
    clients = {"fetch": False, "ci_issuers": issuers}
    with Instance(tmp_path_factory.mktemp("clients"), env=document_host.env, clients=clients) as instance:
        yield instance


@pytest.fixture(scope="package")
def user(gatelatch):
    return gatelatch.create_user()


@pytest.fixture(scope="package")
def browser_client(gatelatch, user):
    with BrowserClient(gatelatch, user) as client:
        yield client


@pytest.fixture(scope="package")
def signer():
    return JwtSigner()
