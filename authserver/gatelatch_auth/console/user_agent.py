"""Derives a browser's display name from its User-Agent header."""

# Order matters: most User-Agent values also contain the tokens of later entries.
_BROWSERS = {
    "Edg": "Edge",
    "OPR": "Opera",
    "Firefox": "Firefox",
    "FxiOS": "Firefox",
    "Chrome": "Chrome",
    "CriOS": "Chrome",
    "Safari": "Safari",
}
_OPERATING_SYSTEMS = {
    "iPhone": "iPhone",
    "iPad": "iPad",
    "Android": "Android",
    "Windows": "Windows",
    "Mac OS": "macOS",
    "CrOS": "ChromeOS",
    "Linux": "Linux",
}


def describe_user_agent(user_agent: str) -> str:
    """Return a label such as "Firefox on Linux", by which a user can identify a session."""
    names = (
        next((name for token, name in names_by_token.items() if token in user_agent), None)
        for names_by_token in (_BROWSERS, _OPERATING_SYSTEMS)
    )
    return " on ".join(filter(None, names)) or user_agent[:40] or "Unknown browser"
