"""Requirements of docs/security.md that no feature's own tests cover."""

import socket
from contextlib import ExitStack
from urllib.parse import urlsplit

from support.instance import HTTP, READ
from support.oauth import REDIRECT, BrowserClient, OAuthClient


def test_consent_page_warns_of_a_loopback_redirect_uri(gatelatch, owner):
    with BrowserClient(gatelatch, owner) as browser_client:
        for redirect_uri, expects_warning in ((REDIRECT, True), ("https://app.example/callback", False)):
            page = browser_client.get(
                OAuthClient(gatelatch, redirect_uris=[redirect_uri]).build_authorize_url()
            )
            assert ("A program on this computer" in page.text) == expects_warning


def test_credential_forms_redirect_with_303_and_restrict_the_referrer(gatelatch, owner):
    with BrowserClient(gatelatch) as browser_client:
        assert browser_client.sign_in(owner.email, owner.password).status_code == 303
        page = browser_client.get(OAuthClient(gatelatch).build_authorize_url())
        assert browser_client.submit_form(page, decision="allow", scope=READ).status_code == 303
    assert page.headers["Referrer-Policy"] == "same-origin"


def test_registration_ignores_a_requested_client_id(gatelatch):
    metadata = {"client_id": "a-members-id", "redirect_uris": [REDIRECT]}
    response = HTTP.post(f"{gatelatch.auth_url}/oauth/register", json=metadata)
    assert response.status_code == 201
    assert response.json()["client_id"] != "a-members-id"


def test_incomplete_request_bodies_do_not_exhaust_the_thread_pool(gatelatch):
    address = "127.0.0.1", urlsplit(gatelatch.auth_url).port
    with ExitStack() as exit_stack:
        connections = [
            exit_stack.enter_context(socket.create_connection(address, timeout=10)) for _ in range(60)
        ]
        for connection in connections:
            connection.sendall(b"POST /oauth/register HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\n\r\n[")
        assert HTTP.get(f"{gatelatch.auth_url}/oauth/jwks", timeout=10).status_code == 200
        connections[0].sendall(b"]")
        assert connections[0].recv(12) == b"HTTP/1.1 400"


def test_non_ascii_authorization_header_returns_401(gatelatch):
    response = HTTP.post(f"{gatelatch.auth_url}/oauth/introspect", headers={"Authorization": b"Basic \xff"})
    assert response.status_code == 401
