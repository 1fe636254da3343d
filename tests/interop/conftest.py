from contextlib import closing
from functools import partial

import pytest

from interop.client_helpers import Approver
from interop.pty_process import PtyProcess
from support.instance import READ, WRITE


@pytest.fixture(scope="session", autouse=True)
def _disabled_cimd_fetching():
    """Real clients' IDs are URLs on their vendors' hosts. Only the built-in client metadata may be used."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GATELATCH_CLIENTS__FETCH", "false")
        yield


@pytest.fixture
def process_factory(tmp_path):
    """Starts processes that share one initially empty home directory."""
    return partial(PtyProcess, home=tmp_path)


@pytest.fixture
def approver(gatelatch, owner):
    with closing(Approver(gatelatch, owner)) as approver:
        yield approver


@pytest.fixture
def authorization_header(gatelatch, owner):
    return f"Bearer {gatelatch.create_key(owner, READ, WRITE)['key']}"
