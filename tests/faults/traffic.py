"""The requests that the tests send, and threads that repeat them in the background."""

import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from support.mcp_http import McpClient
from support.oauth import OAuthClient

SECRET_ARGUMENT = "confidentialargument"
"""Sent only to tools that do not store it, so the leak scan must not find it."""


def send_read(mcp_client):
    return mcp_client.send_tool_call("find_inventory", query=SECRET_ARGUMENT)


def generate_item_key():
    return f"k{secrets.token_hex(6)}"


def build_write_arguments(item_key):
    return {"idempotency_key": item_key, "items": [{"key": item_key, "name": item_key}]}


def send_write(mcp_client, item_key=None):
    arguments = build_write_arguments(item_key or generate_item_key())
    return mcp_client.send_tool_call("bulk_upsert_inventory", **arguments)


def is_tool_success(response):
    return response.status_code == 200 and response.json().get("result", {}).get("isError") is False


@contextmanager
def run_in_background(*functions, interval_seconds=0.02, min_calls=2, max_calls=10_000):
    """Call each of `functions` once before the block, then repeatedly in a thread until the block has ended.

    Yields a list of results for each function. On exit, each list has at least `min_calls` results.
    """
    result_lists, stop_requested = [[function()] for function in functions], threading.Event()

    def call_repeatedly(function, results):
        is_stopping = False
        while len(results) < (min_calls if is_stopping else max_calls):
            is_stopping = stop_requested.wait(interval_seconds)
            results.append(function())

    with ThreadPoolExecutor(len(functions)) as pool:
        futures = [pool.submit(call_repeatedly, *pair) for pair in zip(functions, result_lists, strict=True)]
        try:
            yield result_lists
        finally:
            stop_requested.set()
    for future in futures:
        future.result()


class RefreshingClient:
    """An OAuth client that rotates its refresh token. After a lost response, it retries the same token."""

    def __init__(self, instance, user):
        self._oauth_client, self._mcp_url = OAuthClient(instance), instance.mcp_url
        self._tokens = self._oauth_client.obtain_tokens(user)

    @property
    def mcp_client(self):
        """A client with the latest access token."""
        return McpClient(self._mcp_url, self._tokens["access_token"])

    def refresh_tokens(self):
        response = self._oauth_client.refresh_tokens(self._tokens["refresh_token"])
        if response.status_code == 200:
            self._tokens = response.json()
        return response

    def refresh_and_read(self):
        """Return whether both succeeded. A new access token is not cached, so both servers take part."""
        return self.refresh_tokens().status_code == 200 and is_tool_success(send_read(self.mcp_client))
