"""Reads the audit log on behalf of an actor."""
