"""Refresh, revocation (RFC 7009) and introspection (RFC 7662)."""

import time

import pytest

from gatelatch.project import Project
from support.concurrency import run_concurrently
from support.instance import HTTP, READ, WRITE, Instance
from support.mcp_http import McpClient
from support.oauth import OAuthClient, get_oauth_error


def rotate_refresh_token(oauth_client, token):
    response = oauth_client.refresh_tokens(token)
    assert response.status_code == 200, response.text
    return response.json()["refresh_token"]


def test_concurrent_refreshes_return_same_successor(oauth_client, owner):
    first_token = oauth_client.obtain_tokens(owner)["refresh_token"]
    (successor,) = set(run_concurrently(20, lambda: rotate_refresh_token(oauth_client, first_token)))
    assert len({first_token, successor, rotate_refresh_token(oauth_client, successor)}) == 3


def test_old_token_within_grace_period_returns_current_token(oauth_client, owner):
    tokens = [oauth_client.obtain_tokens(owner)["refresh_token"]]
    for _ in range(3):
        tokens.append(rotate_refresh_token(oauth_client, tokens[-1]))
    assert {rotate_refresh_token(oauth_client, old_token) for old_token in tokens[:-1]} == {tokens[-1]}


def test_replay_after_grace_period_revokes_connection(tmp_path):
    instance = Instance(tmp_path, tokens={"refresh_grace_seconds": 1})
    with instance:
        oauth_client, user = OAuthClient(instance), instance.create_user()
        first_token = oauth_client.obtain_tokens(user)["refresh_token"]
        second_token = rotate_refresh_token(oauth_client, first_token)
        time.sleep(1.1)
        third_token = rotate_refresh_token(oauth_client, second_token)
        assert get_oauth_error(oauth_client.refresh_tokens(first_token)) == (400, "invalid_grant")
        assert get_oauth_error(oauth_client.refresh_tokens(third_token)) == (400, "invalid_grant")
        assert "used again" in instance.get_audit_records(user.workspace)[0]["detail"]


def test_forged_token_or_other_client_cannot_revoke_connection(gatelatch, oauth_client, owner):
    token = rotate_refresh_token(oauth_client, oauth_client.obtain_tokens(owner)["refresh_token"])
    for response in (
        oauth_client.refresh_tokens(token.replace("_1.", "_0.", 1)),
        OAuthClient(gatelatch).refresh_tokens(token),
    ):
        assert get_oauth_error(response) == (400, "invalid_grant")
    assert OAuthClient(gatelatch).post_form("revoke", token=token).status_code == 400
    assert oauth_client.refresh_tokens(token).status_code == 200


def test_refresh_can_narrow_but_not_widen_scopes(gatelatch, oauth_client, owner):
    token = oauth_client.obtain_tokens(owner, READ, WRITE)["refresh_token"]
    narrowed_tokens = oauth_client.refresh_tokens(
        token, scope=f"{READ} inventory:delete offline_access"
    ).json()
    assert narrowed_tokens["scope"] == READ
    assert (
        McpClient(gatelatch.mcp_url, narrowed_tokens["access_token"])
        .send_tool_call("bulk_upsert_inventory")
        .status_code
        == 403
    )
    assert oauth_client.refresh_tokens(narrowed_tokens["refresh_token"]).json()["scope"] == f"{READ} {WRITE}"


@pytest.mark.parametrize("token_type", ["access_token", "refresh_token"])
def test_revoking_either_token_revokes_only_its_connection(gatelatch, oauth_client, owner, token_type):
    tokens, other_tokens = oauth_client.obtain_tokens(owner), oauth_client.obtain_tokens(owner)
    assert oauth_client.post_form("revoke", token=tokens[token_type]).status_code == 200
    assert get_oauth_error(oauth_client.refresh_tokens(tokens["refresh_token"])) == (400, "invalid_grant")
    gatelatch.wait_for_changes()
    assert McpClient(gatelatch.mcp_url, tokens["access_token"]).get_status() == 401
    assert McpClient(gatelatch.mcp_url, other_tokens["access_token"]).get_status() == 200
    assert oauth_client.post_form("revoke", token="unknown").status_code == 200


def test_introspection_requires_resource_credentials(gatelatch, oauth_client, owner):
    url, form = (
        f"{gatelatch.auth_url}/oauth/introspect",
        {"token": oauth_client.obtain_tokens(owner)["access_token"]},
    )
    enrolment = Project(gatelatch.config).resource_database.get_enrolments()["inventory"]
    assert HTTP.post(url, data=form).status_code == 401
    assert HTTP.post(url, data=form, auth=(enrolment.resource_id, "wrong")).status_code == 401
    introspection = HTTP.post(url, data=form, auth=(enrolment.resource_id, enrolment.credential)).json()
    assert introspection.items() >= {"active": True, "aud": gatelatch.mcp_url, "scope": READ}.items()
    assert (
        HTTP.post(url, data={"token": "x"}, auth=(enrolment.resource_id, enrolment.credential)).json()[
            "active"
        ]
        is False
    )
