"""Credential validation, cache invalidation, and Host and Origin validation."""

import time

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from gatelatch_resource.core.errors import HttpError
from gatelatch_resource.transport.origin_validation import OriginValidator
from gatelatch_shared.settings import Settings
from support.instance import DELETE, HTTP, READ, WRITE, Instance
from support.mcp_http import McpClient
from support.oauth import OAuthClient
from support.workers import send_to_every_worker


def collect_statuses(client):
    return {response.status_code for response in send_to_every_worker(client)}


def collect_write_tool_visibility(client):
    return {
        any(tool["name"] == "bulk_upsert_inventory" for tool in response.json()["result"]["tools"])
        for response in send_to_every_worker(client)
    }


def test_unauthenticated_request_returns_challenge_with_metadata_url(sample_instance):
    mcp_url = sample_instance.get_mcp_url("sample")
    metadata_url = f"{sample_instance.origin}/.well-known/oauth-protected-resource/sample/mcp"
    response = McpClient(mcp_url).post("tools/list")
    assert response.status_code == 401
    expected_challenge = f'Bearer scope="sample:read", resource_metadata="{metadata_url}"'
    assert response.headers["WWW-Authenticate"] == expected_challenge
    metadata = HTTP.get(metadata_url).json()
    assert (metadata["resource"], metadata["authorization_servers"]) == (mcp_url, [sample_instance.auth_url])
    assert metadata["scopes_supported"] == ["sample:read"]


def test_root_metadata_describes_default_resource(sample_instance):
    metadata = HTTP.get(f"{sample_instance.origin}/.well-known/oauth-protected-resource").json()
    assert metadata["resource"] == sample_instance.mcp_url


def test_credential_for_another_audience_returns_401(sample_instance, owner):
    for credential in (
        OAuthClient(sample_instance).obtain_tokens(owner)["access_token"],
        sample_instance.create_key(owner)["key"],
    ):
        assert McpClient(sample_instance.mcp_url, credential).get_status() == 200
        response = McpClient(sample_instance.get_mcp_url("sample"), credential).post("tools/list")
        assert response.status_code == 401 and 'error="invalid_token"' in response.headers["WWW-Authenticate"]


def test_forged_or_query_string_credential_returns_401(sample_instance, owner):
    tokens, key = OAuthClient(sample_instance).obtain_tokens(owner), sample_instance.create_key(owner)["key"]
    claims = jwt.decode(tokens["access_token"], options={"verify_signature": False})
    header = {name: jwt.get_unverified_header(tokens["access_token"])[name] for name in ("typ", "kid")}
    untrusted_key = jwt.Key.load(ec.generate_private_key(ec.SECP256R1()), "ES256")
    for credential in (
        jwt.encode(claims, None, "none", header),
        jwt.encode(claims, jwt.Key.load("k" * 32, "HS256"), "HS256", header),
        jwt.encode(claims, untrusted_key, "ES256", header),
        jwt.encode(claims, untrusted_key, "ES256", header | {"kid": "new"}),
        tokens["refresh_token"],
        key.replace("live", "test"),
        key[:-1],
    ):
        assert McpClient(sample_instance.mcp_url, credential).get_status() == 401
    assert McpClient(f"{sample_instance.mcp_url}?access_token={tokens['access_token']}").get_status() == 401


def test_key_is_accepted_in_x_api_key_header(sample_instance, owner):
    headers = {"X-Api-Key": sample_instance.create_key(owner)["key"]}
    assert McpClient(sample_instance.mcp_url, headers=headers).get_status() == 200


def test_cached_key_returns_401_after_expiry_on_every_worker(sample_instance, owner):
    for lifetime_seconds in (2, 8, 30):  # On a slow machine, the key can expire before it is cached.
        started_at = time.time()
        key = sample_instance.create_key(owner, options=["--expires", f"{lifetime_seconds}s"])["key"]
        latest_expiry = time.time() + lifetime_seconds
        statuses = collect_statuses(client := McpClient(sample_instance.mcp_url, key))
        if time.time() < started_at + lifetime_seconds:
            break
    assert statuses == {200}
    time.sleep(max(0, latest_expiry - time.time()))
    assert collect_statuses(client) == {401}


