"""Access token validation (RFC 9068 section 4). Both functions raise `jwt.InvalidTokenError`."""

from functools import lru_cache
from typing import Any

import jwt

TOKEN_TYPE = "at+jwt"
TOKEN_ALGORITHM = "ES256"


def get_key_id(token: str) -> str:
    """Return `kid`. `typ` is checked, so that another JWT that we sign is not accepted as an access token."""
    return _parse_key_id(token.partition(".")[0])


@lru_cache(16)
def _parse_key_id(header_segment: str) -> str:
    header = jwt.get_unverified_header(f"{header_segment}..")
    if header.get("typ") != TOKEN_TYPE or "kid" not in header:
        raise jwt.InvalidTokenError(f"An access token's header must have typ={TOKEN_TYPE} and a kid.")
    return str(header["kid"])


def verify_access_token(token: str, key: Any, issuer: str, audience: str | None) -> dict[str, Any]:
    # `iat` is not verified, to tolerate clock skew between machines.
    return jwt.decode(
        token,
        key,
        algorithms=[TOKEN_ALGORITHM],
        issuer=issuer,
        audience=audience,
        options={
            "require": ["exp", "iss", "aud", "sub", "grant"],
            "verify_aud": audience is not None,
            "strict_aud": True,
            "verify_iat": False,
        },
    )
