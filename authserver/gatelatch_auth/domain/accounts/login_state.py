"""Single-use, expiring state of a login that spans several requests.

It is stored in a row, not a cookie: a cookie can be replayed, and is too small for several tabs' return URLs.
"""

import time

import sqlalchemy as sa

from gatelatch_auth.core.database import db, execute_statement
from gatelatch_auth.domain.accounts.models import LoginState
from gatelatch_shared.errors import UserError
from gatelatch_shared.identifiers import hash_secret
from gatelatch_shared.json_types import Json

_INVALID_STATE_MESSAGE = "This sign-in has already been used, or has expired."


def store_login_state(
    secret: str, purpose: str, data: Json, *, browser_digest: str | None = None, minutes: int = 15
) -> None:
    """A state with no `browser_digest` can be completed in any browser."""
    expires_at = time.time() + minutes * 60
    db.session.add(
        LoginState(
            digest=hash_secret(secret),
            purpose=purpose,
            browser_digest=browser_digest,
            data=data,
            expires_at=expires_at,
        )
    )


def load_login_state(purpose: str, secret: str) -> LoginState:
    login_state = db.session.get(LoginState, hash_secret(secret))
    if not login_state or login_state.purpose != purpose or login_state.expires_at <= time.time():
        raise UserError(_INVALID_STATE_MESSAGE)
    return login_state


def claim_login_state(purpose: str, secret: str) -> LoginState:
    """Delete the state in the caller's transaction and return it. Of concurrent claims, only one succeeds."""
    login_state = load_login_state(purpose, secret)
    db.session.expunge(login_state)
    if not execute_statement(sa.delete(LoginState).where(LoginState.digest == login_state.digest)).rowcount:
        raise UserError(_INVALID_STATE_MESSAGE)
    return login_state


def prune_login_states() -> None:
    execute_statement(sa.delete(LoginState).where(LoginState.expires_at < time.time()))
