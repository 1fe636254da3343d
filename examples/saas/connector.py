"""Taskboard's integration with Gatelatch: the SSO hand-over, JWT verification and the management API."""

import os
import time
from urllib.parse import quote

import jwt
import requests

ISSUER = os.environ.get("CONNECTOR_ISSUER", "http://localhost:8400")
MCP_URL = os.environ.get("CONNECTOR_MCP_URL", "http://localhost:8401/taskboard/mcp")
HANDOVER_KEY = jwt.Key.load(os.environ["GATELATCH_SIGNIN__HANDOVER__SECRET"], "HS256")
CREDENTIAL = os.environ["CONNECTOR_CREDENTIAL"]

jwks_client = jwt.PyJWKClient(f"{ISSUER}/oauth/jwks")


def build_handover_url(nonce, user, organizations):
    now = int(time.time())
    claims = {
        "aud": ISSUER,
        "nonce": nonce,
        "iat": now,
        "exp": now + 60,
        "sub": user.id,
        "email": user.email,
        "organizations": [
            {"id": organization.id, "name": organization.name, "role": organization.roles[user.id]}
            for organization in organizations
        ],
    }
    return f"{ISSUER}/sign-in/handover?token={jwt.encode(claims, HANDOVER_KEY, 'HS256')}"


def verify_caller(token):
    """Return the user ID and the organisation ID in `token`, or raise `jwt.PyJWTError`."""
    key = jwks_client.get_signing_key_from_jwt(token)
    options = {"require": ["exp", "act", "external_user_id", "external_workspace_id"]}
    claims = jwt.decode(token, key, ["ES256"], options, issuer=ISSUER, audience="taskboard-api")
    if jwt.get_unverified_header(token).get("typ") != "upstream+jwt" or claims["act"]["sub"] != MCP_URL:
        raise jwt.InvalidTokenError("typ must be upstream+jwt, and act.sub must be MCP_URL")
    return claims["external_user_id"], claims["external_workspace_id"]


def call_management_api(method, *path_segments, **body):
    url = f"{ISSUER}/manage/v1/" + "/".join(quote(segment, safe="") for segment in path_segments)
    headers = {"Authorization": f"Bearer {CREDENTIAL}"}
    response = requests.request(method, url, json=body or None, headers=headers, timeout=10)
    response.raise_for_status()
    return response.json() if response.content else None
