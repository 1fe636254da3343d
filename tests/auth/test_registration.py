"""Discovery (RFC 8414) and dynamic registration (RFC 7591)."""

import pytest

from support.instance import HTTP, READ, WRITE
from support.oauth import REDIRECT, OAuthClient, get_oauth_error


def register_client(gatelatch, **metadata):
    return HTTP.post(f"{gatelatch.auth_url}/oauth/register", json=metadata)


def test_metadata_issuer_ignores_host_header(gatelatch):
    url = f"{gatelatch.auth_url}/.well-known/oauth-authorization-server"
    metadata = HTTP.get(url, headers={"Host": "elsewhere.example"}).json()
    assert metadata["issuer"] == gatelatch.auth_url
    assert metadata["token_endpoint"].startswith(gatelatch.auth_url)
    assert metadata["code_challenge_methods_supported"] == ["S256"]
    assert metadata["authorization_response_iss_parameter_supported"] is True
    assert "none" in metadata["token_endpoint_auth_methods_supported"]


def test_jwks_contains_no_private_key_fields(gatelatch):
    (key,) = HTTP.get(f"{gatelatch.auth_url}/oauth/jwks").json()["keys"]
    assert key.keys() == {"kty", "crv", "x", "y", "use", "alg", "kid"}


@pytest.mark.parametrize(
    "uris",
    [
        [],
        ["javascript://x/%0Aalert(1)"],
        ["data:text/html,x"],
        ["http://app.example/callback"],
        ["http://localhost.app.example/callback"],
        ["http://localhost@app.example/callback"],
        ["https://app.example\\@claude.ai/callback"],
        ["https://app.example/callback#fragment"],
        ["/callback"],
        ["https://app..example/callback"],
    ],
)
def test_unsafe_redirect_uris_are_rejected(gatelatch, uris):
    assert get_oauth_error(register_client(gatelatch, redirect_uris=uris)) == (400, "invalid_redirect_uri")


@pytest.mark.parametrize("port", ["99999", "\u0663\u0663"])
def test_loopback_redirect_uri_with_invalid_port_is_rejected(oauth_client, browser_client, port):
    url = oauth_client.build_authorize_url(
        redirect_uri=f"http://127.0.0.1:{port}/callback", code_challenge=None
    )
    assert browser_client.get(url).status_code == 400


def test_registration_accepts_byte_order_mark(gatelatch):
    body = f'{{"redirect_uris": ["{REDIRECT}"]}}'.encode("utf-8-sig")
    assert HTTP.post(f"{gatelatch.auth_url}/oauth/register", content=body).status_code == 201


def test_registration_ignores_unsupported_metadata_and_keeps_private_use_schemes(gatelatch):
    uris = ["cursor://anysphere.cursor-mcp/oauth/callback", REDIRECT]
    grant_types = ["authorization_code", "client_credentials", "urn:ietf:params:oauth:grant-type:jwt-bearer"]
    registration = register_client(
        gatelatch, redirect_uris=uris, grant_types=grant_types, application_type="web", scope="x"
    ).json()
    assert registration["redirect_uris"] == uris
    assert registration["grant_types"] == ["authorization_code", "refresh_token"]
    assert registration["response_types"] == ["code"]
    assert None not in registration.values()


@pytest.mark.parametrize("body", [b"", b"[]", b"{", b'{"redirect_uris": "x"}', b"[" * 5000])
def test_malformed_registration_is_rejected(gatelatch, body):
    response = HTTP.post(f"{gatelatch.auth_url}/oauth/register", content=body)
    assert get_oauth_error(response) == (400, "invalid_client_metadata")


def test_registered_scope_does_not_limit_step_up(gatelatch, owner):
    assert OAuthClient(gatelatch, scope=READ).obtain_tokens(owner, READ, WRITE)["scope"] == f"{READ} {WRITE}"


def test_confidential_client_requires_secret_in_header_or_form(gatelatch, browser_client):
    oauth_client = OAuthClient(gatelatch, token_endpoint_auth_method="client_secret_post")
    code = oauth_client.obtain_code(browser_client)
    assert get_oauth_error(oauth_client.redeem_code(code, client_secret=None)) == (401, "invalid_client")
    assert get_oauth_error(oauth_client.redeem_code(code, client_secret="wrong")) == (401, "invalid_client")
    basic_credentials = (oauth_client.client_id, oauth_client.registration["client_secret"])
    token = oauth_client.redeem_code(code, client_secret=None, auth=basic_credentials).json()["refresh_token"]
    assert oauth_client.refresh_tokens(token).status_code == 200


def test_unknown_client_returns_401(gatelatch):
    assert get_oauth_error(OAuthClient(gatelatch, client_id="gone").refresh_tokens("x")) == (
        401,
        "invalid_client",
    )


def test_cors_is_enabled_for_token_endpoint_but_not_authorization_endpoint(gatelatch, oauth_client):
    preflight_headers = {"Origin": "http://localhost:6274", "Access-Control-Request-Method": "POST"}
    preflight = HTTP.options(f"{gatelatch.auth_url}/oauth/token", headers=preflight_headers)
    assert preflight.headers["Access-Control-Allow-Origin"] == "*"
    assert (
        "Access-Control-Allow-Origin"
        not in HTTP.get(oauth_client.build_authorize_url(), headers=preflight_headers).headers
    )


def test_json_token_request_is_rejected_with_expected_content_type(gatelatch):
    response = HTTP.post(f"{gatelatch.auth_url}/oauth/token", json={"grant_type": "refresh_token"})
    assert get_oauth_error(response) == (400, "invalid_request")
    assert "x-www-form-urlencoded" in response.json()["error_description"]
    assert "not as JSON" in gatelatch.run_command("trace", "--refused")
