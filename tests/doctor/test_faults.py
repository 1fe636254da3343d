"""Each server fault is reported for exactly the clients that it affects.

A fault is a function that modifies the target server.
"""

import json

import pytest
from werkzeug import Response

from gatelatch.doctor.client_profiles import CLIENT_PROFILES
from gatelatch.doctor.discovery import INVALID_CREDENTIAL

ALL_CLIENTS = {client.name for client in CLIENT_PROFILES}
HOSTED_CLIENTS = {"claude.ai", "ChatGPT"}
CIMD_CLIENTS = {"claude.ai", "Claude Code", "ChatGPT", "Codex", "VS Code"}
REGISTERING_CLIENTS = ALL_CLIENTS - CIMD_CLIENTS
RESOURCE_METADATA_PATH = "/.well-known/oauth-protected-resource"
SERVER_METADATA_PATH = "/.well-known/oauth-authorization-server"


def mock_response(path, status, predicate=lambda request: True, body=None, **headers):
    response = Response(json.dumps(body), status, headers, mimetype="application/json")
    return lambda server: server.override_response(path, response, predicate)


def mock_metadata(**fields):
    return lambda server: server.metadata.update(fields)


def reject_authorization(query_predicate):
    return mock_response("/authorization", 400, lambda request: query_predicate(request.args))


def combine_faults(*faults):
    return lambda server: [inject_fault(server) for inject_fault in faults]


def add_tool(name, **schema):
    return lambda server: server.tools.append({"name": name, "inputSchema": {"type": "object", **schema}})


def has_invalid_token(request):
    return INVALID_CREDENTIAL in request.headers.get("Authorization", "")


