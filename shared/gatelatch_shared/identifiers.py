"""Random IDs and secrets."""

import hashlib
import secrets


def generate_id() -> str:
    return secrets.token_hex(10)


def generate_secret() -> str:
    return secrets.token_hex(32)


def hash_secret(secret: str) -> str:
    """Return the stored form of a random secret. Its entropy makes a slow password hash unnecessary."""
    return hashlib.sha256(secret.encode()).hexdigest()
