"""django-oauth-toolkit in its fastest configuration: SQLite, no middleware and unhashed client secrets."""

import json
import os
import secrets
from datetime import timedelta
from pathlib import Path

from django.conf import settings
from django.core.management import call_command
from django.core.wsgi import get_wsgi_application
from django.urls import include, path
from django.utils import timezone

# Django's models can be imported only after `get_wsgi_application`.
lazy from django.contrib.auth.models import User
lazy from oauth2_provider.models import AccessToken, Application, RefreshToken

SEED_TOKENS_PATH = Path(os.environ["SEED_TOKENS_PATH"])

settings.configure(
    SECRET_KEY=secrets.token_hex(),
    ALLOWED_HOSTS=["localhost"],
    ROOT_URLCONF=__name__,
    INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes", "oauth2_provider"],
    DATABASES={
        "default": {
            "ENGINE": "django.db.backends.sqlite3",
            "NAME": SEED_TOKENS_PATH.with_name("django.db"),
            "CONN_MAX_AGE": None,
            "OPTIONS": {"init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL"},
        }
    },
)
application = get_wsgi_application()
urlpatterns = [path("", include("oauth2_provider.urls"))]


def create_app():
    call_command("migrate", verbosity=0)
    public_client = Application.objects.create(
        client_id="public", client_type="public", authorization_grant_type="authorization-code"
    )
    Application.objects.create(
        client_id="service",
        client_secret="secret",
        hash_client_secret=False,
        client_type="confidential",
        authorization_grant_type="client-credentials",
    )
    seed_tokens = {"access": [], "refresh": []}
    for index in range(200):
        owner_fields = {"user": User.objects.create(username=f"user{index}"), "application": public_client}
        expires_at = timezone.now() + timedelta(hours=1)
        access_token = AccessToken.objects.create(
            **owner_fields, token=secrets.token_hex(15), scope="read", expires=expires_at
        )
        if index % 2:
            seed_tokens["access"].append(access_token.token)
        else:
            refresh_token = RefreshToken.objects.create(
                **owner_fields, token=secrets.token_hex(15), access_token=access_token
            )
            seed_tokens["refresh"].append(refresh_token.token)
    SEED_TOKENS_PATH.write_text(json.dumps(seed_tokens))
    return application
