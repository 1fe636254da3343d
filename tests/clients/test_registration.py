"""Manually registered clients, and the limits on dynamic registration."""

import asyncio
import time
from unittest import mock

import pytest

from gatelatch.project import Project
from gatelatch_auth.app import create_app
from gatelatch_auth.domain.clients.service import prune_clients
from gatelatch_shared.dates import DAY_SECONDS
from support.browser import launch_chromium, sign_in
from support.instance import HTTP, Instance
from support.mcp_http import McpClient
from support.oauth import REDIRECT, OAuthClient


def add_manual_client(gatelatch, *options):
    created_client = gatelatch.run_command(
        "client", "add", "Ledger", "--redirect-uri", REDIRECT, *options, "--json"
    )
    return OAuthClient(
        gatelatch, created_client["client_id"], client_secret=created_client.get("client_secret")
    )


def test_manual_client_connects_rotates_secret_and_is_removed(gatelatch, browser_client):
    oauth_client = add_manual_client(gatelatch)
    assert "by <strong>your operator</strong>" in browser_client.get(oauth_client.build_authorize_url()).text
    code = oauth_client.obtain_code(browser_client)
    assert oauth_client.redeem_code(code, client_secret=None).status_code == 401
    tokens = oauth_client.redeem_code(code).json()
    secret = gatelatch.run_command("client", "rotate", oauth_client.client_id, "--json")["client_secret"]
    assert (
        oauth_client.refresh_tokens(tokens["refresh_token"]).json()["error_description"]
        == "The client secret is wrong."
    )
    assert oauth_client.refresh_tokens(
        tokens["refresh_token"], client_secret=None, auth=(oauth_client.client_id, secret)
    ).is_success
    listing = gatelatch.run_command("client", "list")
    assert oauth_client.client_id in listing and secret not in listing
    mcp = McpClient(gatelatch.mcp_url, tokens["access_token"])
    assert mcp.get_status() == 200
    gatelatch.run_command("client", "remove", oauth_client.client_id)
    gatelatch.wait_for_changes()
    assert mcp.get_status() == 401


def test_manual_client_can_be_public_or_use_private_key_jwt(gatelatch, browser_client, signer, tmp_path):
    public_client = add_manual_client(gatelatch, "--public")
    assert public_client.redeem_code(public_client.obtain_code(browser_client)).status_code == 200
    (pem_path := tmp_path / "key.pem").write_text(signer.public_pem, "utf-8-sig", newline="\r\n")
    oauth_client = add_manual_client(gatelatch, "--public-key", pem_path)
    assert oauth_client.redeem_code(
        oauth_client.obtain_code(browser_client),
        **signer.build_assertion(oauth_client.client_id, gatelatch.auth_url),
    ).is_success


def test_client_add_reports_invalid_redirect_uri_or_key(gatelatch, signer, tmp_path):
    arguments = ("client", "add", "Ledger", "--redirect-uri")
    assert "must be https" in gatelatch.run_failing_command(*arguments, "http://app.example/back")
    for text, reason in [(signer.private_pem, "private"), ("hello", "PEM or JSON"), (" ", "empty")]:
        (pem_path := tmp_path / "key.pem").write_text(text)
        assert reason in gatelatch.run_failing_command(*arguments, REDIRECT, "--public-key", pem_path)


