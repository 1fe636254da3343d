"""Client authentication by `private_key_jwt` (RFC 7523)."""

import base64
import json
import secrets
import time

import jwt
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from support.concurrency import run_concurrently
from support.fake_document_host import JwtSigner
from support.instance import HTTP, READ
from support.oauth import REDIRECT, OAuthClient, get_oauth_error


@pytest.fixture(scope="module")
def connected_client(gatelatch, browser_client, signer):
    oauth_client = OAuthClient(gatelatch, token_endpoint_auth_method="private_key_jwt", jwks=signer.jwks)
    tokens = oauth_client.redeem_code(
        oauth_client.obtain_code(browser_client),
        **signer.build_assertion(oauth_client.client_id, gatelatch.auth_url),
    )
    return oauth_client, tokens.json()["refresh_token"]


def get_rejection_reason(response):
    assert (response.status_code, response.json()["error"]) == (401, "invalid_client"), response.text
    return response.json()["error_description"]


def test_chatgpt_style_client_authenticates_and_rotates_keys(
    gatelatch, document_host, browser_client, signer
):
    url, jwks_uri = (
        document_host.generate_url(),
        document_host.publish_document(document_host.generate_url(), signer.jwks),
    )
    metadata = {
        "client_id": url,
        "redirect_uris": [REDIRECT],
        "token_endpoint_auth_method": "private_key_jwt",
        "token_endpoint_auth_methods_supported": ["none", "private_key_jwt"],
        "jwks_uri": jwks_uri,
    }
    oauth_client, audience = (
        OAuthClient(gatelatch, document_host.publish_document(url, metadata)),
        f"{gatelatch.auth_url}/oauth/token",
    )
    token = oauth_client.redeem_code(
        oauth_client.obtain_code(browser_client), client_id=None, **signer.build_assertion(url, audience)
    ).json()
    rotated_signer = JwtSigner("ES256")
    document_host.publish_document(jwks_uri, rotated_signer.jwks)
    assert (
        oauth_client.refresh_tokens(
            token["refresh_token"], **rotated_signer.build_assertion(url, audience)
        ).status_code
        == 200
    )
    # The client also allows the method none, but an invalid assertion never falls back to it.
    for _ in range(5):
        assert "signature" in get_rejection_reason(
            oauth_client.refresh_tokens(token["refresh_token"], **signer.build_assertion(url, audience))
        )
    assert document_host.hits[jwks_uri] == 3
    assert oauth_client.redeem_code(oauth_client.obtain_code(browser_client)).status_code == 200


@pytest.mark.parametrize(
    ("claims", "claim_name"),
    [
        ({"aud": "https://other.example"}, "aud"),
        ({"aud": None}, "aud"),
        ({"iss": "someone"}, "iss"),
        ({"sub": "someone"}, "sub"),
        ({"sub": ["a"]}, "sub"),
        ({"exp": 1}, "exp"),
        ({"exp": None}, "exp"),
        ({"exp": "soon"}, "exp"),
        ({"exp": float("nan")}, "exp"),
        ({"exp": 10**400}, "exp"),
        ({"nbf": time.time() + 86400}, "nbf"),
        ({"jti": None}, "jti"),
    ],
)
def test_invalid_claim_is_named_in_error(gatelatch, connected_client, signer, claims, claim_name):
    oauth_client, token = connected_client
    assertion = signer.build_assertion(oauth_client.client_id, gatelatch.auth_url, **claims)
    assert f"{claim_name} claim" in get_rejection_reason(oauth_client.refresh_tokens(token, **assertion))


@pytest.mark.parametrize(("claim_name", "offset_seconds"), [("nbf", -60), ("exp", 300)])
def test_timestamp_claim_is_accepted_as_number_and_rejected_as_numeric_string(
    gatelatch, connected_client, signer, claim_name, offset_seconds
):
    oauth_client, token = connected_client
    timestamp = int(time.time()) + offset_seconds

    def refresh_with_claim(value):
        assertion = signer.build_assertion(oauth_client.client_id, gatelatch.auth_url, **{claim_name: value})
        return oauth_client.refresh_tokens(token, **assertion)

    assert f"{claim_name} claim must be a numeric" in get_rejection_reason(refresh_with_claim(str(timestamp)))
    assert refresh_with_claim(timestamp).status_code == 200


def test_every_endpoint_begins_separate_transactions_before_its_first_write(
    gatelatch, document_host, browser_client, signer
):
    """With uncacheable documents, each request writes the document cache and consumes a `jti`.

    The client's name changes each time, so that its row is updated too. A wrong order would return 500.
    """
    client_id, headers = document_host.generate_url(), {"Cache-Control": "no-store"}
    device_grant_type = "urn:ietf:params:oauth:grant-type:device_code"
    metadata = {
        "client_id": client_id,
        "redirect_uris": [REDIRECT],
        "grant_types": ["authorization_code", device_grant_type],
        "token_endpoint_auth_method": "private_key_jwt",
        "jwks_uri": document_host.publish_document(
            document_host.generate_url(), signer.jwks, headers=headers
        ),
    }
    oauth_client = OAuthClient(
        gatelatch, document_host.publish_document(client_id, metadata, headers=headers)
    )

    def rename_client_and_sign():
        renamed_metadata = metadata | {"client_name": secrets.token_hex(4)}
        document_host.publish_document(client_id, renamed_metadata, headers=headers)
        return signer.build_assertion(client_id, gatelatch.auth_url)

    def post_form(endpoint, **form):
        return oauth_client.post_form(endpoint, **form, **rename_client_and_sign())

    code = oauth_client.obtain_code(browser_client)
    tokens = oauth_client.redeem_code(code, **rename_client_and_sign()).raise_for_status().json()
    refresh_form = {"grant_type": "refresh_token", "refresh_token": tokens["refresh_token"]}
    assert post_form("token", **refresh_form).status_code == 200

    # The replay fails, and its deferred revocation is stored nevertheless.
    assert get_oauth_error(oauth_client.redeem_code(code, **rename_client_and_sign())) == (
        400,
        "invalid_grant",
    )
    assert get_oauth_error(post_form("token", **refresh_form)) == (400, "invalid_grant")

    codes = post_form("device").raise_for_status().json()
    page = browser_client.get(codes["verification_uri_complete"])
    assert browser_client.submit_form(page, decision="allow", scope=READ).status_code == 200
    response = post_form("token", grant_type=device_grant_type, device_code=codes["device_code"])
    assert post_form("revoke", token=response.raise_for_status().json()["refresh_token"]).status_code == 200
    assert document_host.hits[metadata["jwks_uri"]] == 7


