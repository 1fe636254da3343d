"""External login methods: identity providers and JWT single sign-on."""

from dataclasses import dataclass

from flask import url_for

from gatelatch_auth.core.app_context import get_app_context


@dataclass(frozen=True)
class LoginMethod:
    label: str
    url: str


def list_external_login_methods(next_path: str) -> list[LoginMethod]:
    """Each method redirects to the local path `next_path` after the login."""
    settings = get_app_context().settings
    login_methods = [
        LoginMethod(get_provider_label(name), url_for("providers.start", name=name, next=next_path))
        for name in settings.signin.providers
    ]
    if sso_settings := settings.signin.handover:
        label = sso_settings.label or settings.brand.name
        login_methods.append(LoginMethod(label, url_for("handover.start", next=next_path)))
    return login_methods


def get_provider_label(name: str) -> str:
    provider = get_app_context().settings.signin.providers[name]
    return provider.label or ("GitHub" if provider.kind == "github" else name.capitalize())
