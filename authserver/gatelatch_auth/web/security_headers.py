"""The security headers of HTML and SVG responses."""

from flask import Response

# No form-action, since Chromium would apply it to the redirect to `redirect_uri`. No COOP, which breaks
# clients that sign in through a popup.
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; frame-ancestors 'none'; base-uri 'none'"
    ),
    "X-Frame-Options": "DENY",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def add_security_headers(response: Response) -> Response:
    if response.headers.get("Content-Type", "").startswith(("text/html", "image/svg+xml")):
        response.headers.update(_SECURITY_HEADERS)
    return response
