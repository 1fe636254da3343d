"""Passkeys, TOTP and recovery codes, for local accounts."""
