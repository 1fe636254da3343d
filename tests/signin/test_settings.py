"""Validation of the `[signin]` settings."""

import pytest

from gatelatch_shared.errors import UserError
from gatelatch_shared.settings import Settings

PROVIDER_WITHOUT_ISSUER = '[signin.providers.work]\nclient_id = "id"\nclient_secret = "short-secret"\n'
PROVIDER = PROVIDER_WITHOUT_ISSUER + 'issuer = "https://id.example.com/"\n'


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("[signin]\npasswords = false", "need a provider or a hand-over"),
        (PROVIDER_WITHOUT_ISSUER, "needs an issuer"),
        (PROVIDER_WITHOUT_ISSUER + 'issuer = "http://id.example.com"', "https://"),
        (PROVIDER + 'join = [{workspace = "acme"}]', "needs a domain or a group"),
        (PROVIDER + 'join = [{workspace = "acme", domain = "@"}]', "needs a domain or a group"),
        (PROVIDER + 'organizations_claim = "orgs"', "needs user_id_claim"),
        ('[signin.handover]\nurl = "https://app.example.com/"\nsecret = "short-secret"', "at least 32"),
    ],
)
def test_unsafe_or_unusable_setting_is_rejected_without_leaking_secret(tmp_path, text, reason):
    with pytest.raises(UserError, match=reason) as exception_info:
        Settings.parse_toml(text, tmp_path / "gatelatch.toml")
    assert "short-secret" not in str(exception_info.value)


def test_issuer_keeps_trailing_slash(tmp_path):
    settings = Settings.parse_toml(PROVIDER, tmp_path / "gatelatch.toml")
    assert settings.signin.providers["work"].issuer == "https://id.example.com/"
