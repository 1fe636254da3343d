from contextlib import ExitStack

import pytest

from support.oauth import BrowserClient, OAuthClient


@pytest.fixture
def oauth_client(gatelatch):
    return OAuthClient(gatelatch)


@pytest.fixture
def browser_client(open_browser_client, owner):
    return open_browser_client(owner)


@pytest.fixture
def open_browser_client(gatelatch):
    """A factory of browser clients, which are closed after the test."""
    with ExitStack() as stack:
        yield lambda user=None, **options: stack.enter_context(BrowserClient(gatelatch, user, **options))
