"""Whether a user has a second factor."""

import sqlalchemy as sa

from gatelatch_auth.core.app_context import get_app_context
from gatelatch_auth.core.database import db
from gatelatch_auth.domain.accounts.models import Authenticator, Passkey, User

HAS_SECOND_FACTOR = sa.exists().where(Passkey.user_id == User.id) | sa.exists().where(
    Authenticator.user_id == User.id
)


def has_local_login(user: User) -> bool:
    """Return whether `user` can sign in with a password. For other users, the provider enforces MFA."""
    return user.login is not None and get_app_context().settings.signin.passwords


def has_second_factor(user: User) -> bool:
    return bool(db.session.scalar(sa.select(HAS_SECOND_FACTOR).select_from(User).where(User.id == user.id)))


def lacks_second_factor(user: User) -> bool:
    return has_local_login(user) and not has_second_factor(user)