@pytest.mark.anyio
async def test_console_forms_add_client_and_machine_client_with_default_values(
    gatelatch, owner, browser_client
):
    await asyncio.to_thread(gatelatch.run_command, "user", "set-operator", owner.email, "on")
    async with launch_chromium() as browser:
        page = await browser.new_page()

        async def submit_client_form(path, button, fields):
            await page.goto(gatelatch.auth_url + path)
            for label, text in fields.items():
                await page.get_by_label(label, exact=True).fill(text)
            await page.get_by_role("button", name=button, exact=True).click()
            await page.get_by_text("Client secret", exact=True).wait_for()
            client_id, secret, *_ = await page.locator("pre").all_inner_texts()
            return OAuthClient(gatelatch, client_id, client_secret=secret)

        await page.goto(f"{gatelatch.auth_url}/sign-in")
        await sign_in(page, owner)
        await page.get_by_role("link", name="Connection trace").wait_for()
        oauth_client = await submit_client_form(
            "/instance/clients/new", "Add client", {"Name": "Ledger", "Redirect URIs": REDIRECT}
        )
        fields = {"Name": "Sync", "Service account": "sync"}
        machine_client = await submit_client_form(f"/w/{owner.workspace}/machines/credentials", "Add", fields)
        assert oauth_client.redeem_code(oauth_client.obtain_code(browser_client)).is_success
        assert machine_client.post_form("token", grant_type="client_credentials").is_success
        await page.goto(f"{gatelatch.auth_url}/instance/trace?q={oauth_client.client_id}")
        assert await page.locator("tbody .badge").all_text_contents() == ["Token", "Consent", "Consent"]


def test_unsupported_auth_method_falls_back_to_supported_one(gatelatch):
    oauth_client = OAuthClient(
        gatelatch,
        token_endpoint_auth_method="tls_client_auth",
        token_endpoint_auth_methods_supported=["none"],
    )
    assert oauth_client.registration["token_endpoint_auth_method"] == "none"


def test_oversized_registration_returns_413(gatelatch):
    metadata = {"redirect_uris": [REDIRECT], "client_name": "x" * 20_000}
    assert HTTP.post(f"{gatelatch.auth_url}/oauth/register", json=metadata).status_code == 413


@pytest.fixture
def limited_instance(tmp_path):
    clients = {"fetch": False, "most_unused": 3, "registrations_per_minute": 8, "trace_steps": 4}
    instance = Instance(tmp_path, clients=clients)
    flask_app = create_app(Project(instance.config).settings)

    def register_client(name):
        return flask_app.test_client().post(
            "/oauth/register", json={"client_name": name, "redirect_uris": [REDIRECT]}
        )

    return instance, register_client


def list_client_names(instance):
    return [client["name"] for client in instance.run_command("client", "list", "--json")["items"]]


def test_registration_rate_client_count_and_flow_log_are_bounded(limited_instance):
    instance, register_client = limited_instance
    add_manual_client(instance)
    responses = [register_client(f"App {index}") for index in range(9)]
    assert [response.status_code for response in responses] == [201] * 8 + [429]
    assert list_client_names(instance) == ["App 7", "App 6", "App 5", "Ledger"]
    steps = instance.run_command("trace", "--json")["items"]
    assert [step["outcome"] for step in steps] == ["ok", "ok", "ok", "refused"]
    assert "Too many registrations" in steps[-1]["detail"]


def test_only_unused_clients_are_pruned(gatelatch, browser_client):
    used_client, unused_client, manual_client = (
        OAuthClient(gatelatch),
        OAuthClient(gatelatch),
        add_manual_client(gatelatch),
    )
    tokens = used_client.redeem_code(used_client.obtain_code(browser_client)).json()
    used_client.post_form("revoke", token=tokens["refresh_token"])
    with (
        gatelatch.open_auth_transaction(),
        mock.patch("time.time", return_value=time.time() + 8 * DAY_SECONDS),
    ):
        prune_clients()
    statuses = [
        browser_client.get(oauth_client.build_authorize_url()).status_code
        for oauth_client in (used_client, unused_client, manual_client)
    ]
    assert statuses == [200, 400, 200]


@pytest.mark.parametrize(("fetch", "is_advertised"), [(True, True), (False, False)])
def test_private_key_jwt_is_advertised_only_if_keys_can_be_fetched(tmp_path, fetch, is_advertised):
    instance = Instance(tmp_path, public_url="https://auth.example", clients={"fetch": fetch})
    client = create_app(Project(instance.config).settings).test_client()
    metadata = client.get("/.well-known/oauth-authorization-server").json
    assert ("private_key_jwt" in metadata["token_endpoint_auth_methods_supported"]) is is_advertised
    assert metadata["client_id_metadata_document_supported"]
