"""signin.js in Chromium: passkeys, and automatic resubmission of a saved form."""

from urllib.parse import parse_qsl

import pytest
from playwright.async_api import expect

from signin.helpers import backdate_sessions, get_signed_in_email, list_api_keys
from support.browser import launch_chromium, sign_in
from support.instance import DELETE, READ

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
async def browser():
    async with launch_chromium() as browser:
        yield browser


@pytest.fixture
async def page(instance, browser):
    async with await browser.new_context(base_url=instance.auth_url) as context:
        yield await context.new_page()


async def test_key_form_is_resubmitted_unchanged_after_reauthentication(instance, user, page):
    name = 'Nightly "job" <é>'
    await page.goto(f"/w/{user.workspace}/keys/new")
    await sign_in(page, user)
    await page.get_by_label("Name", exact=True).fill(name)
    await page.locator(f'[name="scope"][value="{DELETE}"]').check()
    checkboxes = await page.locator('[name="scope"]:checked').all()
    checked_scopes = [await checkbox.get_attribute("value") for checkbox in checkboxes]
    backdate_sessions(instance, user)
    await page.get_by_label("Name", exact=True).press("Enter")
    await expect(page.get_by_label("Email")).to_have_value(user.email)
    assert list_api_keys(instance, user) == []
    await sign_in(page, user)
    await expect(page.get_by_text("glk_live_").first).to_be_visible()
    ((created_name, scopes),) = [(key["name"], set(key["scopes"])) for key in list_api_keys(instance, user)]
    assert created_name == name and scopes == set(checked_scopes) >= {READ, DELETE}


async def test_passkey_signs_in_alone_or_as_second_factor_until_removed(user, page, open_browser):
    cdp_session = await page.context.new_cdp_session(page)
    await cdp_session.send("WebAuthn.enable")
    capabilities = {"hasResidentKey": True, "hasUserVerification": True, "isUserVerified": True}
    options = {"protocol": "ctap2", "transport": "internal"} | capabilities
    authenticator = await cdp_session.send("WebAuthn.addVirtualAuthenticator", {"options": options})
    passkeys_heading = page.get_by_role("heading", name="Passkeys")

    async def click_button(name):
        await page.get_by_role("button", name=name).click()

    async def reset_session():
        await page.context.clear_cookies()
        await page.goto("/account/security")

    await reset_session()
    await sign_in(page, user)
    await page.get_by_role("link", name="Add a passkey").click()
    await click_button("Create passkey")
    await expect(page.get_by_role("heading", name="Save your recovery codes")).to_be_visible()
    recovery_codes = (await page.locator("code").text_content()).split()

    await reset_session()
    async with page.expect_request("**/sign-in/passkey") as request_info:
        await click_button("Use a passkey")
    await expect(passkeys_heading).to_be_visible()
    form_fields = dict(parse_qsl((await request_info.value).post_data))
    replay_browser = open_browser()
    form = replay_browser.get("/sign-in")
    new_challenge = replay_browser.submit_form(form, "/sign-in/passkey/options").json()["challenge"]
    response = replay_browser.submit_form(
        form, "/sign-in/passkey", challenge=new_challenge, credential=form_fields["credential"]
    )
    assert "not expected challenge" in response.text and not get_signed_in_email(replay_browser)

    await reset_session()
    await sign_in(page, user)
    await expect(page.get_by_role("heading", name="One more step")).to_be_visible()
    await click_button("Use a passkey")
    await expect(passkeys_heading).to_be_visible()

    await reset_session()
    await cdp_session.send("WebAuthn.setResponseOverrideBits", authenticator | {"isBadUV": True})
    await click_button("Use a passkey")
    await expect(page.get_by_text("user was not verified")).to_be_visible()
    await cdp_session.send("WebAuthn.setResponseOverrideBits", authenticator | {"isBogusSignature": True})
    await reset_session()
    await click_button("Use a passkey")
    await expect(page.get_by_text("Could not verify")).to_be_visible()
    await cdp_session.send("WebAuthn.setResponseOverrideBits", authenticator)

    await reset_session()
    await sign_in(page, user)
    await page.get_by_label("Recovery code").fill(recovery_codes[0])
    await click_button("Continue")
    await expect(passkeys_heading).to_be_visible()
    await page.goto("/sign-in?again=1")
    other_tab = await page.context.new_page()
    other_tab.on("dialog", lambda dialog: dialog.accept())
    await other_tab.goto("/account/security")
    await other_tab.get_by_role("button", name="Remove").click()
    await expect(other_tab.get_by_text("The passkey is removed")).to_be_visible()
    await other_tab.close()
    await click_button("Use a passkey")
    await expect(page.get_by_text("not registered here")).to_be_visible()
