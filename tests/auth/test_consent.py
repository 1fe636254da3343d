"""The consent page: displayed details, default scopes and validation of the decision."""

import pytest

from support.instance import DELETE, READ, WRITE
from support.mcp_http import McpClient
from support.oauth import FormInputs, OAuthClient, get_redirect_query


def get_checked_scopes(browser_client, oauth_client, scope):
    return set(FormInputs(browser_client.get(oauth_client.build_authorize_url(scope))).get_scopes("checked"))


def test_consent_page_shows_client_redirect_host_and_tools_and_forbids_framing(
    gatelatch, owner, browser_client
):
    oauth_client = OAuthClient(
        gatelatch, client_name="<b>Claude</b>", redirect_uris=["https://app.example/callback"]
    )
    page = browser_client.get(oauth_client.build_authorize_url())
    for expected in ("&lt;b&gt;Claude&lt;/b&gt;", "app.example", owner.email, "find_inventory"):
        assert expected in page.text
    assert "not verified" in page.text.lower() or "unverified" in page.text.lower()
    assert page.headers["X-Frame-Options"] == "DENY"
    assert "frame-ancestors 'none'" in page.headers["Content-Security-Policy"]


def test_consent_is_required_again_for_granted_scopes(oauth_client, browser_client):
    oauth_client.redeem_code(oauth_client.obtain_code(browser_client))
    assert browser_client.get(oauth_client.build_authorize_url(prompt="none")).status_code == 200


def test_unrequested_scopes_are_unchecked_and_grantable(oauth_client, browser_client):
    page = browser_client.get(oauth_client.build_authorize_url(f"{READ} unknown offline_access"))
    assert FormInputs(page).get_scopes("checked") == [READ]
    assert {WRITE, DELETE} < set(FormInputs(page).get_scopes())
    code = get_redirect_query(browser_client.submit_form(page, decision="allow", scope=[READ, WRITE]))["code"]
    assert oauth_client.redeem_code(code).json()["scope"] == f"{READ} {WRITE}"


def test_request_without_scope_or_state_defaults_to_read_scopes(oauth_client, browser_client):
    checked_scopes = set(
        FormInputs(browser_client.get(oauth_client.build_authorize_url(None, state=None))).get_scopes(
            "checked"
        )
    )
    assert READ in checked_scopes and all(scope.endswith(":read") for scope in checked_scopes)


def test_delete_scope_is_checked_only_in_step_up_for_delete(gatelatch, oauth_client, browser_client):
    all_scopes = f"{READ} {WRITE} {DELETE}"
    assert get_checked_scopes(browser_client, oauth_client, all_scopes) == {READ, WRITE}
    oauth_client.redeem_code(oauth_client.obtain_code(browser_client))
    assert get_checked_scopes(browser_client, oauth_client, all_scopes) == {READ, WRITE}
    assert get_checked_scopes(browser_client, oauth_client, f"{READ} {DELETE}") == {READ, DELETE}
    reregistered_client = OAuthClient(gatelatch, redirect_uris=["http://127.0.0.1:77/callback"])
    assert get_checked_scopes(browser_client, reregistered_client, f"{READ} {DELETE}") == {READ, DELETE}
    same_name_client = OAuthClient(gatelatch, redirect_uris=["https://app.example/callback"])
    assert get_checked_scopes(browser_client, same_name_client, f"{READ} {DELETE}") == {READ}


def test_scope_above_role_is_disabled_and_rejected_if_submitted(
    gatelatch, oauth_client, owner, open_browser_client
):
    viewer = open_browser_client(gatelatch.create_user("viewer", owner.workspace))
    page = viewer.get(oauth_client.build_authorize_url(f"{READ} {WRITE}"))
    assert set(FormInputs(page).get_scopes("disabled")) == {WRITE, DELETE}
    assert "Needs the member role" in page.text
    response = viewer.submit_form(page, decision="allow", scope=[READ, WRITE])
    assert response.status_code == 400 and "needs the member role" in response.text


@pytest.mark.parametrize("scopes", [[], ["*"], ["inventory:*"]])
def test_empty_or_wildcard_scope_selection_returns_400(oauth_client, browser_client, scopes):
    page = browser_client.get(oauth_client.build_authorize_url())
    assert browser_client.submit_form(page, decision="allow", scope=scopes).status_code == 400


def test_user_can_select_only_own_workspaces(gatelatch, oauth_client, owner, browser_client):
    second_workspace, foreign_workspace = gatelatch.create_user().workspace, gatelatch.create_user().workspace
    gatelatch.run_command("user", "add", owner.email, "--workspace", second_workspace, "--role", "viewer")
    page = browser_client.get(oauth_client.build_authorize_url())
    assert (
        browser_client.submit_form(
            page, decision="allow", scope=READ, workspace=foreign_workspace
        ).status_code
        == 403
    )
    assert (
        browser_client.submit_form(
            page, decision="allow", scope=WRITE, workspace=second_workspace
        ).status_code
        == 400
    )
    code = get_redirect_query(
        browser_client.submit_form(page, decision="allow", scope=READ, workspace=second_workspace)
    )["code"]
    assert (
        "bulk_upsert_inventory"
        not in McpClient(
            gatelatch.mcp_url, oauth_client.redeem_code(code).json()["access_token"]
        ).list_tools()
    )


def test_denial_redirects_with_access_denied_and_issuer(gatelatch, oauth_client, browser_client):
    query = get_redirect_query(
        browser_client.submit_form(
            browser_client.get(oauth_client.build_authorize_url()), decision="deny", scope=READ
        )
    )
    assert (
        query.items() >= {"error": "access_denied", "state": "the state", "iss": gatelatch.auth_url}.items()
    )


def test_consent_decision_requires_post_with_csrf_token(oauth_client, browser_client):
    assert (
        browser_client.post(
            oauth_client.build_authorize_url(), data={"decision": "allow", "scope": READ}
        ).status_code
        == 400
    )
    assert browser_client.get(oauth_client.build_authorize_url(decision="allow")).status_code == 200
