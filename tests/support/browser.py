"""Chromium, and the official MCP client signing in through it."""

import asyncio
import shutil
from contextlib import asynccontextmanager

from mcp import Client
from mcp.client.oauth import BrowserAuth, InMemoryOAuthStore
from playwright.async_api import async_playwright


def get_launch_options():
    """The system's Chromium if there is one, else Playwright's own."""
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    return {
        "executable_path": path,
        "args": ["--disable-gpu", "--disable-quic", "--disable-component-update"],
    }


@asynccontextmanager
async def launch_chromium():
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(**get_launch_options()) as browser,
    ):
        yield browser


async def sign_in(page, user):
    await page.get_by_label("Email").fill(user.email)
    await page.get_by_label("Password").fill(user.password)
    await page.get_by_role("button", name="Sign in", exact=True).click()


def build_consent_action(user, button="Allow"):
    """Return a page action: sign in if required, then press `button`."""

    async def complete_consent(page):
        if "/sign-in" in page.url:
            await sign_in(page, user)
        await page.get_by_role("button", name=button).click()

    return complete_consent


@asynccontextmanager
async def connect_mcp_client(url, page, complete_consent, store=None, **options):
    """The official client, given only `url`. `complete_consent(page)` runs at each authorization."""
    browser_tasks = []

    async def visit_url(authorization_url):
        await page.goto(authorization_url)
        await complete_consent(page)

    async def open_url(authorization_url):
        browser_tasks.append(group.create_task(visit_url(authorization_url)))

    auth = BrowserAuth("Test client", store=store or InMemoryOAuthStore(), open_url=open_url)
    async with asyncio.TaskGroup() as group, Client(url, auth=auth, **options) as client:
        client.browser_tasks = browser_tasks
        yield client
