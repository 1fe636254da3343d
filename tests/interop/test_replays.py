"""Clients that cannot run offline, replayed from their documentation, source and bug reports.

Each replay performs discovery from the MCP URL alone, and reproduces that client's non-standard behavior.
"""

import secrets
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

import pytest
from authlib.oauth2.rfc7636 import create_s256_code_challenge
from werkzeug.datastructures import WWWAuthenticate

from gatelatch.doctor.client_profiles import CLIENT_PROFILES
from interop.client_helpers import READ_CALL, WRITE_CALL
from support.fake_document_host import FakeDocumentHost, JwtSigner
from support.instance import DELETE, HTTP, READ, WRITE, Instance
from support.mcp_http import LEGACY, McpClient

PROFILES_BY_NAME = {client.name: client for client in CLIENT_PROFILES}


@pytest.fixture(scope="module")
def document_host(tmp_path_factory):
    with FakeDocumentHost(tmp_path_factory.mktemp("documents")) as document_host:
        yield document_host


@pytest.fixture(scope="module")
def gatelatch(tmp_path_factory, document_host):
    with Instance(tmp_path_factory.mktemp("replays"), document_host.env) as instance:
        yield instance


def get_challenge_scope(challenge):
    return WWWAuthenticate.from_header(challenge)["scope"]


class ClientReplay:
    def __init__(self, name, url, approver):
        self.profile, self.url, self.approver = PROFILES_BY_NAME[name], url, approver
        initial_response = McpClient(url, version=LEGACY).post("initialize")
        assert initial_response.status_code == 401
        challenge = WWWAuthenticate.from_header(initial_response.headers["WWW-Authenticate"])
        resource_metadata = HTTP.get(challenge["resource_metadata"]).json()
        assert resource_metadata["resource"] == url
        issuer = resource_metadata["authorization_servers"][0]
        self.server_metadata = HTTP.get(f"{issuer}/.well-known/oauth-authorization-server").json()
        assert self.server_metadata["issuer"] == issuer
        all_scopes = " ".join(self.server_metadata["scopes_supported"])
        self.scope = all_scopes if self.profile.requests_all_scopes else challenge["scope"]
        self.client_id, self.redirect_uri = self.profile.cimd_url, self.profile.redirect_uri
        self.build_authentication_fields = dict
        self.basic_auth = None

    def register_client(self, **fields):
        response = HTTP.post(
            self.server_metadata["registration_endpoint"],
            json=self.profile.build_registration_body() | fields,
        )
        assert response.status_code == 201, response.text
        assert all(value not in (None, "", []) for value in response.json().values())
        self.client_id = response.json()["client_id"]
        return response.json()

    def send_token_request(self, **form):
        form = {"client_id": self.client_id, **self.build_authentication_fields(), **form}
        return HTTP.post(self.server_metadata["token_endpoint"], data=form, auth=self.basic_auth)

    def store_tokens(self, response):
        """Return the granted scopes."""
        assert response.status_code == 200, response.text
        self.tokens = response.json()
        # Several clients refresh 5 minutes before expiry, so a shorter lifetime would cause a refresh loop.
        assert self.tokens["expires_in"] > 600
        self.mcp_client = McpClient(self.url, self.tokens["access_token"], LEGACY)
        return set(self.tokens["scope"].split())

    def obtain_tokens(self, scope=None, extra_scopes=(), state="state", **extra_parameters):
        """Run the authorization code flow, and return the granted scopes."""
        code_verifier = secrets.token_urlsafe(32)
        resource = [self.url] * (2 if self.profile.duplicates_resource_parameter else 1)
        query = {
            "response_type": "code",
            "client_id": self.client_id,
            "redirect_uri": self.redirect_uri,
            "code_challenge": create_s256_code_challenge(code_verifier),
            "code_challenge_method": "S256",
            "scope": scope or self.scope,
            "state": state,
            "resource": resource,
            **dict(self.profile.extra_authorization_parameters),
            **extra_parameters,
        }
        callback_url = self.approver.approve_request(
            f"{self.server_metadata['authorization_endpoint']}?{urlencode(query, doseq=True)}", *extra_scopes
        )
        assert callback_url.startswith(f"{self.redirect_uri}?")
        callback_query = dict(parse_qsl(urlsplit(callback_url).query))
        assert (callback_query["state"], callback_query["iss"]) == (state, self.server_metadata["issuer"])
        assert quote(callback_query["code"]) == callback_query["code"], (
            "VS Code reads the code without decoding it."
        )
        form = {
            "code": callback_query["code"],
            "code_verifier": code_verifier,
            "redirect_uri": self.redirect_uri,
        }
        return self.store_tokens(
            self.send_token_request(grant_type="authorization_code", resource=resource, **form)
        )

    def refresh_tokens(self, refresh_token=None, **form):
        return self.send_token_request(
            grant_type="refresh_token", refresh_token=refresh_token or self.tokens["refresh_token"], **form
        )

    def send_tool_call(self, call):
        return self.mcp_client.post("tools/call", call)

    def get_step_up_scope(self):
        """Assert that a write returns 403, and return the `scope` of its challenge."""
        response = self.send_tool_call(WRITE_CALL)
        assert response.status_code == 403
        assert 'error="insufficient_scope"' in response.headers["WWW-Authenticate"]
        return get_challenge_scope(response.headers["WWW-Authenticate"])

    def assert_write_then_read_succeeds(self):
        assert not self.send_tool_call(WRITE_CALL).json()["result"]["isError"]
        assert self.send_tool_call(READ_CALL).json()["result"]["structuredContent"]["count"] == 1


