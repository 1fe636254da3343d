"""Single-use recovery codes."""

import secrets
import textwrap

import sqlalchemy as sa

from gatelatch_auth.core.database import db, execute_statement
from gatelatch_auth.domain.accounts.models import RecoveryCode, User
from gatelatch_shared.identifiers import hash_secret

RECOVERY_CODE_LENGTH = 20  # 80 bits of entropy, so the codes need neither a rate limit nor a slow hash.


def replace_recovery_codes(user: User) -> list[str]:
    """Return new codes, which replace any earlier ones. Only their digests are stored."""
    delete_recovery_codes(user)
    codes = [secrets.token_hex(RECOVERY_CODE_LENGTH // 2) for _ in range(10)]
    db.session.add_all(RecoveryCode(user_id=user.id, digest=hash_secret(code)) for code in codes)
    return ["-".join(textwrap.wrap(code, 5)) for code in codes]


def delete_recovery_codes(user: User) -> None:
    execute_statement(sa.delete(RecoveryCode).where(RecoveryCode.user_id == user.id))


def count_recovery_codes(user: User) -> int:
    return db.session.scalar(sa.select(sa.func.count()).where(RecoveryCode.user_id == user.id)) or 0


def consume_recovery_code(user: User, code: str) -> bool:
    """Delete the normalized `code`, and return whether it existed."""
    is_match = (RecoveryCode.user_id == user.id) & (RecoveryCode.digest == hash_secret(code))
    return bool(execute_statement(sa.delete(RecoveryCode).where(is_match)).rowcount)