def test_assertion_with_multiple_audiences_is_rejected(gatelatch, connected_client, signer):
    oauth_client, token = connected_client
    assertion = signer.build_assertion(oauth_client.client_id, [gatelatch.auth_url, "https://other.example"])
    assert "aud claim" in get_rejection_reason(oauth_client.refresh_tokens(token, **assertion))


def test_concurrent_uses_of_assertion_succeed_once(gatelatch, connected_client, signer):
    oauth_client, token = connected_client
    assertion = signer.build_assertion(oauth_client.client_id, gatelatch.auth_url)
    responses = run_concurrently(6, lambda: oauth_client.refresh_tokens(token, **assertion))
    assert sorted(response.status_code for response in responses) == [200] + [401] * 5


def test_jti_is_consumed_even_if_request_fails(gatelatch, connected_client, signer):
    oauth_client, token = connected_client
    assertion = signer.build_assertion(oauth_client.client_id, gatelatch.auth_url)
    assert oauth_client.refresh_tokens("invalid-token", **assertion).json()["error"] == "invalid_grant"
    assert "used before" in get_rejection_reason(oauth_client.refresh_tokens(token, **assertion))


def test_assertion_requires_signature_by_registered_key(gatelatch, connected_client, signer):
    oauth_client, token = connected_client
    form = signer.build_assertion(oauth_client.client_id, gatelatch.auth_url)
    claims = jwt.decode(form["client_assertion"], options={"verify_signature": False})
    forged_assertions = [
        jwt.encode(claims, None, "none"),
        jwt.encode(claims, jwt.Key.load("k" * 32, "HS256")),
        JwtSigner().sign_claims(**claims),
        "a.b",
    ]
    for assertion in forged_assertions:
        assert "is refused" in get_rejection_reason(
            oauth_client.refresh_tokens(token, **form | {"client_assertion": assertion})
        )
    assert "must authenticate by private_key_jwt" in get_rejection_reason(oauth_client.refresh_tokens(token))


@pytest.mark.parametrize(
    "key_metadata",
    [
        {},
        {"jwks_uri": "http://localhost/keys"},
        {"jwks": {"keys": [{"kty": "oct", "k": "c2VjcmV0"}]}},
        {"jwks": {"keys": [{"kty": "RSA", "n": "0vx7agoebGcQSuuPiLJXZptN", "e": "AQAB"}]}},
        {"jwks": {"keys": [{"kty": "EC", "crv": [], "x": 1, "y": None}, {"kty": {}}]}},
        {"jwks": {"keys": ["text"]}},
    ],
)
def test_registration_requires_valid_public_keys(gatelatch, key_metadata):
    metadata = {"redirect_uris": [REDIRECT], "token_endpoint_auth_method": "private_key_jwt"} | key_metadata
    response = HTTP.post(f"{gatelatch.auth_url}/oauth/register", json=metadata)
    assert (response.status_code, response.json()["error"]) == (400, "invalid_client_metadata")


UNEXPECTED_VALUES = st.sampled_from(
    [None, True, 1, -1.5, "", "\0", "\ud800", "AA", "RS256", "EC", "OKP", [], ["b64"], {"a": 1}]
)


@given(
    st.dictionaries(st.sampled_from(["alg", "kid", "crit", "b64", "typ"]), UNEXPECTED_VALUES),
    st.sampled_from([0, 1]),
)
@example({}, 5000)
def test_malformed_assertion_returns_401(gatelatch, connected_client, header, depth):
    oauth_client, token = connected_client
    claims = f'{{"sub": "{oauth_client.client_id}", "deep": {"[" * depth}0{"]" * depth}}}'
    parts = (json.dumps({"alg": "RS256"} | header), claims, "signature")
    forged_assertion = ".".join(
        base64.urlsafe_b64encode(part.encode()).decode().rstrip("=") for part in parts
    )
    assertion_type = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer"
    assert "is refused" in get_rejection_reason(
        oauth_client.refresh_tokens(
            token, client_assertion_type=assertion_type, client_assertion=forged_assertion
        )
    )


@given(
    st.dictionaries(
        st.sampled_from(["kty", "alg", "use", "kid", "n", "e", "crv", "x", "y"]), UNEXPECTED_VALUES
    ),
    st.booleans(),
)
def test_malformed_key_never_causes_server_error(gatelatch, signer, overrides, is_rsa):
    key = (signer if is_rsa else JwtSigner("ES256")).jwks["keys"][0] | overrides
    metadata = {"redirect_uris": [REDIRECT], "token_endpoint_auth_method": "private_key_jwt"}
    body = json.dumps(metadata | {"jwks": {"keys": [key]}})
    assert HTTP.post(f"{gatelatch.auth_url}/oauth/register", content=body).status_code in (201, 400)