@pytest.fixture
def replay_factory(gatelatch, approver):
    return lambda name: ClientReplay(name, gatelatch.mcp_url, approver)


@pytest.mark.parametrize("identification_method", ["document", "registration"])
def test_claude_ai_signs_in_steps_up_and_refreshes(replay_factory, identification_method):
    claude = replay_factory("claude.ai")
    assert claude.profile.select_identification_method(claude.server_metadata) == "metadata document"
    if identification_method == "registration":
        grant_types = ["authorization_code", "refresh_token", "urn:ietf:params:oauth:grant-type:jwt-bearer"]
        registration = claude.register_client(
            token_endpoint_auth_method="client_secret_post", grant_types=grant_types
        )
        claude.build_authentication_fields = lambda: {"client_secret": registration["client_secret"]}
    assert WRITE not in claude.obtain_tokens(f"{claude.scope} offline_access")
    claude.obtain_tokens(f"{claude.get_step_up_scope()} {claude.scope}")
    claude.store_tokens(claude.refresh_tokens(resource=claude.url))
    claude.assert_write_then_read_succeeds()
    response = claude.refresh_tokens("invalid")
    assert (response.status_code, response.json()["error"]) == (400, "invalid_grant")
    claude.client_id = "unregistered"
    assert claude.refresh_tokens().status_code == 401, "claude.ai registers again only after a 401."


def test_installations_sharing_a_cimd_keep_separate_tokens(replay_factory):
    laptop, phone = replay_factory("claude.ai"), replay_factory("claude.ai")
    laptop.obtain_tokens(extra_scopes=[WRITE])
    phone.obtain_tokens()
    assert WRITE in laptop.store_tokens(laptop.refresh_tokens())
    assert READ in phone.store_tokens(phone.refresh_tokens())


@pytest.mark.parametrize("identification_method", ["signed assertion", "document", "registration"])
def test_chatgpt_steps_up_from_challenge_in_tool_result(replay_factory, document_host, identification_method):
    chatgpt = replay_factory("ChatGPT")
    if identification_method == "signed assertion":
        # Only OpenAI has the private key, so this serves a copy of its CIMD on loopback, with a test key.
        assert "private_key_jwt" in chatgpt.server_metadata["token_endpoint_auth_methods_supported"]
        signer, chatgpt.client_id = JwtSigner("RS256"), document_host.generate_url()
        document = chatgpt.profile.build_registration_body() | {
            "client_id": chatgpt.client_id,
            "token_endpoint_auth_method": "private_key_jwt",
            "token_endpoint_auth_methods_supported": ["none", "private_key_jwt"],
            "jwks_uri": document_host.publish_document(document_host.generate_url(), signer.jwks),
        }
        document_host.publish_document(chatgpt.client_id, document)
        chatgpt.build_authentication_fields = lambda: signer.build_assertion(
            chatgpt.client_id, chatgpt.server_metadata["token_endpoint"]
        )
    elif identification_method == "registration":
        registration = chatgpt.register_client(token_endpoint_auth_method="client_secret_post")
        assert registration["client_secret_expires_at"] == 0
        chatgpt.build_authentication_fields = lambda: {"client_secret": registration["client_secret"]}
    chatgpt.obtain_tokens(id_token_hint="a.b.c")
    write_tool = chatgpt.mcp_client.list_tools()[WRITE_CALL["name"]]
    assert write_tool["securitySchemes"] == [{"type": "oauth2", "scopes": [WRITE]}]
    result = chatgpt.mcp_client.get_result("tools/call", WRITE_CALL)
    [challenge] = result["_meta"]["mcp/www_authenticate"]
    assert result["isError"]
    assert WWWAuthenticate.from_header(challenge).parameters.keys() >= {"error", "error_description"}
    chatgpt.obtain_tokens(get_challenge_scope(challenge))
    chatgpt.store_tokens(chatgpt.refresh_tokens(resource=chatgpt.url))
    chatgpt.assert_write_then_read_succeeds()


