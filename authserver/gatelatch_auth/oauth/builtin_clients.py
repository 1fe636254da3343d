"""Fallback metadata documents of well-known clients, whose hosts may block data centre IP addresses."""

import json

from gatelatch_shared.json_types import Json

_LOOPBACK_REDIRECT_URIS = ["http://localhost/callback", "http://127.0.0.1/callback"]
_GRANT_TYPES = ["authorization_code", "refresh_token"]
# These values come from a third party's copies of October 2026, not from the vendors' own hosts.
_METADATA_BY_CLIENT_ID: dict[str, Json] = {
    "https://claude.ai/oauth/mcp-oauth-client-metadata": {
        "client_name": "Claude",
        "redirect_uris": ["https://claude.ai/api/mcp/auth_callback"],
    },
    "https://claude.ai/oauth/claude-code-client-metadata": {
        "client_name": "Claude Code",
        "redirect_uris": _LOOPBACK_REDIRECT_URIS,
    },
    "https://chatgpt.com/oauth/client.json": {
        "client_name": "ChatGPT",
        "redirect_uris": ["https://chatgpt.com/connector_platform_oauth_redirect"],
        "token_endpoint_auth_method": "private_key_jwt",
        "token_endpoint_auth_methods_supported": ["none", "private_key_jwt"],
        "jwks_uri": "https://chatgpt.com/oauth/jwks.json",
    },
    "https://chatgpt.com/oauth/codex/client.json": {
        "client_name": "Codex",
        "redirect_uris": _LOOPBACK_REDIRECT_URIS,
    },
    "https://vscode.dev/oauth/client-metadata.json": {
        "client_name": "Visual Studio Code",
        "redirect_uris": ["http://127.0.0.1:33418/", "https://vscode.dev/redirect"],
        "grant_types": [*_GRANT_TYPES, "urn:ietf:params:oauth:grant-type:device_code"],
    },
}

BUILTIN_DOCUMENTS = {
    url: json.dumps({"client_id": url, "grant_types": _GRANT_TYPES} | metadata).encode()
    for url, metadata in _METADATA_BY_CLIENT_ID.items()
}