# Description: (fault, expected check name, expected level, affected clients).
FAULTS = {
    "the endpoint redirects": (mock_response("/mcp", 307, Location="/mcp/"), "endpoint", "fail", ALL_CLIENTS),
    "a missing token returns 403": (mock_response("/mcp", 403), "endpoint", "fail", ALL_CLIENTS),
    "the Host header is rejected": (mock_response("/mcp", 421), "endpoint", "fail", ALL_CLIENTS),
    "the endpoint returns HTML": (
        lambda server: server.override_response("/mcp", Response("<p>Hi")),
        "endpoint",
        "fail",
        ALL_CLIENTS,
    ),
    "an invalid token returns 403": (
        mock_response("/mcp", 403, has_invalid_token),
        "bad token",
        "fail",
        ALL_CLIENTS,
    ),
    "an invalid token returns 500": (
        mock_response("/mcp", 500, has_invalid_token),
        "bad token",
        "fail",
        ALL_CLIENTS,
    ),
    "an invalid token returns 401 without a challenge": (
        mock_response("/mcp", 401, has_invalid_token),
        "bad token",
        "warn",
        ALL_CLIENTS,
    ),
    "the challenge has no parameters": (
        lambda server: setattr(server, "challenge", "Bearer"),
        "challenge",
        "warn",
        ALL_CLIENTS,
    ),
    "the challenge has no scope": (
        lambda server: setattr(server, "challenge", server.challenge.partition(",")[0]),
        "challenge",
        "warn",
        ALL_CLIENTS,
    ),
    "there is no resource metadata": (
        combine_faults(
            mock_response(RESOURCE_METADATA_PATH, 404), mock_response(f"{RESOURCE_METADATA_PATH}/mcp", 401)
        ),
        "resource metadata",
        "fail",
        ALL_CLIENTS,
    ),
    "the challenge names a URL that returns 404": (
        mock_response(f"{RESOURCE_METADATA_PATH}/mcp", 404),
        "resource metadata",
        "fail",
        ALL_CLIENTS,
    ),
    "the root has no resource metadata": (
        mock_response(RESOURCE_METADATA_PATH, 404),
        "resource metadata",
        "warn",
        ALL_CLIENTS,
    ),
    "no authorization server is named": (
        lambda server: server.resource_metadata.update(authorization_servers=[]),
        "resource metadata",
        "fail",
        ALL_CLIENTS,
    ),
    "the resource is an internal URL": (
        lambda server: server.resource_metadata.update(resource="http://localhost:1/mcp"),
        "resource name",
        "fail",
        ALL_CLIENTS,
    ),
    "the resource has a trailing slash": (
        lambda server: server.resource_metadata.update(resource=f"{server.url}/"),
        "resource name",
        "fail",
        {"claude.ai", "VS Code", "Gemini CLI"},
    ),
    "there is no server metadata": (
        mock_response(SERVER_METADATA_PATH, 404),
        "server metadata",
        "fail",
        ALL_CLIENTS,
    ),
    "the issuer has a trailing slash": (
        lambda server: server.metadata.update(issuer=f"{server.origin}/"),
        "server metadata",
        "fail",
        ALL_CLIENTS,
    ),
    "there is no token endpoint": (
        mock_metadata(token_endpoint=None),
        "server metadata",
        "fail",
        ALL_CLIENTS,
    ),
    "PKCE is plain": (mock_metadata(code_challenge_methods_supported=["plain"]), "PKCE", "fail", ALL_CLIENTS),
    "only CIMD is supported": (
        mock_metadata(registration_endpoint=None),
        "client ID",
        "fail",
        REGISTERING_CLIENTS,
    ),
    "neither CIMD nor registration is supported": (
        mock_metadata(registration_endpoint=None, client_id_metadata_document_supported=False),
        "client ID",
        "fail",
        ALL_CLIENTS,
    ),
    "public clients are not supported": (
        mock_metadata(token_endpoint_auth_methods_supported=["client_secret_basic"]),
        "client ID",
        "warn",
        ALL_CLIENTS,
    ),
    "client_secret_post is not supported": (
        mock_metadata(
            token_endpoint_auth_methods_supported=["none"], client_id_metadata_document_supported=False
        ),
        "client ID",
        "warn",
        HOSTED_CLIENTS,
    ),
    "iss is not supported": (
        mock_metadata(authorization_response_iss_parameter_supported=False),
        "iss parameter",
        "warn",
        {"ChatGPT", "Codex"},
    ),
    "there is no refresh grant": (
        mock_metadata(grant_types_supported=["authorization_code"]),
        "refresh",
        "warn",
        ALL_CLIENTS,
    ),
    "openid is listed but not implemented": (
        mock_metadata(scopes_supported=["openid"]),
        "OpenID scopes",
        "warn",
        {"ChatGPT", "Cursor", "Gemini CLI"},
    ),
    "the token endpoint redirects": (
        mock_response("/token", 308, Location="/token/"),
        "token endpoint",
        "fail",
        ALL_CLIENTS,
    ),
    "an unknown client returns 400": (
        mock_response(
            "/token", 400, lambda request: "doctor" in request.form["client_id"], {"error": "invalid_client"}
        ),
        "token endpoint",
        "warn",
        {"claude.ai"},
    ),
    "there is no CORS": (lambda server: server.response_headers.clear(), "CORS", "warn", {"Inspector"}),
    "the challenge is not exposed": (
        lambda server: server.response_headers.pop("Access-Control-Expose-Headers"),
        "CORS",
        "warn",
        {"Inspector"},
    ),
    "registration redirects": (
        mock_response("/registration", 307, Location="/registration/"),
        "registration",
        "fail",
        REGISTERING_CLIENTS,
    ),
    "a private-use redirect URI is rejected": (
        mock_response("/registration", 400, lambda request: "cursor://" in request.get_data(as_text=True)),
        "registration",
        "fail",
        {"Cursor"},
    ),
    "application_type is rejected": (
        mock_response("/registration", 400, lambda request: "application_type" in request.json),
        "registration",
        "fail",
        {"Cursor", "Inspector"},
    ),
    "the registration response has nulls": (
        mock_response("/registration", 201, body={"client_id": "c", "logo_uri": "", "scope": None}),
        "registration",
        "fail",
        REGISTERING_CLIENTS,
    ),
    "a vendor's CIMD cannot be fetched": (
        reject_authorization(lambda query: "claude.ai" in query["client_id"]),
        "authorization request",
        "fail",
        {"claude.ai", "Claude Code"},
    ),
    "loopback ports must match": (
        reject_authorization(
            lambda query: query["client_id"] != "registered" and ":53682" in query["redirect_uri"]
        ),
        "authorization request",
        "fail",
        {"Claude Code", "Codex", "VS Code"},
    ),
    "a duplicate resource parameter is rejected": (
        reject_authorization(lambda query: len(query.getlist("resource")) > 1),
        "authorization request",
        "fail",
        {"Codex"},
    ),
    "state is required": (
        reject_authorization(lambda query: "state" not in query),
        "authorization request",
        "fail",
        {"Inspector"},
    ),
    "scope is required": (
        reject_authorization(lambda query: "scope" not in query),
        "authorization request",
        "fail",
        {"Cursor", "Gemini CLI"},
    ),
    "unknown parameters are rejected": (
        reject_authorization(lambda query: "prompt" in query or "ui_locales" in query),
        "authorization request",
        "fail",
        HOSTED_CLIENTS,
    ),
    "error redirects have no iss": (
        lambda server: setattr(server, "error_redirect_issuer", ""),
        "iss on errors",
        "warn",
        ALL_CLIENTS,
    ),
    "an invalid refresh token returns 401": (
        mock_response("/token", 401, body={"error": "invalid_token"}),
        "dead refresh token",
        "warn",
        ALL_CLIENTS - {"ChatGPT"},
    ),
    **{
        f"the sign-in page has {name}": (
            lambda server, header={name: value}: server.sign_in_page_headers.update(header),
            "sign-in page",
            "warn",
            ALL_CLIENTS,
        )
        for name, value in [
            ("Content-Security-Policy", "default-src 'self'; form-action 'self'"),
            ("Cross-Origin-Opener-Policy", "same-origin"),
            ("Referrer-Policy", "no-referrer"),
        ]
    },
}
TOOL_FAULTS = {
    "the key is rejected": (lambda server: setattr(server, "key", "another"), "key", "fail", ALL_CLIENTS),
    "a tool name has a dot": (
        add_tool("items.list"),
        "tool names",
        "fail",
        {"claude.ai", "Cursor", "Gemini CLI"},
    ),
    "a tool name has 64 characters": (add_tool("x" * 64), "tool names", "fail", {"Cursor", "Gemini CLI"}),
    "a schema has a root anyOf": (
        add_tool("pick", anyOf=[{"required": ["a"]}]),
        "input schemas",
        "fail",
        {"claude.ai", "Claude Code"},
    ),
}


@pytest.mark.parametrize("fault_name", FAULTS | TOOL_FAULTS)
def test_fault_is_reported_for_affected_clients(fault_name, target_server):
    inject_fault, check_name, level, affected_clients = (FAULTS | TOOL_FAULTS)[fault_name]
    options = ["--register"] if fault_name in FAULTS else ["--key", target_server.key]
    inject_fault(target_server)
    problems = {
        (client, problem["check"], problem["level"])
        for client, report in target_server.get_client_reports(*options).items()
        for problem in report["problems"]
        if problem["level"] != "unreachable"
    }
    assert problems == {(client, check_name, level) for client in affected_clients}
