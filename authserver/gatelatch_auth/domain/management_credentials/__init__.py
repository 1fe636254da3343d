"""The credentials of the management API."""
