"""Helpers for the sign-in tests."""

import re
import time

import sqlalchemy as sa

from gatelatch_auth.core.database import execute_statement
from gatelatch_auth.domain.accounts.models import BrowserSession
from gatelatch_auth.domain.accounts.service import get_user


def get_signed_in_email(browser_client):
    """Return the email of the signed-in user, or None."""
    match = re.search(r"How you sign in as (\S+)\.", browser_client.get("/account/security").text)
    return match and match[1]


def backdate_sessions(instance, user):
    """Make the user's sessions one hour old, so that they no longer count as a recent sign-in."""
    with instance.open_auth_transaction():
        update = sa.update(BrowserSession).where(BrowserSession.user_id == get_user(user.email).id)
        execute_statement(update.values(created_at=time.time() - 3600))


def list_api_keys(instance, user):
    return instance.run_command("key", "list", "--workspace", user.workspace, "--json")["items"]
