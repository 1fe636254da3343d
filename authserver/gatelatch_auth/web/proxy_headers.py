"""WSGI middleware that sanitizes the headers that a proxy or client controls."""

from collections.abc import Iterable
from urllib.parse import urlsplit
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from gatelatch_shared.serving.client_ip import resolve_client_ip
from gatelatch_shared.settings import Settings


def wrap_with_proxy_headers(app: WSGIApplication, settings: Settings) -> WSGIApplication:
    """Take the scheme and host from the issuer, so that header injection cannot alter a URL or a check."""
    issuer = urlsplit(settings.issuer)

    def handle_request(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        environ["wsgi.url_scheme"], environ["HTTP_HOST"] = issuer.scheme, issuer.netloc
        if not environ.get("HTTP_AUTHORIZATION", "").isascii():  # Werkzeug's parser would raise.
            environ["HTTP_AUTHORIZATION"] = "Invalid"
        if forwarded_for := environ.get("HTTP_X_FORWARDED_FOR"):
            environ["REMOTE_ADDR"] = resolve_client_ip(
                environ["REMOTE_ADDR"], forwarded_for, settings.trusted_proxies
            )
        return app(environ, start_response)

    return handle_request
