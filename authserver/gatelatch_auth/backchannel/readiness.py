"""The readiness check. Sign-in requires a writable database."""

import secrets

from gatelatch_auth.core import change_feed
from gatelatch_auth.core.app_context import get_app_context
from gatelatch_auth.core.database import db
from gatelatch_auth.core.instance_state import get_instance_state
from gatelatch_auth.core.transactions import begin_separate_transaction

_WRITE_PROBE_BUCKET = "database written", 1 / 5, 1
"""At most one successful write probe every 5 s, so that readiness requests cannot saturate the disk."""


def check_database() -> None:
    get_instance_state()
    if not get_app_context().rate_limiter.consume_local_tokens(*_WRITE_PROBE_BUCKET, cost=0):
        with begin_separate_transaction("readiness probe"):
            db.session.add(probe := change_feed.Change(number=-1 - secrets.randbits(62), subject=""))
            db.session.flush()
            db.session.delete(probe)
        get_app_context().rate_limiter.consume_local_tokens(*_WRITE_PROBE_BUCKET)
