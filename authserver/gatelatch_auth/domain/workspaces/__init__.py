"""Workspaces, their members and their plans."""
