"""What each MCP client sends and requires, from its vendor's documentation, source and bug reports."""

from dataclasses import dataclass, field
from typing import Literal

from gatelatch_shared.json_types import Json

type IdentificationMethod = Literal["metadata document", "registration"]


@dataclass(frozen=True)
class ClientProfile:
    name: str
    redirect_uri: str
    """The `redirect_uri` of its authorization request."""
    registered_redirect_uris: tuple[str, ...] = ()
    """The `redirect_uris` of its registration request. Default: only `redirect_uri`."""
    cimd_url: str | None = None
    """The URL of its client ID metadata document (CIMD)."""
    cimd_auth_methods: tuple[str, ...] = ("none",)
    """It uses `cimd_url` only if the token endpoint supports one of these authentication methods."""
    extra_registration_fields: Json = field(default_factory=dict)
    extra_authorization_parameters: tuple[tuple[str, str], ...] = ()
    is_hosted: bool = False
    """Its requests come from its vendor's servers."""
    runs_in_browser: bool = False
    requires_exact_resource: bool = False
    """It rejects resource metadata whose `resource` is not identical to the configured MCP URL."""
    requests_all_scopes: bool = False
    """It requests the authorization server's entire `scopes_supported`."""
    duplicates_resource_parameter: bool = False
    omits_state: bool = False
    max_tool_name_length: int | None = None
    """Set only if the client's limit on tool names is stricter than the protocol's."""
    sanitizes_tool_names: bool = False
    """It replaces the characters that its model does not accept."""

    def select_identification_method(self, server_metadata: Json) -> IdentificationMethod | None:
        """Return how the client would obtain a client ID, or None if it could not."""
        supports_cimd = server_metadata.get("client_id_metadata_document_supported") is True
        common_auth_methods = set(self.cimd_auth_methods) & set(get_auth_methods(server_metadata))
        if self.cimd_url and supports_cimd and common_auth_methods:
            return "metadata document"
        return "registration" if server_metadata.get("registration_endpoint") else None

    def build_registration_body(self) -> Json:
        return {
            "client_name": f"gatelatch doctor as {self.name}",
            "redirect_uris": list(self.registered_redirect_uris or [self.redirect_uri]),
            "grant_types": ["authorization_code", "refresh_token"],
            "response_types": ["code"],
            "token_endpoint_auth_method": "none",
        } | self.extra_registration_fields


def build_slug(client_name: str) -> str:
    return client_name.lower().replace(" ", "-")


def get_string_list(document: Json, field_name: str, default: list[str] | None = None) -> list[str]:
    """Return the strings in a metadata field that should be a list of strings, ignoring any other type."""
    value = document.get(field_name, default)
    return [element for element in value if isinstance(element, str)] if isinstance(value, list) else []


def get_auth_methods(server_metadata: Json) -> list[str]:
    # RFC 8414 section 2 defines the default.
    return get_string_list(server_metadata, "token_endpoint_auth_methods_supported", ["client_secret_basic"])


CLIENT_PROFILES = (
    ClientProfile(
        "claude.ai",
        "https://claude.ai/api/mcp/auth_callback",
        cimd_url="https://claude.ai/oauth/mcp-oauth-client-metadata",
        extra_authorization_parameters=(("prompt", "consent"),),
        is_hosted=True,
        requires_exact_resource=True,
        max_tool_name_length=64,
    ),
    ClientProfile(
        "Claude Code",
        "http://localhost:53682/callback",
        cimd_url="https://claude.ai/oauth/claude-code-client-metadata",
        max_tool_name_length=64,
        sanitizes_tool_names=True,
    ),
    ClientProfile(
        "ChatGPT",
        "https://chatgpt.com/connector_platform_oauth_redirect",
        cimd_url="https://chatgpt.com/oauth/client.json",
        cimd_auth_methods=("private_key_jwt", "none"),
        extra_authorization_parameters=(("ui_locales", "en-US"),),
        is_hosted=True,
    ),
    ClientProfile(
        "Codex",
        "http://127.0.0.1:53682/callback",
        cimd_url="https://chatgpt.com/oauth/codex/client.json",
        duplicates_resource_parameter=True,
    ),
    ClientProfile(
        "Cursor",
        "http://localhost:8787/callback",
        registered_redirect_uris=(
            "cursor://anysphere.cursor-mcp/oauth/callback",
            "https://www.cursor.com/agents/mcp/oauth/callback",
            "http://localhost:8787/callback",
        ),
        extra_registration_fields={"application_type": "web"},
        requests_all_scopes=True,
        max_tool_name_length=60,
    ),
    ClientProfile(
        "VS Code",
        "http://127.0.0.1:53682/",
        registered_redirect_uris=(
            "https://insiders.vscode.dev/redirect",
            "https://vscode.dev/redirect",
            "http://127.0.0.1/",
            "http://127.0.0.1:33418/",
        ),
        cimd_url="https://vscode.dev/oauth/client-metadata.json",
        extra_registration_fields={
            "client_uri": "https://code.visualstudio.com",
            "application_type": "native",
        },
        requires_exact_resource=True,
    ),
    ClientProfile(
        "Gemini CLI",
        "http://localhost:53682/oauth/callback",
        extra_registration_fields={"scope": ""},
        requires_exact_resource=True,
        requests_all_scopes=True,
        max_tool_name_length=63,
    ),
    ClientProfile(
        "mcp-remote",
        "http://localhost:53682/oauth/callback",
        extra_registration_fields={"software_id": "gatelatch-doctor", "software_version": "1"},
    ),
    ClientProfile(
        "Inspector",
        "http://localhost:6274/oauth/callback",
        extra_registration_fields={"application_type": "native", "scope": ""},
        runs_in_browser=True,
        omits_state=True,
    ),
)
