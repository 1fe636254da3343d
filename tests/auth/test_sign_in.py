"""Passwords, sessions and throttling."""

import pytest


def is_signed_in(browser_client, oauth_client):
    return browser_client.get(oauth_client.build_authorize_url()).status_code == 200


def test_wrong_password_and_unknown_email_return_same_error(owner, open_browser_client):
    for email in (owner.email, "nobody@example.com"):
        response = open_browser_client().sign_in(email, "not the password")
        assert response.status_code == 401 and "do not match" in response.text


def test_session_cookie_is_httponly_and_samesite(owner, open_browser_client):
    cookies = (
        open_browser_client().sign_in(owner.email.upper(), owner.password).headers.get_list("Set-Cookie")
    )
    assert cookies and all("HttpOnly" in cookie and "SameSite=Lax" in cookie for cookie in cookies)


def test_sign_in_requires_csrf_token(owner, open_browser_client):
    form = {"email": owner.email, "password": owner.password}
    assert open_browser_client().post("/sign-in", data=form).status_code == 400


def test_sign_out_invalidates_session_on_server(oauth_client, browser_client, open_browser_client):
    cloned_session = open_browser_client(cookies=dict(browser_client.cookies))
    assert is_signed_in(cloned_session, oauth_client)
    assert (
        browser_client.submit_form(
            browser_client.get(oauth_client.build_authorize_url()), "/sign-out"
        ).status_code
        == 303
    )
    assert not is_signed_in(cloned_session, oauth_client)


def test_password_change_revokes_sessions_and_old_password(gatelatch, oauth_client, owner, browser_client):
    gatelatch.run_command(
        "user", "set-password", owner.email, "--password-stdin", stdin="caf\u00e9 au lait\r\n"
    )
    assert not is_signed_in(browser_client, oauth_client)
    assert browser_client.sign_in(owner.email, owner.password).status_code == 401
    assert browser_client.sign_in(owner.email, "cafe\u0301 au lait").status_code == 303


@pytest.mark.parametrize(
    "target", ["https://elsewhere.example", "//elsewhere.example", "/\\elsewhere", "/\t/x"]
)
def test_next_parameter_cannot_redirect_off_site(browser_client, target):
    assert browser_client.get("/sign-in", params={"next": target}).headers["Location"] == "/"


def test_password_guessing_is_rate_limited_without_account_lockout(
    oauth_client, owner, browser_client, open_browser_client
):
    forwarded_headers = {"X-Forwarded-For": "192.0.2.7"}
    anonymous_client = open_browser_client(headers=forwarded_headers)
    statuses = [anonymous_client.sign_in(owner.email, f"guess {index}").status_code for index in range(14)]
    assert statuses[:10] == [401] * 10 and 429 in statuses
    assert open_browser_client().sign_in(owner.email, owner.password).status_code == 303
    browser_client.submit_form(browser_client.get(oauth_client.build_authorize_url()), "/sign-out")
    browser_client.headers.update(forwarded_headers)
    assert browser_client.sign_in(owner.email, owner.password).status_code == 303
