"""Connections: users' authorizations of clients."""
