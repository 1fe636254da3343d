"""The guards that require a recent sign-in or a second factor, and resubmission of the saved form."""

import html
import re

import pytest

from signin.helpers import backdate_sessions, get_signed_in_email, list_api_keys
from support.instance import DELETE, READ
from support.oauth import FormInputs, OAuthClient, get_redirect_query
from support.totp import add_authenticator, generate_next_code


@pytest.fixture
def browser_client(open_browser, user):
    return open_browser(user)


def resubmit_saved_form(browser_client, page):
    fields = {}
    for element in FormInputs(page).elements:
        fields.setdefault(element["name"], []).append(element["value"])
    return browser_client.post(html.unescape(re.search(r'action="(.*?)"', page.text)[1]), data=fields)


def complete_reauthentication(browser_client, redirect, user):
    """Follow a guard's `redirect`, sign in as `user`, and return the page after that."""
    page = browser_client.get(redirect.headers["Location"])
    assert "Confirm that it is you" in page.text
    response = browser_client.submit_form(page, email=user.email, password=user.password)
    return browser_client.get(response.headers["Location"])


def submit_key_form(browser_client, user):
    form = browser_client.get(f"/w/{user.workspace}/keys/new")
    return browser_client.submit_form(form, name="Nightly", scope=READ)


def test_only_delete_scope_requires_reauthentication_and_saved_form_is_single_use(
    instance, user, browser_client
):
    oauth_client = OAuthClient(instance)
    oauth_client.obtain_code(browser_client, READ, DELETE)
    backdate_sessions(instance, user)
    oauth_client.obtain_code(browser_client, READ)
    redirect = browser_client.submit_form(
        browser_client.get(oauth_client.build_authorize_url(DELETE)), decision="allow", scope=[READ, DELETE]
    )
    saved_form = complete_reauthentication(browser_client, redirect, user)
    tokens = oauth_client.redeem_code(
        get_redirect_query(resubmit_saved_form(browser_client, saved_form))["code"]
    ).json()
    assert set(tokens["scope"].split()) == {READ, DELETE}
    assert browser_client.get(saved_form.url).status_code == 400
    assert "glk_live_" in submit_key_form(browser_client, user).text


def test_device_grant_of_delete_scope_requires_reauthentication(instance, user, browser_client):
    grant_type = "urn:ietf:params:oauth:grant-type:device_code"
    oauth_client = OAuthClient(instance, grant_types=["authorization_code", grant_type])
    device_response = oauth_client.post_form("device", scope=DELETE, resource=instance.mcp_url).json()

    def poll_token_endpoint():
        return oauth_client.post_form(
            "token", grant_type=grant_type, device_code=device_response["device_code"]
        ).json()

    backdate_sessions(instance, user)
    redirect = browser_client.submit_form(
        browser_client.get(device_response["verification_uri_complete"]), decision="allow", scope=DELETE
    )
    assert poll_token_endpoint()["error"] == "authorization_pending"
    saved_form = complete_reauthentication(browser_client, redirect, user)
    assert "Device connected" in resubmit_saved_form(browser_client, saved_form).text
    assert poll_token_endpoint()["scope"] == DELETE


@pytest.mark.parametrize("kind", ["credentials", "rule"])
def test_creating_machine_client_requires_reauthentication(instance, user, browser_client, kind):
    def list_machine_clients():
        items = instance.run_command("machine", "list", "--workspace", user.workspace, "--json")["items"]
        return [(item["kind"], item["scopes"]) for item in items]

    backdate_sessions(instance, user)
    rule_fields = {"issuer": "github", "repository_id": "74", "owner_id": "65", "branch": "main"}
    form = browser_client.get(f"/w/{user.workspace}/machines/{kind}")
    redirect = browser_client.submit_form(form, name="Sync", service="sync", scope=READ, **rule_fields)
    assert list_machine_clients() == []
    resubmit_saved_form(browser_client, complete_reauthentication(browser_client, redirect, user))
    assert list_machine_clients() == [(kind, [READ])]


def test_saved_form_is_not_applied_without_reauthentication_by_same_user(instance, user, browser_client):
    backdate_sessions(instance, user)
    saved_form = browser_client.get(get_redirect_query(submit_key_form(browser_client, user))["next"])
    redirect = resubmit_saved_form(browser_client, saved_form)
    other_user = instance.create_user("admin", user.workspace)
    assert "someone else" in complete_reauthentication(browser_client, redirect, other_user).text
    assert list_api_keys(instance, user) == []


def test_stale_session_cannot_change_factors_even_after_password_change(
    instance, user, browser_client, open_browser
):
    totp, _, _ = add_authenticator(browser_client)
    backdate_sessions(instance, user)
    page, user.password, old_password = browser_client.get("/account"), "a newer password", user.password
    browser_client.submit_form(page, "/account/password", current=old_password, password=user.password)
    redirect = browser_client.submit_form(
        browser_client.get("/account"), "/account/security/authenticator/remove"
    )
    second_step_page = complete_reauthentication(browser_client, redirect, user)
    assert browser_client.get("/account/security/passkeys/new").status_code == 303
    response = browser_client.submit_form(second_step_page, code=generate_next_code(totp))
    resubmit_saved_form(browser_client, browser_client.get(response.headers["Location"]))
    assert get_signed_in_email(open_browser(user))


def test_mfa_policy_blocks_pages_and_consent_until_enrolment(instance, user, browser_client, open_browser):
    other_user, oauth_client = instance.create_user("member", user.workspace), OAuthClient(instance)
    policy_path, member_browser = f"/w/{user.workspace}/sign-in", open_browser(other_user)
    add_authenticator(browser_client)
    browser_client.submit_form(browser_client.get(policy_path), required="yes")
    assert other_user.email in browser_client.get(policy_path).text
    assert "requires a passkey" in member_browser.get(f"/w/{user.workspace}/keys", follow_redirects=True).text
    redirect = member_browser.submit_form(
        member_browser.get(oauth_client.build_authorize_url()), decision="allow", scope=READ
    )
    assert redirect.headers["Location"] == "/account/security"
    _, _, recovery_page = add_authenticator(member_browser)
    saved_form = member_browser.get(re.search(r'href="([^"]*)">I have saved', recovery_page.text)[1])
    assert (
        oauth_client.redeem_code(
            get_redirect_query(resubmit_saved_form(member_browser, saved_form))["code"]
        ).json()["scope"]
        == READ
    )
    assert member_browser.get(f"/w/{user.workspace}/keys").status_code == 200
    assert other_user.email not in browser_client.get(policy_path).text
