"""Neutralizes control characters in untrusted text, which could forge log lines or terminal output."""


def replace_unprintable(text: str, replacement: str = "") -> str:
    """Remove each unprintable character of `text`, or substitute `replacement` for it."""
    return "".join(character if character.isprintable() else replacement for character in text)


def escape_unprintable(text: str) -> str:
    """Return `text` if it is printable, and otherwise its quoted ASCII representation."""
    return text if text.isprintable() else ascii(text)
