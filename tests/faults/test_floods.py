"""Request floods and slow clients."""

import itertools
import secrets
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import pytest

from faults.cluster import MAX_UNUSED_CLIENTS
from faults.traffic import RefreshingClient, run_in_background
from gatelatch_shared.api_key_format import generate_api_key
from support.instance import HTTP
from support.mcp_http import McpClient
from support.oauth import REDIRECT, BrowserClient, FormInputs, OAuthClient

FLOOD_CONCURRENCY = 16


@contextmanager
def assert_available_with_bounded_memory(cluster, user):
    """Assert that `user` can refresh and call throughout the block, and that no node's memory grows much."""
    refreshing_client = RefreshingClient(cluster, user)
    initial_rss_mb = {node: node.read_rss_mb() for node in cluster.nodes}
    with run_in_background(refreshing_client.refresh_and_read, interval_seconds=0.2) as (results,):
        yield
    assert all(results), Counter(results)
    # Each password hash in progress holds 19 MiB, in at most eight threads.
    for node, rss_mb in initial_rss_mb.items():
        assert node.read_rss_mb() - rss_mb < (200 if node in cluster.auth_nodes else 40)


def flood_nodes(nodes, request_count, send_request):
    """Send directly to `nodes`, as a proxy would for 200 client IPs, and count the status codes."""

    def get_status(index):
        headers = {"X-Forwarded-For": f"198.51.100.{index % 200}"}
        return send_request(nodes[index % 2].url, headers).status_code

    with ThreadPoolExecutor(FLOOD_CONCURRENCY) as pool:
        return Counter(pool.map(get_status, range(request_count)))


def count_rows(cluster, table, condition="TRUE"):
    return cluster.fetch_rows("auth", f"SELECT count(*) FROM {table} WHERE {condition}")[0][0]


def is_closed(connection):
    connection.settimeout(0.01)
    try:
        while connection.recv(65536):
            pass
    except TimeoutError:
        return False
    except OSError:
        pass
    return True


def test_flood_of_invalid_credentials_is_rejected_and_stores_no_rows(cluster, owner):
    credential_factories = itertools.cycle(
        [
            lambda: generate_api_key("live"),
            lambda: secrets.token_hex(2000),
            lambda: "eyJhbGciOiJub25lIn0.e30.",
        ]
    )

    def send_ping(origin, headers):
        return McpClient(f"{origin}/mcp", next(credential_factories)(), headers=headers).post("ping")

    def count_non_user_records():
        return count_rows(cluster, "audit_records", "actor NOT LIKE '%@example.com'")

    with assert_available_with_bounded_memory(cluster, owner):
        initial_count = count_non_user_records()
        statuses = flood_nodes(cluster.resource_nodes, 1500, send_ping)
    assert statuses.keys() <= {401, 429}
    assert count_non_user_records() == initial_count


def test_registration_and_sign_in_floods_keep_tables_bounded(cluster, owner):
    page = HTTP.get(f"{cluster.auth_url}/sign-in")
    cookie_header = {"Cookie": page.headers["Set-Cookie"].partition(";")[0]}

    def register_client(origin, headers):
        metadata = {"redirect_uris": [REDIRECT], "client_name": "x" * 5000}
        return HTTP.post(f"{origin}/oauth/register", json=metadata, headers=headers)

    def submit_wrong_password(origin, headers):
        fields = {"email": f"{secrets.token_hex(4)}@example.com", "password": "a wrong password"}
        form = FormInputs(page).hidden_fields | fields
        return HTTP.post(f"{origin}/sign-in", data=form, headers=headers | cookie_header)

    with assert_available_with_bounded_memory(cluster, owner):
        initial_counts = {table: count_rows(cluster, table) for table in ("browser_sessions", "users")}
        statuses = flood_nodes(cluster.auth_nodes, 500, register_client)
        assert statuses.keys() <= {201, 429, 503}
        assert statuses[201] > 2 * MAX_UNUSED_CLIENTS
        assert flood_nodes(cluster.auth_nodes, 100, submit_wrong_password).keys() <= {401, 429}
    assert {table: count_rows(cluster, table) for table in initial_counts} == initial_counts
    assert count_rows(cluster, "clients", "NOT used") <= MAX_UNUSED_CLIENTS + FLOOD_CONCURRENCY
    with BrowserClient(cluster, owner) as browser_client:
        assert OAuthClient(cluster).obtain_code(browser_client)


def test_slow_clients_time_out_and_block_no_other_caller(cluster, owner):
    head = "POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    head += f"Authorization: Bearer {cluster.create_key(owner)['key']}\r\n"
    partial_requests = [
        "",
        head + "X-Slow: ",
        head + "Content-Length: 9000\r\n\r\n[",
        head + "Transfer-Encoding: chunked\r\n\r\nfff\r\n",
    ]
    with ExitStack() as stack, assert_available_with_bounded_memory(cluster, owner):
        connections = []
        for node, partial_request in itertools.product(cluster.nodes, partial_requests * 20):
            path = "/mcp" if node in cluster.resource_nodes else "/oauth/register"
            connections.append(stack.enter_context(socket.create_connection(("127.0.0.1", node.port))))
            connections[-1].sendall(partial_request.format(path=path).encode())
        deadline = time.monotonic() + 45  # The servers' request timeout is 30 s, and is not a setting.
        while connections := [connection for connection in connections if not is_closed(connection)]:
            assert time.monotonic() < deadline, f"{len(connections)} connections are still open"
            for connection in connections[1::2]:
                with suppress(OSError):
                    connection.send(b"x")


def test_oversized_header_closes_the_connection(cluster):
    initial_pids = cluster.list_node_pids()
    for node in cluster.nodes:
        with (
            socket.create_connection(("127.0.0.1", node.port), timeout=10) as connection,
            pytest.raises(ConnectionError),
        ):
            connection.sendall(b"GET /mcp HTTP/1.1\r\nX-Long: " + b"x" * 30_000_000)
        assert node.is_ready()
    assert cluster.list_node_pids() == initial_pids
