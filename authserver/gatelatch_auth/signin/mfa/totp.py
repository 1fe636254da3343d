"""Time-based one-time passwords from an authenticator app (RFC 6238)."""

import pyotp
import sqlalchemy as sa
from pyotp.exceptions import OTPVerificationError

from gatelatch_auth.core.app_context import get_app_context
from gatelatch_auth.core.database import db, execute_statement
from gatelatch_auth.core.rate_limits import enforce_rate_limit
from gatelatch_auth.core.validators import normalize_code
from gatelatch_auth.domain.accounts.models import Authenticator, User
from gatelatch_shared.errors import UserError


def generate_encrypted_secret() -> str:
    return get_app_context().keyring.encrypt_value(pyotp.random_base32().encode())


def load_totp(encrypted_secret: str) -> pyotp.TOTP:
    return pyotp.TOTP(get_app_context().keyring.decrypt_value(encrypted_secret).decode())


def add_authenticator(user: User, encrypted_secret: str, submitted_code: str) -> None:
    """Store the secret, replacing any earlier one, if `submitted_code` is valid for it."""
    if not (time_step := _find_time_step(encrypted_secret, normalize_code(submitted_code))):
        raise UserError("That code is wrong. Check that your device's clock is right, and try the next one.")
    db.session.merge(Authenticator(user_id=user.id, encrypted_secret=encrypted_secret, last_step=time_step))


def consume_totp_code(user: User, code: str) -> bool:
    """Return whether the normalized `code` is valid and unused. Failures are rate-limited."""
    _limit_failures(user, cost=0)
    authenticator = db.session.get(Authenticator, user.id)
    time_step = _find_time_step(authenticator.encrypted_secret, code) if authenticator else 0
    is_unused = (Authenticator.user_id == user.id) & (Authenticator.last_step < time_step)
    if execute_statement(sa.update(Authenticator).where(is_unused).values(last_step=time_step)).rowcount:
        return True
    _limit_failures(user, cost=1)
    return False


def _limit_failures(user: User, cost: int) -> None:
    # Per user, from any IP address: a code has only six digits, and a lockout requires the first factor.
    enforce_rate_limit("wrong sign-in codes", user.id, per_minute=0.2, burst=10, cost=cost)


def _find_time_step(encrypted_secret: str, code: str) -> int:
    """Return the time step in which `code` is valid, or 0 if it is invalid."""
    try:
        return load_totp(encrypted_secret).verify_and_get_timecode(code, valid_window=1)
    except OTPVerificationError:
        return 0
