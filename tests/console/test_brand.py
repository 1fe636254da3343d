"""Branding: the operator's name, logo, colour and legal links."""

import pytest

from gatelatch.project import Project
from gatelatch_auth.app import create_app
from support.instance import Instance
from support.oauth import FormInputs

LOGO = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 8 8"><circle cx="4" cy="4" r="4"/></svg>'
LEGAL_LINKS = {"terms_url": "https://example.com/terms", "privacy_url": "https://example.com/privacy"}


@pytest.mark.parametrize(("colour", "text_colour"), [("#fc0", "#000"), ("#4f46e5", "#fff")])
def test_brand_appears_on_sign_in_error_and_console_pages(tmp_path, colour, text_colour):
    (tmp_path / "logo.svg").write_text(LOGO)
    instance = Instance(tmp_path, brand={"name": "Acme", "logo": "logo.svg", "colour": colour, **LEGAL_LINKS})
    owner = instance.create_user()
    client = create_app(Project(instance.config).settings).test_client()
    pages = [client.get("/sign-in"), client.get("/nowhere")]
    form = FormInputs(pages[0]).hidden_fields | {"email": owner.email, "password": owner.password}
    client.post("/sign-in", data=form)
    pages.append(client.get(f"/w/{owner.workspace}/keys"))
    assert [page.status_code for page in pages] == [200, 404, 200]
    for page in pages:
        for expected in ("Acme</title>", 'src="/brand/logo"', "/brand/colours.css", *LEGAL_LINKS.values()):
            assert expected in page.text
    assert f"--accent: {colour}; --on-accent: {text_colour};" in client.get("/brand/colours.css").text
    with client.get("/brand/logo") as logo:
        assert logo.text == LOGO and "default-src 'none'" in logo.headers["Content-Security-Policy"]


@pytest.mark.parametrize(
    "setting", [{"colour": "red; }"}, {"logo": "data/auth.secret"}, {"terms_url": "javascript:void(0)"}]
)
def test_invalid_brand_colour_logo_or_url_is_rejected(tmp_path, setting):
    assert f"brand.{min(setting)}" in Instance(tmp_path, brand=setting).run_failing_command("plan", "list")
