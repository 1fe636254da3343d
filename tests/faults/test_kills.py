"""Process kills, restarts and revocations under load."""

import itertools
import random
import signal
import time
from collections import Counter
from functools import partial

import httpx2

from faults.traffic import (
    RefreshingClient,
    build_write_arguments,
    generate_item_key,
    is_tool_success,
    run_in_background,
    send_read,
    send_write,
)
from gatelatch.project import Project
from gatelatch_resource.audit.digest import Digester
from support.concurrency import wait_until
from support.instance import READ, WRITE
from support.mcp_http import McpClient
from support.oauth import OAuthClient


def map_disconnect_to_502(send_request):
    """If a node dies between a response's headers and its body, Caddy can only close the connection."""
    try:
        return send_request()
    except httpx2.RemoteProtocolError, httpx2.ReadError:
        return httpx2.Response(502)


def test_twenty_kills_lose_no_acknowledged_write_and_revoke_no_connection(cluster, owner):
    agent, rng = cluster.create_agent(owner), random.Random(9)
    refreshing_clients = [RefreshingClient(cluster, owner) for _ in range(2)]

    def attempt_write():
        item_key = generate_item_key()
        return item_key, map_disconnect_to_502(lambda: send_write(agent, item_key))

    refresh_functions = [
        partial(map_disconnect_to_502, client.refresh_tokens) for client in refreshing_clients
    ]
    with run_in_background(
        attempt_write, attempt_write, *refresh_functions, interval_seconds=0.05, min_calls=100, max_calls=4000
    ) as result_lists:
        for index in range(10):
            for node in (cluster.auth_nodes[index % 2], cluster.resource_nodes[index % 2]):
                time.sleep(rng.uniform(0.1, 0.5))
                node.kill()
            cluster.restart_stopped_servers()
    write_responses = dict(itertools.chain(*result_lists[:2]))
    refresh_statuses = {response.status_code for response in itertools.chain(*result_lists[2:])}

    assert 401 not in {response.status_code for response in write_responses.values()}
    assert {status for status in refresh_statuses if status <= 500} == {200}
    for client in refreshing_clients:
        assert client.refresh_tokens().status_code == 200
        assert client.mcp_client.get_status() == 200
    acknowledged_keys = {key for key, response in write_responses.items() if is_tool_success(response)}
    stored_keys = {key for (key,) in cluster.fetch_rows("resource", "SELECT key FROM inventory_items")}
    assert len(acknowledged_keys) > 100
    assert acknowledged_keys <= stored_keys

    # Each write has unique arguments, and therefore a unique digest.
    records = cluster.wait_for_call_records(owner, "bulk_upsert_inventory", len(acknowledged_keys))
    outcomes_by_digest = {record["digest"]: record["outcome"] for record in records}
    assert len(outcomes_by_digest) == len(records)
    digester = Digester(Project(cluster.config).resource_database.keyring)
    for key in stored_keys & write_responses.keys():
        outcome = outcomes_by_digest[digester.compute_digest(build_write_arguments(key))]
        assert outcome == "ok" or key not in acknowledged_keys


def test_rolling_restart_and_reload_fail_no_call(cluster, owner):
    agent = cluster.create_agent(owner)
    with run_in_background(
        lambda: is_tool_success(send_read(agent)),
        RefreshingClient(cluster, owner).refresh_and_read,
        lambda: is_tool_success(send_write(agent)),
        min_calls=20,
    ) as result_lists:
        for nodes in zip(cluster.auth_nodes, cluster.resource_nodes, strict=True):
            for node in nodes:
                node.process.terminate()
            assert [node.process.wait(60) for node in nodes] == [0, 0]
            cluster.restart_stopped_servers()
        old_worker_pids = {pid for node in cluster.nodes for pid in node.list_worker_pids()}
        assert len(old_worker_pids) >= len(cluster.nodes)
        for node in cluster.nodes:
            node.process.send_signal(signal.SIGHUP)
        wait_until(lambda: old_worker_pids.isdisjoint(cluster.list_node_pids()), 60)
    assert all(map(all, result_lists)), [Counter(results) for results in result_lists]
    read_count = sum(map(len, result_lists[:2]))
    assert len(cluster.wait_for_call_records(owner, "find_inventory", read_count)) == read_count


def test_revocation_under_load_reaches_both_nodes_within_one_second(cluster, owner):
    oauth_client, key = OAuthClient(cluster), cluster.create_key(owner, READ, WRITE)
    tokens = oauth_client.obtain_tokens(owner)
    other_agent, host_numbers = cluster.create_agent(owner), itertools.cycle(range(250))

    def revoke_key():
        cluster.run_command("key", "revoke", key["id"])

    def revoke_connection():
        oauth_client.post_form("revoke", token=tokens["refresh_token"]).raise_for_status()

    def send_timed_read(node, credential):
        # The client IP varies, since an address that exceeds `limits.refusal_burst` gets 429 in place of 401.
        headers = {"X-Forwarded-For": f"203.0.113.{next(host_numbers)}"}
        mcp_client = McpClient(f"{node.url}/mcp", credential, headers=headers)
        return time.monotonic(), send_read(mcp_client).status_code

    for credential, revoke_credential in (
        (key["key"], revoke_key),
        (tokens["access_token"], revoke_connection),
    ):
        read_functions = [partial(send_timed_read, node, credential) for node in cluster.resource_nodes] * 2
        with run_in_background(
            lambda: is_tool_success(send_write(other_agent)), *read_functions, interval_seconds=0.005
        ) as (write_results, *read_result_lists):
            time.sleep(1.5)
            revoke_credential()
            revoked_at = time.monotonic()
            time.sleep(2.5)
        assert all(write_results)
        for read_results in read_result_lists:
            _, status_before_revocation = read_results[0]
            assert status_before_revocation == 200
            assert {status for sent_at, status in read_results if sent_at > revoked_at + 1} == {401}