def test_revocation_and_demotion_apply_within_one_second_on_every_worker(sample_instance, owner):
    member = sample_instance.create_user("member", owner.workspace)
    revoked_key = sample_instance.create_key(owner)
    revoked_client = McpClient(sample_instance.mcp_url, revoked_key["key"])
    member_credentials = (
        sample_instance.create_key(member, READ, WRITE)["key"],
        OAuthClient(sample_instance).obtain_tokens(member, READ, WRITE)["access_token"],
    )
    member_clients = [McpClient(sample_instance.mcp_url, credential) for credential in member_credentials]
    assert collect_statuses(revoked_client) == {200}
    assert [collect_write_tool_visibility(client) for client in member_clients] == [{True}, {True}]

    sample_instance.run_command("key", "revoke", revoked_key["id"])
    sample_instance.run_command(
        "user", "set-role", member.email, "--workspace", member.workspace, "--role", "viewer"
    )
    time.sleep(1)  # The documented bound, so this test must not wait for the change feed.
    assert collect_statuses(revoked_client) == {401}
    assert [collect_write_tool_visibility(client) for client in member_clients] == [{False}, {False}]
    error = member_clients[1].call_failing_tool("bulk_upsert_inventory", idempotency_key="k")
    assert error["code"] == "authorization"


def test_id_from_another_workspace_returns_not_found(sample_instance, owner):
    client, other_client = (
        McpClient(sample_instance.mcp_url, sample_instance.create_key(user, READ, WRITE, DELETE)["key"])
        for user in (owner, sample_instance.create_user())
    )
    other_client.call_tool(
        "bulk_upsert_inventory", idempotency_key="k", items=[{"key": "saw", "name": "Saw"}]
    )
    (item,) = other_client.call_tool("find_inventory", query="saw")["items"]
    assert client.call_tool("find_inventory", query="saw")["items"] == []
    error = client.call_failing_tool(
        "delete_inventory_item", item_id=item["item_id"], idempotency_key="k", confirm=True
    )
    assert error["code"] == "not_found"
    assert other_client.call_tool("find_inventory", query="saw")["count"] == 1


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({"Host": "elsewhere.example"}, 421),
        ({"Host": "localhost.elsewhere.example"}, 421),
        ({"Origin": "https://elsewhere.example"}, 403),
        ({"Origin": "http://localhost.elsewhere.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://localhost:6274"}, 200),
    ],
)
def test_unknown_host_or_origin_is_rejected(mcp_client, headers, expected_status):
    assert mcp_client.post("tools/list", headers=headers).status_code == expected_status


@pytest.mark.parametrize("port", ["", ":8443"])
def test_configured_ipv6_host_is_allowed(tmp_path, port):
    instance = Instance(tmp_path, resource={"url": f"https://[2001:db8::1]{port}/mcp"})
    validator = OriginValidator(Settings.load_file(instance.config))
    validator.validate_headers({"host": f"[2001:db8::1]{port}"})
    with pytest.raises(HttpError):
        validator.validate_headers({"host": f"[2001:db8::2]{port}"})


def test_loopback_origin_passes_preflight_and_can_read_challenge(sample_instance):
    headers = {"Origin": "http://127.0.0.1:6274"}
    preflight = HTTP.options(
        sample_instance.mcp_url, headers=headers | {"Access-Control-Request-Headers": "authorization"}
    )
    assert preflight.is_success and preflight.headers["Access-Control-Allow-Headers"] == "authorization"
    response = McpClient(sample_instance.mcp_url, headers=headers).post("tools/list")
    assert "WWW-Authenticate" in response.headers["Access-Control-Expose-Headers"]
