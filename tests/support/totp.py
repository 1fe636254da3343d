"""TOTP enrolment and codes."""

import re
import time

import pyotp


def add_authenticator(browser_client):
    """Enrol TOTP. Return the code generator, the recovery codes and the page that shows them."""
    page = browser_client.get("/account/security/authenticator")
    totp = pyotp.TOTP(re.search(r"<code>([A-Z2-7 ]+)</code>", page.text)[1].replace(" ", ""))
    response = browser_client.submit_form(page, code=totp.now())
    assert response.status_code == 200, response.text
    return totp, re.findall(r"(?:[0-9a-f]{5}-){3}[0-9a-f]{5}", response.text), response


def generate_next_code(totp):
    """Return the code of the next time step, because enrolment has consumed the current one."""
    return totp.at(time.time() + 30)
