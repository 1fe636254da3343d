"""Workload identity federation: a CI job exchanges its provider's ID token for an access token."""