@pytest.mark.parametrize("identification_method", ["document", "registration"])
def test_codex_signs_in_again_and_refreshes_concurrently(replay_factory, identification_method):
    codex = replay_factory("Codex")
    if identification_method == "registration":
        # Codex has been seen to use HTTP Basic after registering for `client_secret_post`.
        registration = codex.register_client(token_endpoint_auth_method="client_secret_post")
        codex.basic_auth = codex.client_id, registration["client_secret"]
    codex.obtain_tokens()
    codex.get_step_up_scope()
    codex.redirect_uri = "http://127.0.0.1:41234/callback"
    codex.obtain_tokens(f"{READ} {WRITE}")
    # Its processes refresh concurrently, omit `resource`, and reuse tokens that are several rotations old.
    stale_refresh_token = codex.tokens["refresh_token"]
    for _ in range(3):
        codex.store_tokens(codex.refresh_tokens())
    with ThreadPoolExecutor(4) as executor:
        for response in executor.map(
            codex.refresh_tokens, [stale_refresh_token, None, None, stale_refresh_token]
        ):
            assert response.status_code == 200, response.text
    codex.store_tokens(codex.refresh_tokens(stale_refresh_token))
    codex.assert_write_then_read_succeeds()


@pytest.mark.parametrize("redirect_uri", PROFILES_BY_NAME["Cursor"].registered_redirect_uris)
def test_cursor_gains_write_scope_by_reconnecting(replay_factory, redirect_uri):
    cursor = replay_factory("Cursor")
    assert redirect_uri in cursor.register_client()["redirect_uris"]
    cursor.redirect_uri = redirect_uri
    cursor.obtain_tokens(READ)
    cursor.get_step_up_scope()
    # Cursor cannot step up: the user reconnects and selects the missing scope on the consent page.
    cursor.obtain_tokens(READ, extra_scopes=[WRITE])
    cursor.store_tokens(cursor.refresh_tokens(resource=cursor.url))
    cursor.assert_write_then_read_succeeds()


@pytest.mark.parametrize("identification_method", ["document", "registration"])
@pytest.mark.parametrize("redirect_uri", ["http://127.0.0.1:53682/", "https://vscode.dev/redirect"])
def test_vs_code_step_up_keeps_granted_scopes(replay_factory, identification_method, redirect_uri):
    vs_code = replay_factory("VS Code")
    vs_code.redirect_uri = redirect_uri
    state = "vscode://dynamicauthprovider/authorize?nonce=a%2Bb&windowId=1"
    if identification_method == "registration":
        vs_code.register_client(scope=vs_code.scope)
    initial_scopes = vs_code.obtain_tokens(state=state)
    # VS Code replaces its scopes with the challenge's, so the challenge must include the granted scopes.
    assert vs_code.obtain_tokens(vs_code.get_step_up_scope(), state=state) == initial_scopes | {WRITE}
    vs_code.store_tokens(vs_code.refresh_tokens(scope=vs_code.tokens["scope"], resource=vs_code.url))
    vs_code.assert_write_then_read_succeeds()


def test_gemini_cli_requests_all_scopes_and_delete_is_not_preselected(replay_factory):
    gemini = replay_factory("Gemini CLI")
    gemini.register_client()
    assert DELETE in gemini.scope.split()
    assert DELETE not in gemini.obtain_tokens(), "Requesting all scopes must not preselect the delete scope."
    gemini.store_tokens(gemini.refresh_tokens(scope=gemini.scope, resource=gemini.url))
    gemini.assert_write_then_read_succeeds()
