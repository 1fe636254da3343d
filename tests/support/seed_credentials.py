"""Sessions, credentials and snapshots of every kind, and the assertion that they survive an upgrade."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import pyotp
from flask.sessions import SecureCookieSessionInterface

from gatelatch.project import Project
from support.concurrency import wait_until
from support.fake_document_host import FakeDocumentHost
from support.instance import HTTP, READ, UserAccount
from support.mcp_http import McpClient
from support.mcp_upstream import HttpUpstream
from support.network import find_free_port
from support.oauth import BrowserClient, OAuthClient
from support.totp import add_authenticator, generate_next_code

OPENAPI_DOCUMENT = {
    "openapi": "3.1.0",
    "info": {"title": "Notes", "version": "1"},
    "paths": {"/notes": {"get": {"operationId": "list_notes", "responses": {"200": {"description": "OK"}}}}},
}


def add_upstream_resources(instance, *options):
    """The document is given by URL, since the config would store a file's absolute path."""
    upstream = HttpUpstream(find_free_port()).start()
    with TemporaryDirectory() as directory, FakeDocumentHost(Path(directory)) as host:
        document_url = host.publish_document(host.generate_url(), OPENAPI_DOCUMENT)
        api_options = ("--openapi", document_url, "--base-url", host.url, "--set", 'credential="member"')
        with mock.patch.dict(instance.env, host.env):
            instance.run_command("resource", "add", "api", *api_options, *options)
    instance.run_command("resource", "add", "proxied", "--mcp-url", upstream.url, *options)
    upstream.stop()


def seed_credentials(instance):
    """Return, as JSON, what `assert_credentials_intact` needs."""
    user = instance.create_user()
    workspace_options = ("--workspace", user.workspace)
    add_upstream_resources(instance, *workspace_options)
    keys = {
        name: instance.create_key(user, f"{name}:read", options=("--expires", "10y"))["key"]
        for name in ("api", "proxied")
    }
    machine_options = ("--service", "sync", "--scope", READ, "--expires", "10y", "--json")
    machine = instance.run_command("machine", "add", "Sync", *workspace_options, *machine_options)
    management = instance.run_command("management", "create", "--name", "Billing", "--json")
    access_token = OAuthClient(instance).obtain_tokens(user)["access_token"]
    with BrowserClient(instance, user) as browser:
        page = browser.get(f"/w/{user.workspace}/credentials")
        action_url = re.search(r'action="([^"]*/credentials/api/\w+)"', page.text)[1]
        assert browser.submit_form(page, action_url, credential="the upstream token").status_code == 303
        totp, recovery_codes, _ = add_authenticator(browser)
        session_cookie = browser.cookies["gatelatch"]
    mcp_clients = {name: McpClient(instance.get_mcp_url(name), key) for name, key in keys.items()}
    wait_until(lambda: all(client.get_status() == 200 for client in mcp_clients.values()))
    return {
        "user": vars(user),
        "keys": keys,
        "tools": {name: list(client.list_tools()) for name, client in mcp_clients.items()},
        "machine": {name: machine[name] for name in ("client_id", "client_secret")},
        "management_credential": management["credential"],
        "access_token": access_token,
        "session_cookie": session_cookie,
        "totp_secret": totp.secret,
        "recovery_code": recovery_codes[0],
    }


def renew_cookie_timestamp(instance, cookie):
    """Flask rejects a cookie after 31 days. The signature is verified, and the payload is unchanged."""
    serializer = SecureCookieSessionInterface().get_signing_serializer(Project(instance.config).auth_app)
    return serializer.dumps(serializer.loads(cookie))


def assert_credentials_intact(instance, contents):
    user = UserAccount(**contents["user"])
    cookie_header = {"Cookie": f"gatelatch={renew_cookie_timestamp(instance, contents['session_cookie'])}"}
    page = HTTP.get(f"{instance.auth_url}/w/{user.workspace}/credentials", headers=cookie_header)
    assert page.status_code == 200 and "Saved" in page.text
    assert McpClient(instance.mcp_url, contents["access_token"]).get_status() == 200
    for name, key in contents["keys"].items():
        assert list(McpClient(instance.get_mcp_url(name), key).list_tools()) == contents["tools"][name]
    tokens = OAuthClient(instance, **contents["machine"]).post_form("token", grant_type="client_credentials")
    assert McpClient(instance.mcp_url, tokens.json()["access_token"]).get_status() == 200
    authorization = {"Authorization": f"Bearer {contents['management_credential']}"}
    assert HTTP.get(f"{instance.auth_url}/manage/v1/plans", headers=authorization).status_code == 200
    for code in (generate_next_code(pyotp.TOTP(contents["totp_secret"])), contents["recovery_code"]):
        with BrowserClient(instance) as browser:
            page = browser.get(browser.sign_in(user.email, user.password).headers["Location"])
            assert browser.submit_form(page, code=code).status_code == 303
