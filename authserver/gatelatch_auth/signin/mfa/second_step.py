"""The step of a sign-in that follows the first factor."""

import math

from flask import redirect, url_for
from flask.typing import ResponseReturnValue

from gatelatch_auth.core.app_context import get_app_context
from gatelatch_auth.core.validators import normalize_code
from gatelatch_auth.domain.accounts.mfa import has_local_login, has_second_factor
from gatelatch_auth.domain.accounts.models import User
from gatelatch_auth.signin.mfa.recovery_codes import RECOVERY_CODE_LENGTH, consume_recovery_code
from gatelatch_auth.signin.mfa.totp import consume_totp_code
from gatelatch_auth.web.login_state import create_login_state
from gatelatch_auth.web.sessions import begin_session
from gatelatch_shared.errors import UserError
from gatelatch_shared.identifiers import hash_secret

SECOND_STEP_PURPOSE = "second step"


def complete_first_factor(
    user: User, method: str, next_path: str, hours: float = math.inf, authenticated_at: float | None = None
) -> ResponseReturnValue:
    """Redirect to the second step if `user` has a second factor, and otherwise begin a session."""
    if has_local_login(user) and has_second_factor(user):
        secret = create_login_state(
            SECOND_STEP_PURPOSE,
            user=user.id,
            password=get_password_fingerprint(user),
            method=method,
            next=next_path,
            hours=min(hours, get_app_context().settings.signin.session_hours),
        )
        return redirect(url_for("factors.second_step", secret=secret), 303)
    begin_session(user, method, hours, authenticated_at)
    return redirect(next_path, 303)


def get_password_fingerprint(user: User) -> str:
    """Return a digest of the password hash, so that a password change invalidates pending second steps."""
    return hash_secret(user.password_hash or "")


def consume_code(user: User, submitted_code: str) -> str:
    """Consume a recovery code or a TOTP code, and return the name of its kind."""
    code = normalize_code(submitted_code)
    if len(code) == RECOVERY_CODE_LENGTH:
        if consume_recovery_code(user, code):
            return "recovery code"
    elif consume_totp_code(user, code):
        return "authenticator code"
    raise UserError("That code is wrong, or has been used.")
