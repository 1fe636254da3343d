"""Audit records and their delivery to the authorization server."""
