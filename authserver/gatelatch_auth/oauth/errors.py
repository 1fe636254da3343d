"""Builds OAuth errors whose description contains untrusted text."""

import re

from authlib.oauth2 import OAuth2Error


def build_oauth_error[E: OAuth2Error](error_class: type[E], description: str) -> E:
    """RFC 6749 section 5.2 restricts `description` to printable ASCII without `"` and `\\`."""
    return error_class(re.sub(r"[^ !#-\[\]-~]", "?", description.replace('"', "'"))[:500])
