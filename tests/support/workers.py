"""Sends a request to each worker of the resource server."""

from urllib.parse import urljoin

import httpx2

from support.concurrency import run_concurrently, wait_until
from support.mcp_http import build_request

WORKER_COUNT = 2


def get_worker_id(response):
    return response.headers["X-Request-Id"].rpartition("-")[0]


def send_to_every_worker(mcp_client, method="tools/list", params=None):
    """Send one request until every worker has responded, and return all responses.

    A metadata request identifies each connection's worker first, which spares the credential's rate limit.
    """
    body, headers = build_request(method, params, mcp_client.version)
    metadata_url = urljoin(mcp_client.url, "/.well-known/oauth-protected-resource/mcp")
    responses = []

    def send_to_new_worker():
        with httpx2.Client(verify=False, trust_env=False, timeout=30) as http:
            worker_id = get_worker_id(http.get(metadata_url))
            if worker_id not in map(get_worker_id, responses):
                responses.append(http.post(mcp_client.url, json=body, headers=headers | mcp_client.headers))

    def has_every_worker_responded():
        run_concurrently(WORKER_COUNT, send_to_new_worker)
        return len(set(map(get_worker_id, responses))) == WORKER_COUNT

    wait_until(has_every_worker_responded, 30)
    return responses


def collect_worker_statuses(mcp_client):
    return {response.status_code for response in send_to_every_worker(mcp_client)}
